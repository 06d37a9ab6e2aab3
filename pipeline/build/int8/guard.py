"""Comparing INT8 with float on images that calibration never saw. It needs no labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pipeline.backends.nms import select
from pipeline.geometry import box_iou
from pipeline.spec import BOXES, CLASSES, EXTRAS, PROTOS, SCORES, Spec

CONF = 0.25  # whatever the model's own threshold: mAP does not notice scores that all sink together
_MATCH_IOU = 0.5
_MASK_GRID = 8  # masks are compared at this many by this many points of their box

Candidates = Mapping[str, np.ndarray]  # of one image, by the names of the boundary


@dataclass
class Comparison:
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
        """The relative change of the matched scores."""
        return self.int8_scores / self.float_scores - 1 if self.matched else 0.0

    def faults(self) -> list[str]:
        """Signs of a collapse. Counts have some slack, since a few boxes near the threshold may go either way."""
        faults = []
        if self.lost > 0.15 * self.expected + 1 or (self.expected and not self.matched):
            faults.append(f"it loses {self.lost} of {self.expected} detections")
        if self.invented > 0.15 * self.found + 1:
            faults.append(f"{self.invented} of its {self.found} detections are new")
        if abs(self.found - self.expected) > 0.2 * self.expected + 3:
            faults.append(f"it has {self.found} detections instead of {self.expected}")
        if abs(self.drift) > 0.1 + 0.3 / max(self.matched, 1):
            faults.append(f"its scores drift by {self.drift:+.0%}")
        if self.overlap < 0.8 * self.matched:
            faults.append("its boxes are out of place")
        if self.detail_error > 0.25 * self.matched:
            faults.append("its masks, keypoints or angles are far off")
        return faults

    def __str__(self) -> str:
        counts = f"{self.found} detections at conf {CONF} against {self.expected} in float"
        if not self.matched:
            return counts
        return (
            f"{counts}; {self.matched / self.expected:.1%} matched, at a mean IoU of "
            f"{self.overlap / self.matched:.3f}; scores {self.drift:+.1%}"
        )


def compare(spec: Spec, float_images: Iterable[Candidates], int8_images: Iterable[Candidates]) -> Comparison:
    """Match the two models' detections image by image, and add up how they differ."""
    total = Comparison()
    for float_candidates, int8_candidates in zip(float_images, int8_images, strict=True):
        floats = after_nms(spec, float_candidates)
        int8s = after_nms(spec, int8_candidates)
        same_class = floats[CLASSES][:, None] == int8s[CLASSES]
        overlaps = iou(floats[BOXES][:, None], int8s[BOXES]) * same_class
        matches = overlaps >= _MATCH_IOU
        expected = floats[SCORES] > CONF
        found = int8s[SCORES] > CONF
        matched = expected & matches.any(axis=1)

        total.images += 1
        total.expected += int(expected.sum())
        total.found += int(found.sum())
        total.lost += int((expected & ~matched).sum())
        total.invented += int((found & ~matches.any(axis=0)).sum())
        if matched.any():
            originals = take(floats, matched)
            partners = take(int8s, overlaps[matched].argmax(axis=1))
            total.overlap += float(overlaps[matched].max(axis=1).sum())
            total.float_scores += float(originals[SCORES].sum())
            total.int8_scores += float(partners[SCORES].sum())
            total.detail_error += float(detail_errors(spec, originals, partners).sum())
    return total


def take(candidates: Candidates, rows: np.ndarray) -> Candidates:
    """Some of an image's candidates, by index or mask. The prototypes belong to them all."""
    return {name: tensor if name == PROTOS else tensor[rows] for name, tensor in candidates.items()}


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`box_iou`, with 0 for the boxes of a collapsed model that are not numbers."""
    return np.nan_to_num(box_iou(first, second))


def detail_errors(spec: Spec, first: Candidates, second: Candidates) -> np.ndarray:
    """From 0 to 1 for each pair of rows: how far apart their masks, keypoints or angles are."""
    if spec.task == "obb":
        turn = first[EXTRAS][:, 0] - second[EXTRAS][:, 0]
        return np.abs(np.sin(2 * turn))  # a quarter turn with swapped sides is the same box
    if spec.task == "pose":
        return _keypoint_errors(spec, first, second)
    if spec.task == "segment":
        return _mask_errors(spec, first, second)
    return np.zeros(len(first[BOXES]))


def _keypoint_errors(spec: Spec, first: Candidates, second: Candidates) -> np.ndarray:
    """The keypoints' mean distance, as a share of the box's diagonal."""
    boxes = first[BOXES]
    offsets = (first[EXTRAS] - second[EXTRAS]).reshape(len(boxes), spec.extras // 3, 3)
    distances = np.linalg.norm(offsets[..., :2], axis=2)
    diagonals = np.linalg.norm(boxes[:, 2:] - boxes[:, :2], axis=1, keepdims=True)
    return np.minimum(distances / np.maximum(diagonals, 1), 1).mean(axis=1)


def _mask_errors(spec: Spec, first: Candidates, second: Candidates) -> np.ndarray:
    """The share of the points of a grid in the box at which the masks differ."""
    top_left = first[BOXES][:, None, :2]
    size = first[BOXES][:, None, 2:] - top_left
    steps = (np.arange(_MASK_GRID) + 0.5) / _MASK_GRID
    points = top_left + size * steps[:, None]

    height, width = first[PROTOS].shape[1:]
    gain = max(height / spec.canvas.height, width / spec.canvas.width)  # smaller canvases keep one side
    cells = (points * gain).astype(int).clip(0, (width - 1, height - 1))
    rows = cells[:, :, None, 1]
    columns = cells[:, None, :, 0]

    def mask(candidates: Candidates) -> np.ndarray:
        return np.einsum("ne,enij->nij", candidates[EXTRAS], candidates[PROTOS][:, rows, columns]) > 0

    return (mask(first) != mask(second)).mean(axis=(1, 2))


def after_nms(spec: Spec, candidates: Candidates) -> Candidates:
    """An image's detections above half of `CONF`."""
    thresholds = replace(spec.thresholds, conf=CONF / 2, max_det=spec.candidates)
    angles = candidates[EXTRAS][:, 0] if spec.task == "obb" else None
    kept = select(candidates[BOXES], candidates[SCORES], candidates[CLASSES], thresholds, not spec.end_to_end, angles)
    return take(candidates, kept)
