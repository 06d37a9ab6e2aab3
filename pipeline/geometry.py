"""The letterbox, the way back from it, and the overlap of boxes. The CPU, the kernels and calibration all use this."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from pipeline.spec import Canvas


class Placement(NamedTuple):
    """Where an upright source image lies on its canvas. All in whole pixels."""

    source_width: int
    source_height: int
    width: int
    height: int
    left: int
    top: int
    canvas_width: int
    canvas_height: int


class Placements(NamedTuple):
    """Many `Placement`s as arrays, each [N,2] with x before y."""

    source_size: np.ndarray
    size: np.ndarray
    corner: np.ndarray
    canvas_size: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Placements":
        """`rows` [N,8] has the fields of a `Placement` in each row."""
        return cls(rows[:, 0:2], rows[:, 2:4], rows[:, 4:6], rows[:, 6:8])


def as_rows(placements: Sequence[Placement]) -> np.ndarray:
    """[N,8] with the fields of a placement in each row. `np.array` takes five times as long over named tuples."""
    return np.fromiter(chain.from_iterable(placements), np.int64).reshape(-1, len(Placement._fields))


@lru_cache(maxsize=4096)
def place(canvas: Canvas, source_width: int, source_height: int, pixel_aspect: float = 1.0) -> Placement:
    """Scale an image to fill the full canvas, then take the smallest of the model's canvases that holds it.

    `pixel_aspect` is a source pixel's width over its height. The image gets the shape in which it is shown.
    """
    width = canvas.width - canvas.margin
    height = canvas.height - canvas.margin
    if canvas.resize != "stretch":
        shown_width = source_width * pixel_aspect
        gain = min(width / shown_width, height / source_height)
        width = max(1, round(shown_width * gain))
        height = max(1, round(source_height * gain))

    canvas_height = canvas.height
    canvas_width = canvas.width
    for rows, columns in canvas.smaller:
        if rows >= height and columns >= width and rows * columns < canvas_height * canvas_width:
            canvas_height = rows
            canvas_width = columns

    left = top = 0
    if canvas.resize != "top-left":
        left = (canvas_width - width) // 2
        top = (canvas_height - height) // 2
    return Placement(source_width, source_height, width, height, left, top, canvas_width, canvas_height)


def resize(image: np.ndarray, placement: Placement) -> np.ndarray:
    """An HWC image at its size on the canvas: bilinear, without antialiasing, as the models were trained."""
    if image.shape[:2] == (placement.height, placement.width):
        return image
    import cv2  # a tenth of a second that a folder of JPEGs on the GPU never needs

    return cv2.resize(image, (placement.width, placement.height), interpolation=cv2.INTER_LINEAR)


def to_planes(image: np.ndarray, placement: Placement, pad: int) -> np.ndarray:
    """An HWC BGR uint8 image on its canvas, as the network's input: FP32 [3,H,W], RGB, 0 to 1."""
    planes = np.full((3, placement.canvas_height, placement.canvas_width), pad, np.uint8)
    rows = slice(placement.top, placement.top + placement.height)
    columns = slice(placement.left, placement.left + placement.width)
    planes[:, rows, columns] = resize(image, placement).transpose(2, 0, 1)[::-1]
    return np.divide(planes, np.float32(255), dtype=np.float32)


def letterbox(image: np.ndarray, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    """`place` and `to_planes` in one step."""
    placement = place(canvas, image.shape[1], image.shape[0])
    return to_planes(image, placement, canvas.pad), placement


def to_source(points: np.ndarray, placements: np.ndarray, clip: bool = True) -> np.ndarray:
    """Canvas points [N,P,2] in source pixels. `placements` [N,8] holds a `Placement` for each row."""
    where = Placements.from_rows(placements.astype(np.float32))
    source_size = where.source_size[:, None]
    moved = (points - where.corner[:, None]) * (source_size / where.size[:, None])
    if clip:
        return np.minimum(np.maximum(moved, 0), source_size)
    return moved


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union of x1, y1, x2, y2 boxes [...,4], broadcast against each other.

    For all pairs of [N,4] and [M,4], pass `first[:, None]` and `second`. Two boxes without area give 0.
    """
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    sides = np.maximum(bottom_right - top_left, 0)
    intersection = sides[..., 0] * sides[..., 1]
    union = box_area(first) + box_area(second) - intersection
    return intersection / np.where(union > 0, union, 1)


def box_area(boxes: np.ndarray) -> np.ndarray:
    """The areas of x1, y1, x2, y2 boxes [...,4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
