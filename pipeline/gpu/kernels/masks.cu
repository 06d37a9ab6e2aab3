// Traces masks for the positions at which they change, as backends/masks.py describes. One thread per column of a window.
// Without `edges` it writes each column's number of edges to `slots`; with them, `slots` says where to put each column's.
// Grid: (columns of the widest window / block size, masks).

struct Window { int image, left, top, right, bottom, height, column; float step_x, step_y, start_x, start_y; };

__device__ float position(int pixel, float step, float start, int size) {
    return fminf(fmaxf((pixel * step + start) * size - 0.5f, 0.f), size - 1.f);
}

extern "C" __global__ void masks(
    const Window* __restrict__ windows, const float* __restrict__ coefficients, const float* __restrict__ protos,
    int channels, int height, int width, int* slots, int* edges) {
    const Window window = windows[blockIdx.y];
    const int column = blockIdx.x * blockDim.x + threadIdx.x, x = window.left + column;
    if (x >= window.right) return;
    coefficients += blockIdx.y * channels;
    protos += 1ll * window.image * channels * height * width;

    const float u = position(x, window.step_x, window.start_x, width);
    const int near = int(u), far = min(near + 1, width - 1);
    auto logit = [&](int row) {
        const float* p = protos + min(row, height - 1) * width;
        float a = 0, b = 0;
#pragma unroll 8
        for (int c = 0; c < channels; ++c) {
            a += coefficients[c] * p[c * height * width + near];
            b += coefficients[c] * p[c * height * width + far];
        }
        return a + (b - a) * (u - near);
    };

    int* out = edges ? edges + slots[window.column + column] : nullptr;
    int count = 0, row = -2;
    float above = 0, below = 0;
    for (int y = window.top; y <= window.bottom; ++y) {
        const float v = position(y, window.step_y, window.start_y, height);
        if (int(v) != row) {
            above = int(v) == row + 1 ? below : logit(int(v));
            row = int(v);
            below = logit(row + 1);
        }
        const bool inside = y < window.bottom && above + (below - above) * (v - row) > 0;
        if (inside == (count & 1)) continue;
        if (out) out[count] = x * window.height + y;
        ++count;
    }
    if (!out) slots[window.column + column] = count;
}
