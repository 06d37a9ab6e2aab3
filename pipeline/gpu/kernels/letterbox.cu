// Lays a batch of 8-bit images of any sizes, strides and orientations on their canvas: [B,3,H,W], RGB, 0 to 1.
// A thread does one column of ROWS rows. Grid: (columns times groups of rows / block size, images).

constexpr int ROWS = 4;

struct Image {  // `DeviceImage`, then `Placement`
    const unsigned char *data, *chroma;
    long long row_stride, pixel_stride, channel_stride;
    int orientation;
    float kr, kb;
    int full_range;
    int columns, rows;  // upright; fewer than the source's if the host has shrunk it already
    int source_width, source_height, width, height, left, top, canvas_width, canvas_height;
};

struct Rgb { int r, g, b; };

__device__ int level(float value) { return int(rintf(fminf(fmaxf(value, 0.f), 255.f))); }

// The pixel at (x, y) of the upright image.
__device__ Rgb fetch(const Image& image, int x, int y) {
    const int o = image.orientation;
    if (o == 2 || o == 3 || o == 6 || o == 7) x = image.columns - 1 - x;
    if (o == 3 || o == 4 || o == 7 || o == 8) y = image.rows - 1 - y;
    const int column = o > 4 ? y : x, row = o > 4 ? x : y;
    const unsigned char* p = image.data + row * image.row_stride + column * image.pixel_stride;
    if (!image.chroma) return {p[0], p[image.channel_stride], p[2 * image.channel_stride]};

    const unsigned char* c = image.chroma + (row / 2) * image.row_stride + (column & ~1) * image.pixel_stride;
    const float luma = image.full_range ? p[0] : (p[0] - 16) * (255.f / 219), gain = image.full_range ? 2 : 255.f / 112;
    const float blue = (c[0] - 128) * gain * (1 - image.kb), red = (c[image.pixel_stride] - 128) * gain * (1 - image.kr);
    const float green = -(image.kr * red + image.kb * blue) / (1 - image.kr - image.kb);
    return {level(luma + red), level(luma + green), level(luma + blue)};
}

// Bilinear sampling in fixed point, rounded at the same steps as OpenCV's: a model's scores feel even the eighth of a
// grey level by which that is darker than the exact value.
struct Taps { int first, second, first_weight, second_weight; };  // the weights sum to 2048

__device__ Taps taps(int at, int size, int source_size, bool across) {
    const float centre = float((2ll * at + 1) * source_size - size) / float(2 * size);
    const int first = int(floorf(centre)), last = source_size - 1;
    const float weight = across && (first < 0 || first >= last) ? 0.f : centre - first;
    return {min(max(first, 0), last), min(first + 1, last), int(rintf((1 - weight) * 2048)), int(rintf(weight * 2048))};
}

__device__ Rgb weighted_row(const Image& image, Taps across, int y, int weight) {
    const Rgb a = fetch(image, across.first, y), b = fetch(image, across.second, y);
    auto mix = [&](int p, int q) { return ((p * across.first_weight + q * across.second_weight) >> 4) * weight >> 16; };
    return {mix(a.r, b.r), mix(a.g, b.g), mix(a.b, b.b)};
}

__device__ void store(void* output, long long at, int grey, int half) {
    const float rough = grey * (1.f / 255), value = fmaf(fmaf(rough, -255.f, grey), 1.f / 255, rough);  // grey / 255
    if (half) {
        unsigned short bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        static_cast<unsigned short*>(output)[at] = bits;
    } else {
        static_cast<float*>(output)[at] = value;
    }
}

extern "C" __global__ void letterbox(const Image* __restrict__ images, void* output, int height, int width, int pad, int half) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x, column = index % width, first = index / width * ROWS;
    const Image image = images[blockIdx.y];
    const int x = column - image.left;
    const bool inside = x >= 0 && x < image.width, resized = image.width != image.columns || image.height != image.rows;
    const Taps across = inside && resized ? taps(x, image.width, image.columns, true) : Taps{};

    Rgb colours[ROWS];  // all loads come before the first store, so that they overlap
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
        const int y = first + i - image.top;
        if (!inside || y < 0 || y >= image.height) {
            colours[i] = {pad, pad, pad};
        } else if (!resized) {
            colours[i] = fetch(image, x, y);
        } else {
            const Taps down = taps(y, image.height, image.rows, false);
            const Rgb a = weighted_row(image, across, down.first, down.first_weight);
            const Rgb b = weighted_row(image, across, down.second, down.second_weight);
            colours[i] = {(a.r + b.r + 2) >> 2, (a.g + b.g + 2) >> 2, (a.b + b.b + 2) >> 2};
        }
    }
    const long long area = height * width;
#pragma unroll
    for (int i = 0; i < ROWS && first + i < height; ++i) {
        const long long at = 3 * area * blockIdx.y + (first + i) * width + column;
        store(output, at, colours[i].r, half);
        store(output, at + area, colours[i].g, half);
        store(output, at + 2 * area, colours[i].b, half);
    }
}
