"""The areas of polygons, and of their intersections with rotated boxes."""

import numpy as np


def polygon_area(points: np.ndarray) -> np.ndarray:
    """The areas of polygons [...,P,2], by the shoelace formula."""
    following = np.concatenate([points[..., 1:, :], points[..., :1, :]], axis=-2)
    return abs(_cross(points, following).sum(axis=-1)) / 2


def in_turning_order(corners: np.ndarray) -> np.ndarray:
    """Quadrilaterals [N,4,2] with their corners in the order of rising angle, whichever order they had."""
    offsets = corners - corners.mean(axis=1, keepdims=True)
    order = np.arctan2(offsets[..., 1], offsets[..., 0]).argsort(axis=1)
    return np.take_along_axis(corners, order[..., None], axis=1)


def intersection_area(boxes: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """The area that each convex box [N,4,2] shares with its polygon [N,P,2]. Boxes must be `in_turning_order`."""
    clipped = polygons
    for corner in range(4):
        start = boxes[:, None, corner]
        end = boxes[:, None, (corner + 1) % 4]
        clipped = _clip(clipped, start, end - start)
    return np.minimum(polygon_area(clipped), polygon_area(boxes))  # a box without area has no edge to clip with


def _clip(points: np.ndarray, start: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The part of each polygon [N,P,2] that lies on the inner side of its line, as [N,2P,2].

    This is Sutherland and Hodgman's clipping with a fixed number of points: one that would be dropped moves to the
    line's start instead, since a detour along the line encloses no area.
    """
    depth = _cross(direction, points - start)
    next_depth = np.roll(depth, -1, axis=1)
    inside = depth >= 0
    crosses = inside != (next_depth >= 0)
    share = np.divide(depth, depth - next_depth, out=np.zeros_like(depth), where=crosses)
    crossing = points + share[..., None] * (np.roll(points, -1, axis=1) - points)
    kept = np.where(inside[..., None], points, start)
    following = np.where(crosses[..., None], crossing, kept)
    return np.stack([kept, following], axis=2).reshape(len(points), 2 * points.shape[1], 2)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
