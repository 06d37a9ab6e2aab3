import cv2
import numpy as np
import pytest

from pipeline.geometry import box_iou, letterbox, place, to_source
from pipeline.images.pictures import DeviceImage, Yuv
from pipeline.spec import Canvas

CANVASES = [Canvas(640, 640), Canvas(384, 640), Canvas(416, 416, "top-left"), Canvas(300, 300, "stretch", pad=0)]


def sizes(seed, count):
    """Widths and heights from 1 to 8K, even on a log scale, after the awkward ones."""
    drawn = np.exp(np.random.default_rng(seed).uniform(0, np.log([7680, 4320]), (count, 2))).astype(int).tolist()
    return [(1, 1), (7680, 4320), (7680, 1), (1, 4320), (640, 480), (1280, 720), (641, 639), *map(tuple, drawn)]


def by_opencv(image, at, pad):
    resized = cv2.resize(image, (at.width, at.height), interpolation=cv2.INTER_LINEAR)
    borders = (at.top, at.canvas_height - at.top - at.height, at.left, at.canvas_width - at.left - at.width)
    padded = cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, value=(pad,) * 3)
    return cv2.dnn.blobFromImage(padded, swapRB=True)[0]


@pytest.mark.parametrize("canvas", CANVASES)
def test_an_image_fills_its_canvas_and_its_corners_find_their_way_back(canvas):
    for width, height in sizes(1, 300):
        at = place(canvas, width, height)
        assert 0 <= at.left < at.left + at.width <= canvas.width and 0 <= at.top < at.top + at.height <= canvas.height
        assert at.width == canvas.width or at.height == canvas.height
        corners = np.float32([[[at.left, at.top], [at.left + at.width, at.top + at.height], [-9, 9999]]])
        assert to_source(corners, np.array([at]))[0] == pytest.approx(np.array([[0, 0], [width, height], [0, height]]))


def test_the_letterbox_is_the_one_that_ultralytics_trains_with():
    from ultralytics.data.augment import LetterBox

    for width, height in [(640, 427), (333, 500), (1920, 1080), (50, 51)]:
        image = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
        expected = LetterBox((384, 640), auto=False)(image=image)
        assert (np.rint(letterbox(image, Canvas(384, 640))[0] * 255) == expected.transpose(2, 0, 1)[::-1]).all()


@pytest.mark.parametrize(
    ("size", "expected"), [((1920, 1080), (640, 384)), ((480, 640), (480, 640)), ((640, 481), (640, 640))]
)
def test_the_smallest_canvas_that_loses_no_resolution_is_taken(size, expected):
    at = place(Canvas(640, 640, smaller=((480, 640), (640, 480), (384, 640), (640, 384))), *size)
    assert (at.canvas_width, at.canvas_height) == expected
    assert at[:4] == place(Canvas(640, 640), *size)[:4]


@pytest.mark.parametrize(("stored", "aspect"), [((720, 576), 64 / 45), ((960, 1080), 2), ((1080, 960), 0.5)])
def test_pixels_that_are_not_square_are_placed_as_they_are_shown(stored, aspect):
    placement = place(Canvas(640, 640), *stored, aspect)
    assert placement[2:] == place(Canvas(640, 640), round(stored[0] * aspect), stored[1])[2:]
    far_corner = np.float32([[[placement.left + placement.width, placement.top + placement.height]]])
    assert to_source(far_corner, np.array([placement]))[0, 0] == pytest.approx(stored)


def test_overlaps_are_torchvisions():
    import torch
    import torchvision

    boxes = np.sort(np.random.default_rng(0).uniform(0, 100, (90, 2, 2)), axis=1).reshape(-1, 4)
    expected = torchvision.ops.box_iou(torch.tensor(boxes[:40]), torch.tensor(boxes[40:]))
    assert box_iou(boxes[:40, None], boxes[40:]) == pytest.approx(expected.numpy())
    assert box_iou(np.zeros(4), np.zeros(4)) == 0


def by_kernel(canvas, arrays, describe=None, dtype=np.float32):
    """One launch for all arrays, in grey levels. `describe` gives each uploaded image another description."""
    from pipeline.backends.tensorrt.staging import Stager
    from pipeline.gpu.cuda import Gpu
    from pipeline.gpu.kernels.letterbox import LetterboxKernel
    from pipeline.gpu.memory import ArrayLayout, PackedArrays

    gpu, shape = Gpu(), (len(arrays), 3, canvas.height, canvas.width)
    with gpu.current():
        stream, stager, kernel = gpu.stream(), Stager(gpu, None), LetterboxKernel(gpu, len(arrays))
        images = stager.upload(arrays)
        stager.hand_over(stream)
        images = list(map(describe, images, range(len(images)))) if describe else images
        placements = [place(canvas, *image.upright_size) for image in images]
        output = PackedArrays(gpu, [ArrayLayout(shape, dtype)])
        kernel.load(images, placements)
        kernel.enqueue(stream, output.pointers[0], shape, canvas.pad, dtype == np.float16)
        output.download(stream)
        stream.synchronize()
        return np.rint(output.host[0].astype(np.float32) * 255), placements


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("canvas", "dtype"), [*((canvas, np.float32) for canvas in CANVASES), (CANVASES[1], np.float16)]
)
def test_the_kernel_is_within_one_grey_level_of_opencv(canvas, dtype):
    random = np.random.default_rng(canvas.height)
    arrays = [random.integers(0, 256, (height, width, 3), np.uint8) for width, height in sizes(canvas.height, 40)]
    for array, found, at in zip(arrays, *by_kernel(canvas, arrays, dtype=dtype), strict=True):
        error = abs(found - by_opencv(array, at, canvas.pad))
        assert error.max() <= 1 and error.mean() < 0.01, at


@pytest.mark.gpu
def test_the_kernel_turns_images_upright_as_pillow_does():
    from PIL import Image, ImageOps

    stored = np.random.default_rng(0).integers(0, 256, (75, 110, 3), np.uint8)
    found, placements = by_kernel(CANVASES[0], [stored] * 8, lambda image, i: image._replace(orientation=i + 1))
    for index in range(8):
        image = Image.fromarray(stored)
        image.getexif()[0x0112] = index + 1
        upright = np.asarray(ImageOps.exif_transpose(image))
        assert abs(found[index] - by_opencv(upright, placements[index], 114)).max() <= 1, index + 1


@pytest.mark.gpu
def test_the_kernel_reads_nv12_as_opencv_does():
    planes = np.random.default_rng(0).integers(16, 236, (72, 96), np.uint8)

    def as_nv12(image, _):
        start = image.pointer - 2
        return DeviceImage(start, 96, 48, 96, 1, 0, yuv=Yuv(start + 48 * 96, 0.299, 0.114, False))

    (found,), (at,) = by_kernel(Canvas(48, 96), [planes.reshape(72, 32, 3)], as_nv12)
    assert abs(found - by_opencv(cv2.cvtColor(planes, cv2.COLOR_YUV2BGR_NV12), at, 114)).max() <= 1
