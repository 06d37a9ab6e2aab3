"""Non-maximum suppression on the CPU. gpu/kernels/nms.cu does the same on the GPU."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.geometry import box_iou
from pipeline.spec import Spec, Thresholds


class Candidates(NamedTuple):
    """The tensors at a graph's boundary: K rows for each image."""

    boxes: np.ndarray  # [B,K,4] on the canvas
    scores: np.ndarray  # [B,K]
    classes: np.ndarray  # [B,K]
    extras: np.ndarray | None = None  # [B,K,E]
    protos: np.ndarray | None = None  # [B,E,h,w]


class Survivors(NamedTuple):
    """A batch after NMS: M rows for each image, best first, of which the first `counts` are in use."""

    counts: np.ndarray  # [B]
    boxes: np.ndarray  # [B,M,4] on the canvas
    scores: np.ndarray  # [B,M]
    classes: np.ndarray  # [B,M]
    extras: np.ndarray | None  # [B,M,E]
    cut_short: np.ndarray  # bool [B]: the list was full or the candidates ran out, so lower scores may be missing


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
    is suppressed by any better one, even one that is suppressed itself.
    """
    passing = np.flatnonzero(scores > np.float32(thresholds.conf))
    order = passing[np.argsort(-scores[passing], kind="stable")]
    if not suppress:
        return order[: thresholds.max_det]
    groups = np.zeros_like(order) if thresholds.agnostic else classes[order]
    shapes = boxes[order] if angles is None else _gaussians(boxes[order], angles[order])
    overlap = box_iou if angles is None else _probabilistic_iou
    alive = np.ones(len(order), bool)
    kept = []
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


def select_batch(
    candidates: Candidates, spec: Spec, thresholds: Thresholds, min_scores: np.ndarray, exhaustive: bool
) -> Survivors:
    """`select` for each image, with `min_scores` [1 or B, classes] in place of the thresholds' `conf`.

    `exhaustive` says that the candidates are all of the network's predictions, not only the best.
    """
    passing = candidates.scores > np.take_along_axis(min_scores, candidates.classes, axis=1)
    offered = np.where(passing, candidates.scores, 0)
    any_score = replace(thresholds, conf=0)
    chosen = []
    for image, (boxes, scores, classes) in enumerate(zip(candidates.boxes, offered, candidates.classes, strict=True)):
        angles = None
        if spec.task == "obb" and candidates.extras is not None:
            angles = candidates.extras[image, :, 0]
        chosen.append(select(boxes, scores, classes, any_score, not spec.end_to_end, angles))

    counts = np.array([len(rows) for rows in chosen])
    padded = np.zeros((len(chosen), max(1, counts.max())), np.intp)
    for image, rows in enumerate(chosen):
        padded[image, : len(rows)] = rows
    picked = (np.arange(len(chosen))[:, None], padded)
    return Survivors(
        counts,
        candidates.boxes[picked],
        candidates.scores[picked],
        candidates.classes[picked],
        None if candidates.extras is None else candidates.extras[picked],
        cut_short(counts, thresholds.max_det, None if exhaustive else candidates.scores[:, -1], min_scores),
    )


def cut_short(counts: np.ndarray, max_det: int, last_scores: np.ndarray | None, min_scores: np.ndarray) -> np.ndarray:
    """`Survivors.cut_short`. `last_scores` has each image's worst candidate's, unless all predictions are there."""
    full = counts >= max_det
    if last_scores is None:
        return full
    return full | (last_scores > min_scores.min(axis=1))


def _gaussians(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """[N,5]: the centre and the covariances xx, yy and xy of points spread evenly over each rotated box."""
    along, across = ((boxes[:, 2:] - boxes[:, :2]) ** 2 / 12).T
    cos = np.cos(angles)
    sin = np.sin(angles)
    spread = [along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin]
    return np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, *spread])


def _probabilistic_iou(one: np.ndarray, many: np.ndarray) -> np.ndarray:
    """One minus the Hellinger distance between Gaussians."""

    def determinant(gaussian: np.ndarray) -> np.ndarray:
        return np.maximum(gaussian[..., 2] * gaussian[..., 3] - gaussian[..., 4] ** 2, 0)

    mean = (one + many) / 2
    dx, dy = (many[:, :2] - one[:2]).T
    apart = (mean[:, 3] * dx**2 - 2 * mean[:, 4] * dx * dy + mean[:, 2] * dy**2) / determinant(mean)
    bhattacharyya = apart / 8 + np.log(determinant(mean) / np.sqrt(determinant(one) * determinant(many))) / 2
    return 1 - np.sqrt(np.maximum(1 - np.exp(-bhattacharyya), 0))
