"""Precision, recall and F1 at a confidence threshold, and the threshold at which F1 is best. All at IoU 0.5."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_STEPS = 1000
CONFS = np.arange(_STEPS + 1) / _STEPS  # the thresholds that are tried


class ConfRange(NamedTuple):
    """A class's two thresholds."""

    lowest: float  # at which the model ran; nothing is known of lower scores
    in_use: float  # that `detect` would use


class OperatingPoint(NamedTuple):
    """The figures for the detections whose score is above `conf`. Without any, precision is 0."""

    conf: float | None  # None for a mean over classes whose thresholds differ
    precision: float
    recall: float
    f1: float


class Sweep(NamedTuple):
    """The same figures at many thresholds, as parallel arrays."""

    conf: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    def point(self, index: int) -> OperatingPoint:
        """The figures at one of the thresholds."""
        return OperatingPoint(*(float(values[index]) for values in self))


def sweep(confidence: np.ndarray, is_hit: np.ndarray, labels: int, confs: np.ndarray) -> Sweep:
    """A class's figures at each of `confs`.

    Args:
        confidence: FP32 [N], of its hits and its false detections.
        is_hit: bool [N].
        labels: how many there are to find; at least one.
        confs: the thresholds.
    """
    limits = confs.astype(np.float32)  # as a detector compares them
    kept = len(confidence) - np.sort(confidence).searchsorted(limits, "right")
    hits = is_hit.sum() - np.sort(confidence[is_hit]).searchsorted(limits, "right")
    return Sweep(confs, hits / np.maximum(kept, 1), hits / labels, 2 * hits / (kept + labels))


def confs_from(lowest: float) -> np.ndarray:
    """The thresholds to try for detections that were made at `lowest`."""
    return CONFS[CONFS.searchsorted(lowest) :]


def mean_sweep(sweeps: Sequence[Sweep]) -> Sweep:
    """The mean over classes, at the thresholds that all have."""
    count = min(len(one.conf) for one in sweeps)
    total = np.zeros((3, count))
    for one in sweeps:
        total += [one.precision[-count:], one.recall[-count:], one.f1[-count:]]
    return Sweep(CONFS[-count:], *(total / len(sweeps)))


def mean_point(points: Sequence[OperatingPoint]) -> OperatingPoint:
    """The mean over at least one class."""
    confs = {point.conf for point in points}
    means = np.mean([(point.precision, point.recall, point.f1) for point in points], axis=0)
    return OperatingPoint(confs.pop() if len(confs) == 1 else None, *means.tolist())


def best_point(figures: Sweep) -> OperatingPoint | None:
    """Where F1 is highest, or None if nothing is ever found.

    F1 stays the same from one score to the next. The middle of that gap leaves the most room for scores to shift, as
    they do in another precision. A threshold with two decimals is preferred.
    """
    first = int(figures.f1.argmax())
    if figures.f1[first] == 0:
        return None
    equally_good = np.logical_and.accumulate(figures.f1[first:] == figures.f1[first])
    gap = first + np.flatnonzero(equally_good)
    short = gap[figures.conf[gap] == figures.conf[gap].round(2)]
    if len(short):
        gap = short
    return figures.point(gap[len(gap) // 2])
