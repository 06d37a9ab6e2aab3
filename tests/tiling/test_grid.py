"""Where tiles lie, and that a tile of a picture on the GPU shows the right pixels."""

import ctypes

import numpy as np
import pytest

from pipeline.backends.base import BackendOptions
from pipeline.errors import ImageError, PipelineError
from pipeline.images.decode import upright
from pipeline.images.pictures import DeviceImage, Yuv
from pipeline.spec import Canvas
from pipeline.tiling.grid import Tiling, lay_grid
from pipeline.tiling.views import cut

SQUARE = Canvas(640, 640)


@pytest.mark.parametrize("seed", range(40))
def test_the_fewest_tiles_cover_a_picture_with_the_overlap(seed):
    rng = np.random.default_rng(seed)
    size = 2 * int(rng.integers(16, 400))
    overlap = float(rng.choice([0, 0.1, 0.2, 0.5]))
    width, height = rng.integers([size + 1, 1], 8 * size).tolist()
    grid = lay_grid(Tiling(SQUARE, size, overlap), width, height)

    assert grid.views[0].tolist() == [0, 0, width, height]
    assert len(grid.views) == len(grid.placements) == 1 + len(grid.lefts) * len(grid.tops)
    assert (grid.views[1:, 2:] - grid.views[1:, :2] == [size, min(size, height)]).all()
    for axis, length in enumerate((width, height)):
        starts = np.unique(grid.views[1:, axis])
        assert (starts[0], grid.views[1:, axis + 2].max()) == (0, length)
        assert (np.diff(starts) <= size * (1 - overlap) + 0.5).all()
        assert len(starts) == 1 or (len(starts) - 2) * (size * (1 - overlap) - 2) < length - size
        assert length % 2 or not (starts % 2).any()


def test_a_picture_that_fits_gets_no_tiles():
    assert lay_grid(Tiling(SQUARE, 640, 0.2), 640, 480).views.tolist() == [[0, 0, 640, 480]]


def test_tiles_have_the_shape_of_the_canvas_as_they_are_shown():
    wide = Canvas(384, 640)
    assert lay_grid(Tiling.from_options(wide, True, None), 3000, 2000).tile_size == (640, 384)
    assert lay_grid(Tiling.from_options(wide, 320, None), 3000, 2000).tile_size == (320, 192)
    anamorphic = lay_grid(Tiling.from_options(SQUARE, True, None), 1440, 1080, pixel_aspect=4 / 3)
    assert anamorphic.tile_size == (480, 640)
    assert [(placed.width, placed.height) for placed in anamorphic.placements[:2]] == [(640, 360), (640, 640)]


def test_the_whole_picture_shares_the_canvas_of_its_tiles():
    tiling = Tiling(Canvas(640, 640, smaller=((448, 640), (320, 640))), 640, 0.2)
    assert {placed.canvas_height for placed in lay_grid(tiling, 6000, 4000).placements} == {640}
    assert {placed.canvas_height for placed in lay_grid(tiling, 6000, 400).placements} == {448}


def test_too_many_tiles_are_refused():
    with pytest.raises(ImageError, match=r"over the limit of 20,000\. Raise tile or lower tile_overlap"):
        lay_grid(Tiling(SQUARE, 32, 0.5), 6000, 4000)


@pytest.mark.parametrize(
    "options",
    [
        *({"tile": size} for size in (0, 31, -640, 640.5, "640")),
        *({"tile": True, "tile_overlap": overlap} for overlap in (-0.1, 1, 20, float("nan"), "0.2")),
        {"tile_overlap": 0.2},
        {"tile": False, "tile_overlap": 0},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(PipelineError, match=f"^{list(options)[-1]} "):
        BackendOptions(**options)


def read(image):
    """The upright samples that the letterbox kernel would fetch, here from host memory."""
    stored = np.zeros((image.height, image.width, 3), np.uint8)
    for row, column in np.ndindex(image.height, image.width):
        first = image.pointer + row * image.row_stride + column * image.pixel_stride
        addresses = [first, first + image.channel_stride, first + 2 * image.channel_stride]
        if image.yuv:
            chroma = image.yuv.pointer + row // 2 * image.row_stride + (column & ~1) * image.pixel_stride
            addresses = [first, chroma, chroma + image.pixel_stride]
        stored[row, column] = [ctypes.c_uint8.from_address(address).value for address in addresses]
    return upright(stored, image.orientation)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("layout", ["rgb", "reversed", "nv12", "p010"])
def test_a_tile_on_the_gpu_shows_its_part_of_the_upright_picture(layout, orientation):
    width = 54
    height = 38
    memory = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    start = memory.ctypes.data
    if layout == "rgb":
        picture = DeviceImage(start, width, height, 3 * width, 3, 1, orientation)
    elif layout == "reversed":
        picture = DeviceImage(start + memory.size - 1, width, height, -3 * width, -3, -1, orientation)
    else:
        sample = 1 if layout == "nv12" else 2
        colour = Yuv(start + sample * width * height, 0.299, 0.114, False)
        picture = DeviceImage(start, width, height, sample * width, sample, 0, orientation, colour)

    views = lay_grid(Tiling(SQUARE, 33, 0.25), *picture.upright_size).views
    assert len(views) == 5
    for part, expected in zip(cut(picture, views), cut(read(picture), views), strict=True):
        assert np.array_equal(read(part), expected)
