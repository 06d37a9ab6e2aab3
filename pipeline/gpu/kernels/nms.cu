// Exact NMS on candidates that come best first, by the rules of backends/nms.py. One block per image.

constexpr int MAX_CANDIDATES = 3840;
enum Mode { NONE, UPRIGHT, ROTATED };

__device__ float iou(float4 a, float4 b) {
    const float both = fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0.f) * fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0.f);
    return both / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - both);
}

struct Gaussian { float x, y, xx, yy, xy; };

__device__ Gaussian gaussian(float4 box, float angle) {
    const float along = (box.z - box.x) * (box.z - box.x) / 12, across = (box.w - box.y) * (box.w - box.y) / 12;
    const float c = cosf(angle), s = sinf(angle);
    return {(box.x + box.z) / 2, (box.y + box.w) / 2,
            along * c * c + across * s * s, along * s * s + across * c * c, (along - across) * c * s};
}

__device__ float determinant(Gaussian g) { return fmaxf(g.xx * g.yy - g.xy * g.xy, 0.f); }

__device__ float probabilistic_iou(Gaussian a, Gaussian b) {
    const Gaussian mean = {0, 0, (a.xx + b.xx) / 2, (a.yy + b.yy) / 2, (a.xy + b.xy) / 2};
    const float dx = b.x - a.x, dy = b.y - a.y, spread = determinant(mean);
    const float apart = (mean.yy * dx * dx - 2 * mean.xy * dx * dy + mean.xx * dy * dy) / spread;
    const float unlike = 1 - expf(-(apart / 8 + logf(spread / sqrtf(determinant(a) * determinant(b))) / 2));
    return 1 - sqrtf(unlike < 0 ? 0 : unlike);  // not fmaxf, which would turn the NaN of an empty box into a match
}

// `min_scores` has the score to exceed for each image and class: infinity for a class that is not wanted.
// Only the first `counts` rows of an image's outputs are written.
extern "C" __global__ void __launch_bounds__(1024) nms(
    const float4* __restrict__ boxes, const float* __restrict__ scores, const int* __restrict__ classes,
    const float* __restrict__ extras, int candidates, int columns,
    const float* __restrict__ min_scores, int class_count, float threshold, int max_det, int agnostic, int mode,
    int* counts, float4* kept_boxes, float* kept_scores, int* kept_classes, float* kept_extras, float* last_scores) {
    __shared__ unsigned alive[MAX_CANDIDATES / 32];
    __shared__ int kept[MAX_CANDIDATES];
    __shared__ int end;  // one past the last candidate in play
    const long long in = 1ll * blockIdx.x * candidates;
    const long long out = 1ll * blockIdx.x * max_det;
    boxes += in;
    scores += in;
    classes += in;
    extras += in * columns;
    min_scores += 1ll * blockIdx.x * class_count;
    auto passes = [&](int i) { return scores[i] > min_scores[classes[i]]; };

    for (int word = threadIdx.x; word < MAX_CANDIDATES / 32; word += blockDim.x) alive[word] = 0;
    if (threadIdx.x == 0) end = 0;
    __syncthreads();
    for (int j = threadIdx.x; j < candidates; j += blockDim.x) {
        bool stays = passes(j);
        if (stays && mode == ROTATED) {
            const Gaussian own = gaussian(boxes[j], extras[j]);
            for (int i = 0; i < j && stays; ++i)
                if (agnostic ? passes(i) : classes[i] == classes[j])
                    stays = !(probabilistic_iou(gaussian(boxes[i], extras[i]), own) > threshold);
        }
        if (stays) {
            atomicOr(&alive[j / 32], 1u << j % 32);
            atomicMax(&end, j + 1);
        }
    }
    __syncthreads();

    // Each round keeps the first live candidate from `next` on. Rounds clear only later bits, so all threads agree on it.
    int count = 0;
    for (int next = 0; count < max_det && next < end;) {
        const unsigned bits = alive[next / 32] >> next % 32;
        if (!bits) {
            next = (next | 31) + 1;
            continue;
        }
        const int best = next + __ffs(bits) - 1;
        if (threadIdx.x == 0) kept[count] = best;
        ++count;
        next = best + 1;
        if (mode != UPRIGHT) continue;
        const float4 box = boxes[best];
        const int own = classes[best];
        for (int j = next + threadIdx.x; j < end; j += blockDim.x)
            if ((agnostic || classes[j] == own) && iou(box, boxes[j]) > threshold) atomicAnd(&alive[j / 32], ~(1u << j % 32));
        __syncthreads();
    }
    __syncthreads();

    if (threadIdx.x == 0) {
        counts[blockIdx.x] = count;
        last_scores[blockIdx.x] = scores[candidates - 1];
    }
    for (int row = threadIdx.x; row < count; row += blockDim.x) {
        kept_boxes[out + row] = boxes[kept[row]];
        kept_scores[out + row] = scores[kept[row]];
        kept_classes[out + row] = classes[kept[row]];
    }
    for (int k = threadIdx.x; k < count * columns; k += blockDim.x)
        kept_extras[out * columns + k] = extras[kept[k / columns] * columns + k % columns];
}
