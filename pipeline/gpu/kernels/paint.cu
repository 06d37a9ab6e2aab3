// Paints the outlines of boxes, and labels, on RGB images. One block per image takes its shapes in order, so that later
// ones cover earlier ones. Grid: (images).

struct Image { unsigned char* pixels; int width, height, pitch, first_shape, end_shape, unused; };

// Right and bottom are outside the shape. An outline has a `thickness`, inwards. A label has none: its `text` is the
// offset of its coverage, stored by columns of `text_rows`, which blends `colour` into the grey level `ink`.
struct Shape { int left, top, right, bottom, blue, green, red, thickness, ink, text, text_rows; };

// Paints the part of a rectangle that lies in the image. `coverage` is null for a plain one.
__device__ void fill(
    const Image& image, const Shape& shape, int left, int top, int right, int bottom, const unsigned char* coverage) {
    left = max(left, 0);
    top = max(top, 0);
    const int columns = max(min(right, image.width) - left, 0), rows = max(min(bottom, image.height) - top, 0);
    for (int index = threadIdx.x; index < columns * rows; index += blockDim.x) {
        const int x = left + index % columns, y = top + index / columns;
        const int share = coverage ? coverage[(x - shape.left) * shape.text_rows + y - shape.top] : 0;
        unsigned char* pixel = image.pixels + 1ll * y * image.pitch + 3 * x;
        pixel[0] = (shape.red * (255 - share) + shape.ink * share) / 255;
        pixel[1] = (shape.green * (255 - share) + shape.ink * share) / 255;
        pixel[2] = (shape.blue * (255 - share) + shape.ink * share) / 255;
    }
}

extern "C" __global__ void paint(
    const Image* __restrict__ images, const Shape* __restrict__ shapes, const unsigned char* __restrict__ texts) {
    const Image image = images[blockIdx.x];
    for (int number = image.first_shape; number < image.end_shape; ++number) {
        const Shape shape = shapes[number];
        if (shape.thickness) {
            fill(image, shape, shape.left, shape.top, shape.right, shape.top + shape.thickness, nullptr);
            fill(image, shape, shape.left, shape.bottom - shape.thickness, shape.right, shape.bottom, nullptr);
            fill(image, shape, shape.left, shape.top, shape.left + shape.thickness, shape.bottom, nullptr);
            fill(image, shape, shape.right - shape.thickness, shape.top, shape.right, shape.bottom, nullptr);
        } else {
            fill(image, shape, shape.left, shape.top, shape.right, shape.bottom, texts + shape.text);
        }
        __syncthreads();
    }
}
