"""Comparing an engine's detections with the graph's, and the limits for that.

Rounding can change which of two boxes survives NMS. So each of the engine's detections is compared with the nearest
of the graph's candidates, whether that survived or not. The graph's own detections only need one of the engine's
nearby.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pipeline import rle
from pipeline.build.verification.reference import CheckPicture, clearly_above, log_odds
from pipeline.geometry import box_area
from pipeline.results import Detections
from pipeline.spec import Thresholds

STRAY_SHARE = 0.25  # of the objects may miss a limit
_STRAY_COUNT = 2  # and so many more for each time that a picture is run, since one of few is a large share
_MIXED_SHARE = 0.15  # more may go astray if they do so in different ways

MOST_OBJECTS = 50  # of each picture are compared
_DETAILED_OBJECTS = 8  # with their masks, keypoints or corners
_CANDIDATES = 200  # pass the threshold of the comparison, if the engine's own allows it
_SMALLEST_SIZE = 32  # pixels; errors do not shrink with a box that is smaller than a stride
_NEARBY = 0.6  # as `Tolerances.box`: a box that suppresses another is as close as this
_SCORE_WEIGHT = 0.1  # of log-odds against box gaps, in choosing the nearest candidate
_WHOLE_PICTURE = 6  # objects, which do not all go astray by chance


class Tolerances(NamedTuple):
    """How far an object may be from the graph's, and still match."""

    score: float  # in log-odds
    box: float  # the furthest side, as a share of the box's size
    detail: float  # keypoints and corners as for `box`; for masks, the share of the box's pixels
    other_classes: float = STRAY_SHARE  # the share of all objects that may have another class


def compared_thresholds(sample: CheckPicture, baked: bool) -> Thresholds:
    """The thresholds at which a picture's detections are compared. Unless they are baked in, something passes them."""
    own = sample.spec.thresholds
    scores = sample.scores
    conf = min(float(scores[:_CANDIDATES][-1]), float(scores[0]) / 3)
    return replace(own, conf=max(conf, own.conf if baked else 0.0), max_det=min(own.max_det, MOST_OBJECTS))


@dataclass
class Agreement:
    """How an engine's results for some pictures differ from the graph's."""

    limits: Tolerances
    repeats: float = 1  # how often each picture is among the results
    score_gaps: list[float] = field(default_factory=list)  # this and the next two: for each of the engine's objects
    box_gaps: list[float] = field(default_factory=list)
    other_class: list[bool] = field(default_factory=list)
    detail_gaps: list[float] = field(default_factory=list)
    matched: int = 0  # of the engine's objects are within the limits for score and box, and have the right class
    expected: int = 0  # the graph's objects that are clearly above the threshold
    lost: int = 0  # of those
    surplus: int = 0  # the engine's clear objects beyond the number of all the graph's
    wrong_pictures: int = 0  # have many objects, and none is right

    @property
    def objects(self) -> int:
        """Those that the engine found, and those that it lost."""
        return len(self.score_gaps) + self.lost

    def add(self, sample: CheckPicture, found: Detections, thresholds: Thresholds) -> None:
        """Compare the engine's detections at `thresholds` with the sample's candidates."""
        most = thresholds.max_det
        boxes = found.xyxy[:most]
        scores = found.confidence[:most]
        everything = sample.detections(np.arange(len(sample.scores)))
        box_gaps = _box_gaps(boxes, everything.xyxy)
        score_gaps = abs(log_odds(scores)[:, None] - log_odds(everything.confidence))
        nearest = (box_gaps + _SCORE_WEIGHT * score_gaps).argmin(axis=1)
        pairs = (np.arange(len(boxes)), nearest)
        other_class = found.class_id[:most] != everything.class_id[nearest]
        matches = (score_gaps[pairs] <= self.limits.score) & (box_gaps[pairs] <= self.limits.box) & ~other_class
        self.score_gaps += score_gaps[pairs].tolist()
        self.box_gaps += box_gaps[pairs].tolist()
        self.other_class += other_class.tolist()
        self.matched += int(matches.sum())
        if len(boxes) and sample.spec.task != "detect":
            partners = sample.detections(nearest[:_DETAILED_OBJECTS], with_masks=True)
            self.detail_gaps += _detail_gaps(found, partners).tolist()

        survivors = sample.survivors(thresholds)
        last_compared = float(scores[-1]) if len(scores) == most else thresholds.conf
        expected = survivors[clearly_above(sample.scores[survivors], last_compared)]
        is_lost = ~(box_gaps[:, expected] <= _NEARBY).any(axis=0)
        self.expected += len(expected)
        self.lost += int(is_lost.sum())
        self.surplus += max(0, int(clearly_above(scores, thresholds.conf).sum()) - len(survivors))
        if len(expected) >= _WHOLE_PICTURE and not matches.any():
            self.wrong_pictures += 1

    def faults(self) -> list[str]:
        """What is wrong, in words. Empty if the engine agrees."""
        limits = self.limits
        found = len(self.score_gaps)
        faults = []

        def check(wrong: int, total: int, what: str, share: float = STRAY_SHARE) -> None:
            if wrong > share * total + _STRAY_COUNT * self.repeats:
                faults.append(f"{wrong} of {total} {what}")

        check(self.lost, self.expected, "objects are missing")
        check(self.surplus, found, "objects are too many")
        check(sum(gap > limits.score for gap in self.score_gaps), found, "scores are off")
        check(sum(gap > limits.box for gap in self.box_gaps), found, "boxes are out of place")
        check(sum(self.other_class), found, "classes are wrong", limits.other_classes)
        wrong_details = sum(gap > limits.detail for gap in self.detail_gaps)
        check(wrong_details, len(self.detail_gaps), "masks, keypoints or angles are off")
        if self.wrong_pictures and not faults:
            faults.append(f"nothing is right in {self.wrong_pictures} of the images")
        if not faults:
            share = limits.other_classes + _MIXED_SHARE
            check(self.objects - self.matched, self.objects, "objects are wrong or missing", share)
        return faults

    def typical_gaps(self) -> Tolerances:
        """The tightest limits that these results keep."""
        all_gaps = (self.score_gaps, self.box_gaps, self.detail_gaps)
        score, box, detail = (float(np.quantile(gaps or [0], 1 - STRAY_SHARE, method="lower")) for gaps in all_gaps)
        return Tolerances(score, box, detail, float(np.mean(self.other_class or [False])))

    def figures(self) -> str:
        """The typical gaps, each before its limit, and the counts."""
        rows = zip(Tolerances._fields, self.typical_gaps(), self.limits, strict=True)
        gaps = ", ".join(f"{name} {gap:.4f}/{limit:.2f}" for name, gap, limit in rows)
        counts = f"matched {self.matched}/{len(self.score_gaps)}, lost {self.lost}/{self.expected}"
        return f"{gaps}; {counts}, surplus {self.surplus}"


def _sizes(boxes: np.ndarray) -> np.ndarray:
    return np.maximum((boxes[:, 2:] - boxes[:, :2]).max(axis=1), _SMALLEST_SIZE)


def _box_gaps(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """[N,M]: the distance of the furthest side, as a share of the wanted box's size."""
    gaps = np.zeros((len(found), len(wanted)), np.float32)
    for side in range(4):
        gaps = np.maximum(gaps, abs(found[:, None, side] - wanted[:, side]))
    return np.nan_to_num(gaps / _sizes(wanted), nan=np.inf)


def _detail_gaps(found: Detections, partners: Detections) -> np.ndarray:
    """How far the masks, keypoints or corners of the first objects in `found` are from those of their partners."""
    count = len(partners)
    if found.keypoints is not None and partners.keypoints is not None:
        offsets = found.keypoints[:count] - partners.keypoints
        distances = np.linalg.norm(offsets[..., :2], axis=2).mean(axis=1)
        gaps = np.maximum(distances / _sizes(partners.xyxy), abs(offsets[..., 2]).mean(axis=1))
    elif found.corners is not None and partners.corners is not None:
        # In any order: a quarter turn with swapped sides is the same box.
        distances = np.linalg.norm(found.corners[:count, :, None] - partners.corners[:, None], axis=3)
        gaps = distances.min(axis=2).max(axis=1) / _sizes(partners.xyxy)
    else:
        assert found.rle is not None and partners.rle is not None
        size = (found.height, found.width)
        pairs = zip(found.rle, partners.rle, strict=False)
        pixels = [np.count_nonzero(rle.decode(ours, *size) != rle.decode(theirs, *size)) for ours, theirs in pairs]
        gaps = pixels / np.maximum(box_area(partners.xyxy), _SMALLEST_SIZE**2)
    return np.nan_to_num(gaps, nan=np.inf)
