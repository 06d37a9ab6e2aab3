"""Rotated boxes across seams. Each is FP32 [4,2]: its corners in order."""

import numpy as np

from pipeline.polygons import clip, in_turning_order, intersection_area, polygon_area, signed_area

_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]  # of x1, y1, x2, y2, in turning order


def iou_within(first: np.ndarray, second: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """The IoU of the parts of each pair of rotated boxes [N,4,2] that lie in its region [N,4]: x1, y1, x2, y2."""
    outlines = regions[:, _CORNERS].astype(np.float64)  # FP32 is too coarse for areas far from the origin
    windows = in_turning_order(second.astype(np.float64))
    first_parts = clip(first.astype(np.float64), outlines)
    second_areas = intersection_area(outlines, windows)
    intersection = np.minimum(intersection_area(windows, first_parts), second_areas)
    union = polygon_area(first_parts) + second_areas - intersection
    return intersection / np.where(union > 0, union, 1)


def enclose(pieces: np.ndarray) -> np.ndarray:
    """The smallest rotated box around the rotated boxes `pieces` [N,4,2], with its corners in the first one's order."""
    import cv2

    corners = cv2.boxPoints(cv2.minAreaRect(pieces.reshape(-1, 2)))
    if (signed_area(corners.astype(np.float64)) > 0) != (signed_area(pieces[0].astype(np.float64)) > 0):
        corners = corners[::-1]
    heading = pieces[0, 0] - pieces[0, 3]
    sides = corners - np.roll(corners, 1, axis=0)
    alignment = sides @ heading / np.maximum(np.linalg.norm(sides, axis=1), 1e-6)
    return np.roll(corners, -int(alignment.argmax()), axis=0)
