"""The letterbox geometry. It serves the CPU, the CUDA kernel, calibration and the way back."""

from functools import lru_cache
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


@lru_cache(maxsize=4096)
def place(canvas: Canvas, source_width: int, source_height: int) -> Placement:
    """Scale an image to fill the full canvas, then take the smallest of the model's canvases that holds it."""
    width, height = canvas.width - canvas.margin, canvas.height - canvas.margin
    if canvas.resize != "stretch":
        gain = min(width / source_width, height / source_height)
        width, height = max(1, round(source_width * gain)), max(1, round(source_height * gain))
    sizes = [(canvas.height, canvas.width), *(s for s in canvas.smaller if s[0] >= height and s[1] >= width)]
    rows, columns = min(sizes, key=lambda size: size[0] * size[1])
    left, top = (0, 0) if canvas.resize == "top-left" else ((columns - width) // 2, (rows - height) // 2)
    return Placement(source_width, source_height, width, height, left, top, columns, rows)


def resize(image: np.ndarray, at: Placement) -> np.ndarray:
    """An HWC image at its size on the canvas: bilinear, without antialiasing, as the models were trained."""
    if image.shape[:2] == (at.height, at.width):
        return image
    import cv2  # a tenth of a second that a folder of JPEGs on the GPU never needs

    return cv2.resize(image, (at.width, at.height), interpolation=cv2.INTER_LINEAR)


def to_planes(image: np.ndarray, at: Placement, pad: int) -> np.ndarray:
    """An HWC BGR uint8 image as the network's FP32 [3,H,W] RGB input."""
    planes = np.full((3, at.canvas_height, at.canvas_width), pad, np.uint8)
    planes[:, at.top : at.top + at.height, at.left : at.left + at.width] = resize(image, at).transpose(2, 0, 1)[::-1]
    return np.divide(planes, np.float32(255), dtype=np.float32)


def letterbox(image: np.ndarray, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    """`place` and `to_planes` in one step."""
    at = place(canvas, image.shape[1], image.shape[0])
    return to_planes(image, at, canvas.pad), at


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


def to_source(points: np.ndarray, placements: np.ndarray, clip: bool = True) -> np.ndarray:
    """Canvas points [N,P,2] in source pixels. `placements` [N,8] holds a `Placement` for each row."""
    source, size, corner, _ = placements.astype(np.float32).reshape(-1, 1, 4, 2).transpose(2, 0, 1, 3)
    moved = (points - corner) * (source / size)
    return np.minimum(np.maximum(moved, 0), source) if clip else moved
