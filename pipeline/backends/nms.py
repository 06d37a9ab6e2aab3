"""Non-maximum suppression on the CPU. kernels/nms.cu does the same on the GPU."""

from typing import NamedTuple

import numpy as np

from pipeline.backends.request import Request
from pipeline.spec import Spec, Thresholds


class Kept(NamedTuple):
    """A batch after NMS, laid out as the tails' outputs are: M rows per image, of which `counts` are in use.

    A negative score in an image's last, unused row says that its candidates ran out before its detections did.
    """

    counts: np.ndarray  # [B,1]
    boxes: np.ndarray  # [B,M,4] on the canvas
    scores: np.ndarray  # [B,M]
    classes: np.ndarray  # [B,M]
    extras: np.ndarray | None = None  # [B,M,E]


def select(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    thresholds: Thresholds,
    suppress: bool = True,
    angles: np.ndarray | None = None,
) -> np.ndarray:
    """Indices of the survivors among xyxy `boxes` [K,4], best first; of equal scores the earlier comes first.

    Upright boxes get greedy NMS. Rotated ones get what their models are validated with: probabilistic IoU, and a box
    falls to any better one, even one that has fallen itself.
    """
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > np.float32(thresholds.conf))]
    if not suppress:
        return order[: thresholds.max_det]
    groups = np.zeros_like(order) if thresholds.agnostic else classes[order]
    shapes = boxes[order] if angles is None else _gaussians(boxes[order], angles[order])
    overlap = _iou if angles is None else _probabilistic_iou
    alive, kept = np.ones(len(order), bool), []
    with np.errstate(divide="ignore", invalid="ignore"):
        for i in range(len(order)):
            if alive[i]:
                kept.append(i)
                if len(kept) == thresholds.max_det:
                    break
            if alive[i] or angles is not None:
                rivals = i + 1 + np.flatnonzero(alive[i + 1 :] & (groups[i + 1 :] == groups[i]))
                alive[rivals[overlap(shapes[i], shapes[rivals]) > np.float32(thresholds.iou)]] = False
    return order[kept]


def select_batch(spec: Spec, request: Request, candidates: list[np.ndarray]) -> Kept:
    """`select` on the boundary's boxes, scores, classes and extras."""
    boxes, scores, classes, *extras = candidates[:4]
    limits = request.thresholds
    counts, rows = np.zeros((len(boxes), 1), np.int32), np.zeros((len(boxes), limits.max_det), np.intp)
    for image in range(len(boxes)):
        angles = extras[0][image, :, 0] if spec.task == "obb" else None
        offered = np.where(request.wanted[classes[image]], scores[image], -1)
        chosen = select(boxes[image], offered, classes[image], limits, not spec.end_to_end, angles)
        counts[image], rows[image, : len(chosen)] = len(chosen), chosen
    kept = Kept(counts, *(array[np.arange(len(boxes))[:, None], rows] for array in candidates[:4]))
    if scores.shape[1] < spec.anchors:
        kept.scores[(scores[:, -1] > np.float32(limits.conf)) & (counts[:, 0] < limits.max_det), -1] = -1
    return kept


def _iou(one: np.ndarray, many: np.ndarray) -> np.ndarray:
    sides = np.maximum(np.minimum(one[2:], many[:, 2:]) - np.maximum(one[:2], many[:, :2]), 0)
    both = sides[:, 0] * sides[:, 1]
    return both / ((one[2] - one[0]) * (one[3] - one[1]) + (many[:, 2:] - many[:, :2]).prod(axis=1) - both)


def _gaussians(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """[N,5]: the centre and the covariances xx, yy and xy of points spread evenly over each rotated box."""
    along, across = ((boxes[:, 2:] - boxes[:, :2]) ** 2 / 12).T
    cos, sin = np.cos(angles), np.sin(angles)
    spread = [along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin]
    return np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, *spread])


def _probabilistic_iou(one: np.ndarray, many: np.ndarray) -> np.ndarray:
    """One minus the Hellinger distance between Gaussians."""

    def determinant(g: np.ndarray) -> np.ndarray:
        return np.maximum(g[..., 2] * g[..., 3] - g[..., 4] ** 2, 0)

    mean, (dx, dy) = (one + many) / 2, (many[:, :2] - one[:2]).T
    apart = (mean[:, 3] * dx**2 - 2 * mean[:, 4] * dx * dy + mean[:, 2] * dy**2) / determinant(mean)
    bhattacharyya = apart / 8 + np.log(determinant(mean) / np.sqrt(determinant(one) * determinant(many))) / 2
    return 1 - np.sqrt(np.maximum(1 - np.exp(-bhattacharyya), 0))
