"""Where a picture's tiles lie."""

import math
from dataclasses import replace
from functools import lru_cache
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from pipeline.errors import ImageError, PipelineError, option
from pipeline.geometry import Placement, place
from pipeline.spec import Canvas

DEFAULT_OVERLAP = 0.2
MAX_OVERLAP = 0.9
MIN_SIZE = 32
MAX_TILES = 20_000  # of one picture


def check_options(tile: bool | int | None, overlap: float | None) -> None:
    """Raise `PipelineError` unless these are a `Detector`'s `tile` and `tile_overlap`."""
    is_size = isinstance(tile, Integral) and int(tile) >= MIN_SIZE
    if not (tile is None or isinstance(tile, bool) or is_size):
        raise PipelineError(f"{option('tile')} must be a whole number of pixels, at least {MIN_SIZE}, not {tile!r}")
    if overlap is None:
        return
    if not tile:
        raise PipelineError(f"{option('tile_overlap')} acts only on tiles. Add {option('tile', True)}.")
    if not isinstance(overlap, Real) or not 0 <= overlap <= MAX_OVERLAP:
        raise PipelineError(
            f"{option('tile_overlap')} is a fraction of a tile, from 0 to {MAX_OVERLAP}, not {overlap!r}"
        )


class Grid(NamedTuple):
    """The views of one picture that go through the model: the whole picture first, then its tiles row by row."""

    views: np.ndarray  # INT32 [V,4]: x1, y1, x2, y2 in the upright picture
    placements: list[Placement]  # of each view on its canvas
    tile_size: tuple[int, int]  # width and height
    lefts: np.ndarray  # of the columns of tiles
    tops: np.ndarray  # of the rows

    def fit_into_a_tile(self, boxes: np.ndarray) -> np.ndarray:
        """For each of the `boxes` [N,4], whether one tile holds all of it that is in the picture."""
        boxes = np.minimum(np.maximum(boxes, 0), self.views[0, [2, 3, 2, 3]])
        nearest_left = self.lefts[self.lefts.searchsorted(boxes[:, 0], side="right") - 1]
        nearest_top = self.tops[self.tops.searchsorted(boxes[:, 1], side="right") - 1]
        width, height = self.tile_size
        return (boxes[:, 2] <= nearest_left + width) & (boxes[:, 3] <= nearest_top + height)


class Tiling(NamedTuple):
    """How a model's pictures are cut. Tiles have the shape of its canvas."""

    canvas: Canvas
    size: int  # a tile's longer side, in pixels of the picture
    overlap: float  # the least part of a tile's side that it shares with its neighbour

    @classmethod
    def from_options(cls, canvas: Canvas, tile: bool | int | None, overlap: float | None) -> "Tiling | None":
        """What a `Detector`'s `tile` and `tile_overlap` ask for, which is None for no tiles."""
        if not tile:
            return None
        size = _longer_side(canvas) if tile is True else int(tile)
        return cls(canvas, size, DEFAULT_OVERLAP if overlap is None else float(overlap))


@lru_cache(maxsize=256)
def lay_grid(tiling: Tiling, width: int, height: int, pixel_aspect: float = 1.0) -> Grid:
    """Cover an upright picture with tiles of one size, evenly spread. A picture that fits into a tile gets none.

    Sizes and offsets are even wherever the picture's size is, since a video's colour has one sample for 2x2 pixels.

    Raises:
        ImageError: it would take more than `MAX_TILES`.
    """
    canvas = tiling.canvas
    scale = tiling.size / _longer_side(canvas)
    tile_width = min(width, _even((canvas.width - canvas.margin) * scale / pixel_aspect))
    tile_height = min(height, _even((canvas.height - canvas.margin) * scale))
    whole = np.array([[0, 0, width, height]], np.int32)
    tile_placement = place(canvas, tile_width, tile_height, pixel_aspect)
    lefts = _starts(width, tile_width, tiling.overlap)
    tops = _starts(height, tile_height, tiling.overlap)
    count = len(lefts) * len(tops)
    if count == 1:
        return Grid(whole, [tile_placement], (width, height), lefts, tops)
    if count > MAX_TILES:
        raise ImageError(
            f"its {width}x{height} pixels make {count:,} tiles, over the limit of {MAX_TILES:,}. "
            f"Raise {option('tile')} or lower {option('tile_overlap')}"
        )
    corners = np.stack(np.meshgrid(lefts, tops), axis=-1).reshape(-1, 2)
    tiles = np.hstack([corners, corners + np.array([tile_width, tile_height])])
    # On the tiles' canvas, the whole picture needs no launch of its own.
    tiles_canvas = replace(canvas, smaller=((tile_placement.canvas_height, tile_placement.canvas_width),))
    placements = [place(tiles_canvas, width, height, pixel_aspect)] + [tile_placement] * count
    return Grid(np.vstack([whole, tiles], dtype=np.int32), placements, (tile_width, tile_height), lefts, tops)


def _longer_side(canvas: Canvas) -> int:
    return max(canvas.width, canvas.height) - canvas.margin


def _even(length: float) -> int:
    return 2 * max(1, math.ceil(round(length) / 2))


def _starts(length: int, size: int, overlap: float) -> np.ndarray:
    """Where the fewest tiles of `size` start that cover `length` with at least that overlap."""
    last = length - size
    pairs_per_step = max(1, round(size * (1 - overlap)) // 2)  # all counting is in pairs of pixels
    pairs = math.ceil(last / 2)
    steps = math.ceil(pairs / pairs_per_step)
    return np.minimum(2 * (np.arange(steps + 1) * pairs // max(steps, 1)), last)
