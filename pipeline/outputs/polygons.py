"""Masks as polygons, which is how training sets hold them."""

from typing import NamedTuple

import numpy as np

from pipeline import rle
from pipeline.results import Detections


class Polygons(NamedTuple):
    parts: list[np.ndarray]  # [P,2] each, through the centres of the outermost pixels. Holes are filled
    area: float  # in pixels


def polygons(mask: str, found: Detections) -> Polygons:
    """The outlines of one of the masks of `found`. There are none for a mask that is empty or a mere line."""
    import cv2

    bitmap, left, top = rle.decode_box(mask, found.height, found.width)
    if not bitmap.size:
        return Polygons([], 0)
    pixels = np.ascontiguousarray(bitmap).view(np.uint8)
    contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
    return Polygons([contour[:, 0] + 0.5 for contour in contours if len(contour) > 2], int(np.count_nonzero(pixels)))


def box_polygon(box: np.ndarray) -> np.ndarray:
    """A box's corners [4,2], which stand in for a mask without outlines."""
    x1, y1, x2, y2 = box.tolist()
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
