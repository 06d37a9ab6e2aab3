"""Comparing INT8 with float on images that calibration never saw. It needs no labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pipeline.backends.nms import select
from pipeline.spec import BOXES, CLASSES, EXTRAS, PROTOS, SCORES, Spec

CONF = 0.25  # whatever the model's own threshold: mAP does not notice scores that all sink together

Candidates = Mapping[str, np.ndarray]  # of one image, by the names of the boundary


@dataclass
class Agreement:
    """Detections above `CONF`. One has a match if the other model has a box of its class there, at half that score."""

    images: int = 0
    expected: int = 0  # of the float model
    found: int = 0  # of the INT8 model
    lost: int = 0  # float detections without a match
    invented: int = 0  # INT8 detections without a match
    overlap: float = 0  # this and the next three are sums over the float detections with a match
    float_scores: float = 0
    int8_scores: float = 0
    detail_error: float = 0

    @property
    def matched(self) -> int:
        return self.expected - self.lost

    @property
    def drift(self) -> float:
        return self.int8_scores / self.float_scores - 1 if self.matched else 0.0

    def faults(self) -> list[str]:
        """Signs of a collapse. Counts have some slack, since a few boxes near the threshold may go either way."""
        signs = {
            f"it loses {self.lost} of {self.expected} detections": (
                self.lost > 0.15 * self.expected + 1 or self.lost == self.expected > 0
            ),
            f"{self.invented} of its {self.found} detections are new": self.invented > 0.15 * self.found + 1,
            f"it has {self.found} detections instead of {self.expected}": (
                abs(self.found - self.expected) > 0.2 * self.expected + 3
            ),
            f"its scores drift by {self.drift:+.0%}": abs(self.drift) > 0.1 + 0.3 / max(self.matched, 1),
            "its boxes are out of place": self.overlap < 0.8 * self.matched,
            "its masks, keypoints or angles are far off": self.detail_error > 0.25 * self.matched,
        }
        return [sign for sign, seen in signs.items() if seen]

    def __str__(self) -> str:
        counts = f"{self.found} detections at conf {CONF} against {self.expected} in float"
        if not self.matched:
            return counts
        return (
            f"{counts}; {self.matched / self.expected:.1%} matched, at a mean IoU of "
            f"{self.overlap / self.matched:.3f}; scores {self.drift:+.1%}"
        )


def compare(spec: Spec, floats: Iterable[Candidates], int8s: Iterable[Candidates]) -> Agreement:
    total = Agreement()
    for first, second in zip(floats, int8s, strict=True):
        rows, columns = _survivors(spec, first), _survivors(spec, second)
        overlaps = iou(first[BOXES][rows, None], second[BOXES][columns])
        overlaps *= first[CLASSES][rows, None] == second[CLASSES][columns]
        expected, found = first[SCORES][rows] > CONF, second[SCORES][columns] > CONF
        matched = expected & (overlaps >= 0.5).any(axis=1)
        total.images += 1
        total.expected += int(expected.sum())
        total.found += int(found.sum())
        total.lost += int((expected & ~matched).sum())
        total.invented += int((found & ~(overlaps >= 0.5).any(axis=0)).sum())
        if matched.any():
            rows, columns = rows[matched], columns[overlaps[matched].argmax(axis=1)]
            total.overlap += float(overlaps[matched].max(axis=1).sum())
            total.float_scores += float(first[SCORES][rows].sum())
            total.int8_scores += float(second[SCORES][columns].sum())
            total.detail_error += float(detail_errors(spec, first, rows, second, columns).sum())
    return total


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of xyxy boxes [...,4], broadcast against each other."""
    both = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0).prod(axis=-1)
    either = (a[..., 2:] - a[..., :2]).prod(axis=-1) + (b[..., 2:] - b[..., :2]).prod(axis=-1) - both
    return np.nan_to_num(both / np.maximum(either, 1e-9))


def detail_errors(
    spec: Spec, first: Candidates, rows: np.ndarray, second: Candidates, columns: np.ndarray
) -> np.ndarray:
    """From 0 to 1 for each pair of candidates: how far apart their masks, keypoints or angles are."""
    if spec.task == "detect":
        return np.zeros(len(rows))
    one, other, boxes = first[EXTRAS][rows], second[EXTRAS][columns], first[BOXES][rows]
    if spec.task == "obb":
        return np.abs(np.sin(2 * (one - other)))[:, 0]  # a quarter turn with swapped sides is the same box
    if spec.task == "pose":
        one, other = (points.reshape(len(rows), spec.extras // 3, 3) for points in (one, other))
        size = np.maximum(np.linalg.norm(boxes[:, 2:] - boxes[:, :2], axis=1, keepdims=True), 1)
        return np.minimum(np.linalg.norm((one - other)[..., :2], axis=2) / size, 1).mean(axis=1)
    # Masks: the share of pixels that differ, on a grid of 8 by 8 in the box.
    height, width = first[PROTOS].shape[1:]
    points = boxes[:, None, :2] + (boxes[:, None, 2:] - boxes[:, None, :2]) * ((np.arange(8) + 0.5) / 8)[:, None]
    gain = max(height / spec.canvas.height, width / spec.canvas.width)  # smaller canvases keep one side
    x, y = (points * gain).astype(int).clip(0, (width - 1, height - 1)).transpose(2, 0, 1)
    masks = [
        np.einsum("ne,enij->nij", weights, found[PROTOS][:, y[:, :, None], x[:, None, :]]) > 0
        for weights, found in ((one, first), (other, second))
    ]
    return (masks[0] != masks[1]).mean(axis=(1, 2))


def _survivors(spec: Spec, found: Candidates) -> np.ndarray:
    thresholds = replace(spec.thresholds, conf=CONF / 2, max_det=spec.candidates)
    angles = found[EXTRAS][:, 0] if spec.task == "obb" else None
    return select(found[BOXES], found[SCORES], found[CLASSES], thresholds, not spec.end_to_end, angles)
