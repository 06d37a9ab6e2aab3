"""The areas of polygons, and of their intersections with rotated boxes."""

import numpy as np


def polygon_area(points: np.ndarray) -> np.ndarray:
    """The areas of polygons [...,P,2]."""
    return abs(signed_area(points))


def signed_area(points: np.ndarray) -> np.ndarray:
    """The areas of polygons [...,P,2] by the shoelace formula: negative where the points go against rising angle."""
    following = np.concatenate([points[..., 1:, :], points[..., :1, :]], axis=-2)
    return _cross(points, following).sum(axis=-1) / 2


def in_turning_order(corners: np.ndarray) -> np.ndarray:
    """Quadrilaterals [N,4,2] with their corners in the order of rising angle, whichever order they had."""
    offsets = corners - corners.mean(axis=1, keepdims=True)
    order = np.arctan2(offsets[..., 1], offsets[..., 0]).argsort(axis=1)
    return np.take_along_axis(corners, order[..., None], axis=1)


def intersection_area(boxes: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """The area that each convex box [N,4,2] shares with its polygon [N,P,2]. Boxes must be `in_turning_order`."""
    shared = polygon_area(clip(polygons, boxes))
    return np.minimum(shared, polygon_area(boxes))  # a box without area has no edge to clip with


def clip(polygons: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The part of each polygon [N,P,2] inside its convex box [N,4,2], by Sutherland and Hodgman's method.

    Boxes must be `in_turning_order`. A part with fewer points than another repeats its first.
    """
    for corner in range(4):
        start = boxes[:, None, corner]
        end = boxes[:, None, (corner + 1) % 4]
        polygons = _clip_at_line(polygons, start, end - start)
    return polygons


def _clip_at_line(points: np.ndarray, start: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The part of each polygon [N,P,2] that lies on the inner side of its line."""
    depth = _cross(direction, points - start)
    inside = depth >= 0
    if inside.all():
        return points
    next_depth = np.roll(depth, -1, axis=1)
    crosses = inside != (next_depth >= 0)
    share = np.divide(depth, depth - next_depth, out=np.zeros_like(depth), where=crosses)
    crossing = points + share[..., None] * (np.roll(points, -1, axis=1) - points)
    candidates = np.stack([points, crossing], axis=2).reshape(len(points), -1, 2)
    kept = np.stack([inside, crosses], axis=2).reshape(len(points), -1)

    counts = kept.sum(axis=1, keepdims=True)
    order = np.argsort(~kept, axis=1, kind="stable")[:, : max(counts.max(), 1)]
    order = np.where(np.arange(order.shape[1]) < counts, order, order[:, :1])
    return candidates[np.arange(len(points))[:, None], order]


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
