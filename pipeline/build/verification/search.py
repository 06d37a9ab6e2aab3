"""Breeding pictures in which a model finds objects.

An engine with a baked threshold reports nothing where its model sees nothing, and so would a broken one. A detector
scores all parts of a picture in one run, so each run tries a whole mosaic of drawings. The best are copied, changed at
random and tried again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from pipeline.build.verification.reference import CheckPicture, Reference

_GRID = 4  # tiles along each side of a mosaic
_PARENTS = 4
_FRESH_ROUNDS = 3  # of new drawings, before any is copied
_NOISE = 4  # grey levels. In flat areas, scores would tie


class _Tile(NamedTuple):
    score: float
    pixels: np.ndarray


def mosaics(reference: Reference, height: int, width: int) -> Iterator[CheckPicture]:
    """Endless pictures of this size, in which the model's scores tend to rise. They are the same on every call."""
    random = np.random.default_rng(0)
    tile_size = (-(-height // _GRID), -(-width // _GRID))
    parents: list[_Tile] = []
    rounds = 0
    while True:
        if rounds < _FRESH_ROUNDS:
            tiles = [_drawing(random, *tile_size) for _ in range(_GRID**2)]
        else:
            tiles = [_mutate(random, parents[index].pixels) for index in random.integers(_PARENTS, size=_GRID**2)]
        rounds += 1
        mosaic = np.vstack([np.hstack(tiles[row * _GRID : (row + 1) * _GRID]) for row in range(_GRID)])
        noise = random.integers(_NOISE, size=(height, width, 3), dtype=np.uint8)
        sample = reference.sample(cv2.add(mosaic[:height, :width], noise))
        yield sample
        parents += map(_Tile, _tile_scores(sample, *tile_size), tiles)
        parents = sorted(parents, key=lambda tile: -tile.score)[:_PARENTS]


def _tile_scores(sample: CheckPicture, tile_height: int, tile_width: int) -> list[float]:
    """The best score of the boxes whose centre lies in each tile."""
    boxes = np.nan_to_num(sample.candidates.boxes[0])
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 - (sample.placement.left, sample.placement.top)
    columns, rows = (centres // (tile_width, tile_height)).clip(0, _GRID - 1).astype(int).T
    best = np.zeros(_GRID**2)
    np.fmax.at(best, rows * _GRID + columns, sample.scores)
    return best.tolist()


def _drawing(random: np.random.Generator, height: int, width: int) -> np.ndarray:
    """A few shapes on a plain ground."""
    tile = np.full((height, width, 3), _colour(random), np.uint8)
    for _ in range(random.integers(1, 12)):
        _draw_shape(random, tile)
    return tile


def _mutate(random: np.random.Generator, parent: np.ndarray) -> np.ndarray:
    tile = parent.copy()
    changes = (_draw_shape, _draw_shape, _draw_shape, _warp, _tint, _roughen, _blur)
    for index in random.integers(len(changes), size=random.integers(1, 4)):
        changes[index](random, tile)
    return tile


def _colour(random: np.random.Generator) -> list[int]:
    """Any colour, most often a dull one."""
    colour = random.uniform(0, 255) + random.normal(size=3) * random.choice([10, 40, 150])
    return colour.clip(0, 255).astype(int).tolist()


def _draw_shape(random: np.random.Generator, tile: np.ndarray) -> None:
    size = np.array(tile.shape[1::-1])
    centre = (random.uniform(0.2, 0.8, 2) * size).astype(int)
    radii = (random.uniform(0.4, 1, 2) * np.exp(random.uniform(-3, -0.9)) * size).astype(int)
    colour = _colour(random)
    kind = random.choice(["ellipse", "rectangle", "line"])
    if kind == "ellipse":
        cv2.ellipse(tile, centre.tolist(), radii.tolist(), random.uniform(0, 180), 0, 360, colour, -1, cv2.LINE_AA)
    elif kind == "rectangle":
        cv2.rectangle(tile, (centre - radii).tolist(), (centre + radii).tolist(), colour, -1)
    else:
        steps = random.normal(size=2) + random.normal(size=(6, 2))
        points = centre + steps.cumsum(axis=0) * radii / 4
        cv2.polylines(tile, [points.astype(np.int32)], False, colour, int(random.integers(1, 6)), cv2.LINE_AA)


def _warp(random: np.random.Generator, tile: np.ndarray) -> None:
    """Move, stretch and turn the tile a little."""
    size = np.array(tile.shape[1::-1])
    linear = np.eye(2) + random.normal(0, 0.12, (2, 2))
    shift = size / 2 - linear @ size / 2 + random.normal(0, 0.04, 2) * size
    tile[:] = cv2.warpAffine(tile, np.column_stack([linear, shift]), size.tolist(), borderMode=cv2.BORDER_REPLICATE)


def _tint(random: np.random.Generator, tile: np.ndarray) -> None:
    contrast = random.normal(1, 0.2)
    tile[:] = ((tile - 128.0) * contrast + random.normal(128, 20, 3)).clip(0, 255)


def _roughen(random: np.random.Generator, tile: np.ndarray) -> None:
    """Add clouds or grain."""
    cells = 2 ** random.integers(2, 7)
    texture = cv2.resize(random.normal(0, 12, (cells, cells)), tile.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    tile[:] = (tile + texture[..., None]).clip(0, 255)


def _blur(random: np.random.Generator, tile: np.ndarray) -> None:
    tile[:] = cv2.GaussianBlur(tile, (0, 0), random.uniform(0.5, 2))
