"""Rotated boxes across seams. Each is FP32 [4,2]: its corners in order."""

from collections.abc import Iterator

import numpy as np

Polygon = list[list[float]]  # convex: x and y of each corner, in order


def iou_within(one: np.ndarray, other: np.ndarray, region: np.ndarray) -> float:
    """The IoU of the parts of two rotated boxes that lie in `region`: x1, y1, x2, y2."""
    left, top, right, bottom = region.tolist()
    outline = [[left, top], [right, top], [right, bottom], [left, bottom]]
    one_part = _clip(one.tolist(), outline)
    other_part = _clip(other.tolist(), outline)
    one_area = abs(_signed_area(one_part))
    other_area = abs(_signed_area(other_part))
    if not one_area or not other_area:
        return 0
    intersection = abs(_signed_area(_clip(one_part, other.tolist())))
    return intersection / (one_area + other_area - intersection)


def enclose(pieces: np.ndarray) -> np.ndarray:
    """The smallest rotated box around the rotated boxes `pieces` [N,4,2], with its corners in the first one's order."""
    import cv2

    corners = cv2.boxPoints(cv2.minAreaRect(pieces.reshape(-1, 2)))
    if (_signed_area(corners.tolist()) > 0) != (_signed_area(pieces[0].tolist()) > 0):
        corners = corners[::-1]
    heading = pieces[0, 0] - pieces[0, 3]
    sides = corners - np.roll(corners, 1, axis=0)
    alignment = sides @ heading / np.maximum(np.linalg.norm(sides, axis=1), 1e-6)
    return np.roll(corners, -int(alignment.argmax()), axis=0)


def _clip(polygon: Polygon, window: Polygon) -> Polygon:
    """The part of a polygon inside another, by Sutherland and Hodgman's method."""
    turn = 1 if _signed_area(window) > 0 else -1
    for (x1, y1), (x2, y2) in _edges(window):
        depths = [turn * ((x2 - x1) * (y - y1) - (y2 - y1) * (x - x1)) for x, y in polygon]
        if min(depths, default=0) >= 0:
            continue
        kept = []
        for index, (x, y) in enumerate(polygon):
            if (depths[index - 1] < 0) != (depths[index] < 0):
                back = depths[index] / (depths[index] - depths[index - 1])
                last_x, last_y = polygon[index - 1]
                kept.append([x + back * (last_x - x), y + back * (last_y - y)])
            if depths[index] >= 0:
                kept.append([x, y])
        polygon = kept
    return polygon


def _signed_area(polygon: Polygon) -> float:
    return sum(x1 * y2 - x2 * y1 for (x1, y1), (x2, y2) in _edges(polygon)) / 2


def _edges(polygon: Polygon) -> Iterator[tuple[list[float], list[float]]]:
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)
