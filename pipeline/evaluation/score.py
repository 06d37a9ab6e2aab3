"""COCO's mean average precision, with the figures of pycocotools, and precision and recall at a threshold.

COCO's evaluators keep a table of images times classes, and every overlap of a detection with a label: gigabytes for
many classes or crowded images. Here one class is scored at a time, over all images at once, and only the detections
that come near a label are matched.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.evaluation.dataset import Dataset
from pipeline.evaluation.matching import IOU_THRESHOLDS, RECALLS, match, precision_curve
from pipeline.evaluation.metrics import METRICS, Kind, Metric
from pipeline.evaluation.operating import (
    ConfRange,
    OperatingPoint,
    Sweep,
    best_point,
    confs_from,
    mean_point,
    mean_sweep,
    sweep,
)
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.rows import FoundRows, LabelRows, detections_by_category, labels_by_category, ranks_in_runs

# The least and the largest area of each object size, both included.
_SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_ALL_SIZES = 0  # its place in `_SIZES`
_IOU_50 = 0  # places in `IOU_THRESHOLDS`
_IOU_75 = 5
_SCORE_DECIMALS = 5  # as in a results file


@dataclass(frozen=True, eq=False)
class Matches:
    """The N detections of a class, best score first, and the label that each meets at IoU 0.5."""

    image: np.ndarray  # INT32 [N], an index into the predictions
    row: np.ndarray  # INT32 [N], an index into that prediction's detections
    score: np.ndarray  # FP32 [N]
    label: np.ndarray  # INT32 [N], an index into that sample's labels; -1 for a false positive
    ignored: np.ndarray  # bool [N]: the label is one that does not count, such as a crowd
    counted: np.ndarray  # bool [N]: it is among the `max_per_class` that count for mAP


@dataclass(frozen=True)
class ClassScore:
    """The figures of one class. They are None if no label counts."""

    name: str
    category: int  # its id in the dataset
    labels: int  # how many count
    detect_conf: float  # the threshold that `detect` would use
    matches: Matches = field(repr=False, compare=False)
    map50_95: float | None = None
    map50: float | None = None
    in_use: OperatingPoint | None = None  # at `detect_conf`
    best: OperatingPoint | None = None  # at the threshold with the best F1; None also if no label is ever found
    curve: np.ndarray | None = field(default=None, repr=False, compare=False)  # precision at `RECALLS`, at IoU 0.5
    sweep: Sweep | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Score:
    """The figures of one kind, as means over the classes. Each is from 0 to 1, or None where there is no label."""

    map50_95: float | None
    map50: float | None
    map75: float | None
    small: float | None
    medium: float | None
    large: float | None
    max_per_class: int | None  # how many detections of a class in an image were counted; None for all
    classes: list[ClassScore]

    @property
    def in_use(self) -> OperatingPoint | None:
        """At the thresholds that `detect` would use."""
        points = [one.in_use for one in self.classes if one.in_use]
        return mean_point(points) if points else None

    @cached_property
    def sweep(self) -> Sweep | None:
        """At each threshold, if it is used for all classes."""
        sweeps = [one.sweep for one in self.classes if one.sweep]
        return mean_sweep(sweeps) if sweeps else None

    @property
    def best(self) -> OperatingPoint | None:
        """At the one threshold for all classes that has the best mean F1."""
        figures = self.sweep
        return best_point(figures) if figures else None

    @property
    def best_by_class(self) -> OperatingPoint | None:
        """With each class at its own best threshold."""
        points = [one.best or one.in_use for one in self.classes if one.in_use is not None]
        return mean_point(points) if points else None


def score(dataset: Dataset, confs: Mapping[int, ConfRange], predictions: Sequence[Prediction], kind: Kind) -> Score:
    """Score at least one prediction against its labels. On a tie, earlier images come first.

    Args:
        dataset: that the predictions' samples belong to.
        confs: the categories to score, and the thresholds of each.
        predictions: whose detections have the best score first.
        kind: what is compared.
    """
    metric = METRICS[kind](dataset, predictions)
    categories = sorted(confs)
    max_per_class = _max_per_class(metric, confs, predictions)
    found = detections_by_category(predictions, categories)
    labelled = labels_by_category(predictions, categories)

    classes = []
    precisions = np.empty((len(categories), len(_SIZES), len(IOU_THRESHOLDS)))
    for column, category in enumerate(categories):
        matching = _ClassMatching(metric, next(found), next(labelled), max_per_class)
        curves = matching.curves()
        precisions[column] = curves.mean(axis=2)
        classes.append(_class_score(dataset.categories[category], category, matching, curves, confs[category]))
    by_size = {name: _mean(precisions[:, size]) for size, name in enumerate(_SIZES) if name in metric.sizes}
    return Score(
        map50_95=_mean(precisions[:, _ALL_SIZES]),
        map50=_mean(precisions[:, _ALL_SIZES, _IOU_50]),
        map75=_mean(precisions[:, _ALL_SIZES, _IOU_75]),
        small=by_size.get("small"),
        medium=by_size.get("medium"),
        large=by_size.get("large"),
        max_per_class=max_per_class,
        classes=classes,
    )


def _max_per_class(metric: Metric, scored: Mapping[int, ConfRange], predictions: Sequence[Prediction]) -> int | None:
    """COCO's limit, if it leaves room for every label."""
    for prediction in predictions:
        if len(prediction.sample.labels) > metric.max_per_class:
            counts = Counter(label.category for label in prediction.sample.labels if metric.counts(label))
            if any(count > metric.max_per_class for category, count in counts.items() if category in scored):
                return None
    return metric.max_per_class


class _ClassMatching:
    """The detections of one class, matched with its labels for every object size and IoU threshold."""

    def __init__(self, metric: Metric, found: FoundRows, labelled: LabelRows, max_per_class: int | None) -> None:
        self._found = found
        self._label_rows = labelled.row
        counts = np.array([metric.counts(label) for label in labelled.labels], bool)
        self._label_counts = _has_size(metric.label_areas(labelled)) & counts[:, None]  # [label, size]
        self.totals = self._label_counts.sum(axis=0)  # the labels that count, by size
        self._detection_sizes = _has_size(metric.detection_areas(found))
        self._counted = ranks_in_runs(found.image) < (max_per_class or len(found.image))
        self._best_first = np.argsort(-found.confidence.astype(np.float64).round(_SCORE_DECIMALS), kind="stable")
        pairs = metric.near_pairs(found, labelled)
        self._near, self._matched = match(pairs, found.image, self._label_counts, metric.crowds(labelled))

    def curves(self) -> np.ndarray:
        """Precision as [size, IoU, recall]. It is NaN for a size without labels."""
        ranked = self._best_first[self._counted[self._best_first]]
        index_in_near = np.full(len(self._counted), -1)
        index_in_near[self._near] = np.arange(len(self._near))
        places = np.flatnonzero(index_in_near[ranked] >= 0)  # of the near detections among the ranked ones
        matched = self._matched[index_in_near[ranked[places]]]

        curves = np.full((len(_SIZES), len(IOU_THRESHOLDS), len(RECALLS)), np.nan)
        for size in np.flatnonzero(self.totals):
            # A detection without a label is wrong for its own size, and ignored for the others. One with a label is
            # correct or ignored, whatever its own size is.
            has_size = self._detection_sizes[ranked, size]
            labels = matched[:, size].T
            has_label = labels >= 0
            correct = has_label & self._label_counts[labels, size]
            corrections = correct.cumsum(axis=1) - (has_label & has_size[places]).cumsum(axis=1)
            ranks = has_size.cumsum()[places] + corrections
            for threshold in range(len(IOU_THRESHOLDS)):
                curves[size, threshold] = precision_curve(ranks[threshold, correct[threshold]], self.totals[size])
        return curves

    def matches(self) -> Matches:
        """The outcome for objects of any size, at IoU 0.5."""
        labels = self._matched[:, _ALL_SIZES, _IOU_50]
        detections = self._near[labels >= 0]
        labels = labels[labels >= 0]
        label_rows = np.full(len(self._counted), -1, np.int32)
        label_rows[detections] = self._label_rows[labels]
        ignored = np.zeros(len(self._counted), bool)
        ignored[detections] = ~self._label_counts[labels, _ALL_SIZES]
        fields = (self._found.image, self._found.row, self._found.confidence, label_rows, ignored, self._counted)
        return Matches(*(values[self._best_first] for values in fields))


def _class_score(name: str, category: int, matching: _ClassMatching, curves: np.ndarray, conf: ConfRange) -> ClassScore:
    labels = int(matching.totals[_ALL_SIZES])
    matches = matching.matches()
    if not labels:
        return ClassScore(name, category, labels, conf.in_use, matches)
    confidence = matches.score[~matches.ignored]
    is_hit = matches.label[~matches.ignored] >= 0
    figures = sweep(confidence, is_hit, labels, confs_from(conf.lowest))
    curve = curves[_ALL_SIZES, _IOU_50].copy()  # a view would keep all the others
    return ClassScore(
        name=name,
        category=category,
        labels=labels,
        detect_conf=conf.in_use,
        matches=matches,
        map50_95=float(curves[_ALL_SIZES].mean()),
        map50=float(curve.mean()),
        in_use=sweep(confidence, is_hit, labels, np.array([conf.in_use])).point(0),
        best=best_point(figures),
        curve=curve,
        sweep=figures,
    )


def _has_size(areas: np.ndarray) -> np.ndarray:
    """Whether each of N areas is of each size, as bool [N, size]."""
    return np.column_stack([(least <= areas) & (areas <= largest) for least, largest in _SIZES.values()])


def _mean(precisions: np.ndarray) -> float | None:
    """The mean of what was measured."""
    measured = precisions[~np.isnan(precisions)]
    if not measured.size:
        return None
    return float(measured.mean())
