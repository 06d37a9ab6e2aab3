"""COCO's mean average precision, with the figures of pycocotools.

COCO's evaluators keep a table of images times classes, and every overlap of a detection with a label: gigabytes for
many classes or crowded images. Here each image is matched on its own, and only each detection's outcome is kept.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.evaluation.dataset import Dataset
from pipeline.evaluation.matching import IOU_THRESHOLDS, average_precision, match
from pipeline.evaluation.metrics import METRICS, Entry, Kind, Metric
from pipeline.evaluation.predictions import Prediction

# The least and the largest area of each object size, both included.
_SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_ALL_SIZES = 0  # its place in `_SIZES`
_IOU_50 = 0  # places in `IOU_THRESHOLDS`
_IOU_75 = 5

# A detection's outcome.
_WRONG = 0
_CORRECT = 1
_IGNORED = 2


@dataclass(frozen=True, eq=False)
class Matches:
    """The N counted detections of a class, best score first, and the label that each meets at IoU 0.5."""

    image: np.ndarray  # INT32 [N], an index into the predictions
    row: np.ndarray  # INT32 [N], an index into that prediction's detections
    score: np.ndarray  # FP64 [N]
    label: np.ndarray  # INT32 [N], an index into that sample's labels; -1 for a false positive
    ignored: np.ndarray  # bool [N]: the label is one that does not count, such as a crowd


@dataclass(frozen=True)
class ClassScore:
    """The figures of one class."""

    name: str
    labels: int  # how many count
    map50_95: float | None
    map50: float | None
    matches: Matches = field(repr=False, compare=False)


@dataclass(frozen=True)
class Score:
    """The figures of one kind. Each is from 0 to 1, or None where there is no label to measure it on."""

    map50_95: float | None
    map50: float | None
    map75: float | None
    small: float | None
    medium: float | None
    large: float | None
    max_per_class: int | None  # how many detections of a class in an image were counted; None for all
    classes: list[ClassScore]


class _Outcomes(NamedTuple):
    """N matched detections as parallel arrays. Most are those of `Matches`."""

    column: np.ndarray  # the category's place among the sorted ones
    image: np.ndarray
    row: np.ndarray
    score: np.ndarray
    label: np.ndarray
    outcome: np.ndarray  # INT8 [N, size, IoU]

    def take(self, indices: np.ndarray) -> "_Outcomes":
        return _Outcomes(*(array[indices] for array in self))


def score(dataset: Dataset, categories: set[int], predictions: Sequence[Prediction], kind: Kind) -> Score:
    """Score at least one prediction against its labels of the given categories. On a tie, earlier images come first."""
    metric = METRICS[kind](dataset)
    ids = sorted(categories)
    matcher = _Matcher(metric, ids, _max_per_class(metric, categories, predictions))
    for prediction in predictions:
        matcher.add(prediction)

    classes = []
    precisions = np.empty((len(ids), len(_SIZES), len(IOU_THRESHOLDS)))
    for column, found in enumerate(matcher.outcomes_by_class()):
        label_counts = matcher.label_counts[column]
        precisions[column] = _average_precisions(found.outcome, label_counts)
        overall = precisions[column, _ALL_SIZES]
        ignored = found.outcome[:, _ALL_SIZES, _IOU_50] == _IGNORED
        classes.append(
            ClassScore(
                name=dataset.categories[ids[column]],
                labels=int(label_counts[_ALL_SIZES]),
                map50_95=_mean(overall),
                map50=_mean(overall[[_IOU_50]]),
                matches=Matches(found.image, found.row, found.score, found.label, ignored),
            )
        )
    by_size = {name: _mean(precisions[:, size]) for size, name in enumerate(_SIZES) if name in metric.sizes}
    return Score(
        map50_95=_mean(precisions[:, _ALL_SIZES]),
        map50=_mean(precisions[:, _ALL_SIZES, _IOU_50]),
        map75=_mean(precisions[:, _ALL_SIZES, _IOU_75]),
        small=by_size.get("small"),
        medium=by_size.get("medium"),
        large=by_size.get("large"),
        max_per_class=matcher.max_per_class,
        classes=classes,
    )


def _max_per_class(metric: Metric, categories: set[int], predictions: Sequence[Prediction]) -> int | None:
    """COCO's limit, if it leaves room for every label."""
    for prediction in predictions:
        counts = Counter(label.category for label in prediction.sample.labels if metric.counts(label))
        if any(count > metric.max_per_class for category, count in counts.items() if category in categories):
            return None
    return metric.max_per_class


class _Matcher:
    """Matches image after image, and collects the outcomes."""

    def __init__(self, metric: Metric, categories: list[int], max_per_class: int | None) -> None:
        self.max_per_class = max_per_class
        self.label_counts = np.zeros((len(categories), len(_SIZES)), int)  # of those that count
        self._metric = metric
        self._column_of = {category: column for column, category in enumerate(categories)}
        self._images: list[_Outcomes] = []

    def add(self, prediction: Prediction) -> None:
        """Match the next image. It is scored on the rounded values of a results file, so that the two agree."""
        rows, entries = self._counted_detections(prediction)
        outcomes = self._unmatched(rows, entries)
        size = (prediction.found.width, prediction.found.height)
        places_by_category = defaultdict(list)
        for place, label in enumerate(prediction.sample.labels):
            if label.category in self._column_of:
                places_by_category[label.category].append(place)

        for category, places in places_by_category.items():
            column = self._column_of[category]
            labels = [prediction.sample.labels[place] for place in places]
            areas = np.array([self._metric.label_area(label, size) for label in labels])
            counted = _has_size(areas).T & [self._metric.counts(label) for label in labels]
            self.label_counts[column] += counted.sum(axis=1)

            own = np.flatnonzero(outcomes.column == column)
            if not len(own):
                continue
            overlaps = self._metric.overlaps([entries[index] for index in own], labels, size)
            crowd = np.array([self._metric.is_crowd(label) for label in labels])
            _record(outcomes, own, match(overlaps, counted, crowd), counted, np.array(places))
        self._images.append(outcomes)

    def outcomes_by_class(self) -> Iterator[_Outcomes]:
        """The outcomes of each category in turn, best score first."""
        everything = _Outcomes(*map(np.concatenate, zip(*self._images, strict=True)))
        order = np.lexsort((-everything.score, everything.column))
        ends = np.bincount(everything.column, minlength=len(self._column_of)).cumsum()
        for indices in np.split(order, ends[:-1]):
            yield everything.take(indices)

    def _counted_detections(self, prediction: Prediction) -> tuple[list[int], list[Entry]]:
        """The rows and entries of the best `max_per_class` detections of each scored category."""
        rows = []
        entries = []
        taken: dict[int, int] = defaultdict(int)
        for row, entry in prediction.entries():
            category = entry["category_id"]
            if category in self._column_of and taken[category] != self.max_per_class:
                taken[category] += 1
                rows.append(row)
                entries.append(entry)
        return rows, entries

    def _unmatched(self, rows: list[int], entries: list[Entry]) -> _Outcomes:
        """The outcomes before matching: a detection is wrong for its own size, and ignored for the others."""
        outcome = np.full((len(rows), len(_SIZES), len(IOU_THRESHOLDS)), _IGNORED, np.int8)
        if entries:
            outcome[_has_size(self._metric.detection_areas(entries))] = _WRONG
        return _Outcomes(
            column=np.array([self._column_of[entry["category_id"]] for entry in entries], np.int32),
            image=np.full(len(rows), len(self._images), np.int32),
            row=np.array(rows, np.int32),
            score=np.array([entry["score"] for entry in entries], float),
            label=np.full(len(rows), -1, np.int32),
            outcome=outcome,
        )


def _record(outcomes: _Outcomes, own: np.ndarray, matched: np.ndarray, counted: np.ndarray, places: np.ndarray) -> None:
    """Enter what `match` gave for one class: its detections are at `own`, and its labels at `places` in the sample."""
    detection, size, threshold = np.nonzero(matched >= 0)
    met_counted = counted[size, matched[detection, size, threshold]]
    outcomes.outcome[own[detection], size, threshold] = np.where(met_counted, _CORRECT, _IGNORED)
    label = matched[:, _ALL_SIZES, _IOU_50]
    outcomes.label[own] = np.where(label >= 0, places[label], -1)


def _has_size(areas: np.ndarray) -> np.ndarray:
    """Whether each of N areas is of each size, as bool [N, size]."""
    least, largest = np.array(list(_SIZES.values())).T
    return (least <= areas[:, None]) & (areas[:, None] <= largest)


def _average_precisions(outcome: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
    """A class's average precision as [size, IoU]. It is NaN for a size without labels."""
    precisions = np.full(outcome.shape[1:], np.nan)
    for size in np.flatnonzero(label_counts):
        for threshold, outcomes in enumerate(outcome[:, size].T):
            correct = outcomes[outcomes != _IGNORED] == _CORRECT
            precisions[size, threshold] = average_precision(correct, label_counts[size])
    return precisions


def _mean(precisions: np.ndarray) -> float | None:
    """The mean of what was measured."""
    measured = precisions[~np.isnan(precisions)]
    if not measured.size:
        return None
    return float(measured.mean())
