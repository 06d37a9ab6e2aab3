"""From a batch after NMS to `Detections` in source pixels, with as little work per image as can be."""

from collections.abc import Sequence

import numpy as np

from pipeline.backends.masks import Tracer, encode_masks
from pipeline.backends.nms import Kept
from pipeline.backends.request import Request
from pipeline.geometry import Placement, to_source
from pipeline.results import Detections
from pipeline.spec import Spec

_CORNERS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32) / 2


def finish(
    kept: Kept, placements: Sequence[Placement], spec: Spec, request: Request, trace: Tracer | None = None
) -> list[Detections]:
    """The results own their memory. Rows of `kept` past `placements` are padding."""
    count, limits = len(placements), request.thresholds
    room = kept.scores.shape[1]
    # A baked tail may have a lower threshold than the request, and the plugin may count filler rows.
    used = (np.arange(room) < kept.counts[:count]) & (kept.scores[:count] > np.float32(limits.conf))
    truncated = kept.scores[:count, -1] < 0
    if limits.conf > spec.thresholds.conf and room == spec.thresholds.max_det and spec.tail != "runtime":
        truncated &= used.sum(axis=1) == kept.counts[:count, 0]  # else what was pushed out scores too low anyway
    if not request.wanted.all():
        full = used[:, -1].copy()
        used &= request.wanted.take(kept.classes[:count], mode="clip")
        truncated |= full & (used.sum(axis=1) < limits.max_det)  # other classes took the room
    if limits.max_det < room:
        used &= used.cumsum(axis=1) <= limits.max_det
    rows = images, _ = used.nonzero()

    where = np.array(placements)[images]
    boxes = kept.boxes[rows].astype(np.float32, copy=False).reshape(-1, 2, 2)
    scores, classes = kept.scores[rows].astype(np.float32, copy=False), kept.classes[rows].astype(np.int32, copy=False)
    more: dict[str, np.ndarray | list[str]] = {}
    if kept.extras is not None and spec.task == "obb":
        corners = more["corners"] = to_source(_rotate(boxes, kept.extras[rows][:, 0]), where, clip=False)
        xyxy = np.clip(np.hstack([corners.min(axis=1), corners.max(axis=1)]), 0, np.tile(where[:, :2], 2), dtype="f4")
    else:
        xyxy = to_source(boxes, where).reshape(-1, 4)
    if kept.extras is not None and spec.task == "pose":
        points = more["keypoints"] = kept.extras[rows].reshape(len(images), spec.extras // 3, 3)
        points[..., :2] = to_source(points[..., :2], where)
    if kept.extras is not None and trace:
        more["rle"] = encode_masks(trace, images, xyxy, kept.extras[rows], where)

    results, start = [], 0
    for at, stop, cut in zip(placements, used.sum(axis=1).cumsum().tolist(), truncated.tolist(), strict=True):
        own = slice(start, stop)
        found = Detections(xyxy[own], scores[own], classes[own], spec.names, at[0], at[1], truncated=cut)
        for name, values in more.items():
            setattr(found, name, values[own])
        results.append(found)
        start = stop
    return results


def _rotate(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Boxes [N,2,2] turned about their centres, as corners [N,4,2]."""
    cos, sin = np.cos(angles), np.sin(angles)
    turn = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
    return boxes.mean(axis=1, keepdims=True) + (_CORNERS * (boxes[:, 1:] - boxes[:, :1])) @ turn
