"""What a model gets right and wrong at the thresholds that `detect` would use: by image, and by class."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from pipeline.evaluation.metrics import METRICS
from pipeline.evaluation.result import Evaluation
from pipeline.evaluation.rows import FoundRows, LabelRows, labels_by_category

BACKGROUND = -1  # in place of a class: nothing is labelled there, or nothing was found
_ROW_BITS = 32  # an image's number and a row in it make one integer


class Objects(NamedTuple):
    """N detections or labels, in the order of their images."""

    image: np.ndarray  # an index into the predictions
    row: np.ndarray  # an index into that image's detections or labels
    column: np.ndarray  # an index into the score's classes

    def of_image(self, image: int) -> "Objects":
        """Those in one image."""
        own = slice(*self.image.searchsorted([image, image + 1]))
        return Objects(self.image[own], self.row[own], self.column[own])


class Mistakes:
    """Sorts a model's detections into hits and false ones, and finds the labels that it missed. All at IoU 0.5.

    Attributes:
        hits, false: detections.
        missed: labels.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self.metric = METRICS[evaluation.main_kind](evaluation.dataset, evaluation.predictions)
        classes = evaluation.main_score.classes
        labels = labels_by_category(evaluation.predictions, [one.category for one in classes])
        hits = []
        false = []
        missed = []
        for one, labelled in zip(classes, labels, strict=True):
            matches = one.matches
            kept = (matches.score > np.float32(one.detect_conf)) & ~matches.ignored
            is_hit = kept & (matches.label >= 0)
            is_false = kept & ~is_hit
            is_missed = np.array([self.metric.counts(label) for label in labelled.labels], bool)
            is_missed &= ~np.isin(_keys(labelled.image, labelled.row), _keys(matches.image, matches.label)[is_hit])
            hits.append((matches.image[is_hit], matches.row[is_hit]))
            false.append((matches.image[is_false], matches.row[is_false]))
            missed.append((labelled.image[is_missed], labelled.row[is_missed]))
        self.hits = _joined(hits)
        self.false = _joined(false)
        self.missed = _joined(missed)

    def worst_images(self) -> np.ndarray:
        """The indices of the predictions that have mistakes, those with the most first."""
        return _ranked(np.bincount(np.concatenate([self.false.image, self.missed.image])))

    def confusion(self) -> Counter[tuple[int, int]]:
        """How often each labelled class was found as each class. Either may be `BACKGROUND`.

        A false detection and a missed label that overlap are one confusion. The closest pairs are taken first.
        """
        found_as = np.full(len(self.missed.row), BACKGROUND)
        is_confusion = np.zeros(len(self.false.row), bool)
        pairs = self.metric.near_pairs(self.found_rows(self.false), self.label_rows(self.missed))
        order = np.lexsort((pairs.label, pairs.detection, -pairs.overlap))
        for detection, label in zip(pairs.detection[order], pairs.label[order], strict=True):
            if found_as[label] == BACKGROUND and not is_confusion[detection]:
                found_as[label] = self.false.column[detection]
                is_confusion[detection] = True
        cells = Counter((column, column) for column in self.hits.column.tolist())
        cells.update(zip(self.missed.column.tolist(), found_as.tolist(), strict=True))
        cells.update((BACKGROUND, column) for column in self.false.column[~is_confusion].tolist())
        return cells

    def found_rows(self, detections: Objects) -> FoundRows:
        """Some of `hits` or `false`, with their scores and boxes."""
        confidence = np.empty(len(detections.row), np.float32)
        xyxy = np.empty((len(detections.row), 4), np.float32)
        for image, start, count in zip(*np.unique(detections.image, True, return_counts=True), strict=True):
            own = slice(start, start + count)
            found = self.evaluation.predictions[image].found
            confidence[own] = found.confidence[detections.row[own]]
            xyxy[own] = found.xyxy[detections.row[own]]
        return FoundRows(detections.image, detections.row, confidence, xyxy)

    def label_rows(self, labels: Objects) -> LabelRows:
        """Some of `missed`, with their boxes."""
        return LabelRows.at(self.evaluation.predictions, labels.image, labels.row)


class Difference(NamedTuple):
    """How a model differs from another, on the images that both could read."""

    lost: int  # labels that only the other one finds
    gained: int  # labels that only this one finds
    images: list[tuple[int, int]]  # where they differ, most first, as indices into the other's predictions and its own


def compare(first: Mistakes, second: Mistakes) -> Difference:
    """Where `second` finds other labels than `first`, or has another number of false detections."""
    first_images = {prediction.sample.id: index for index, prediction in enumerate(first.evaluation.predictions)}
    in_first = np.array([first_images.get(prediction.sample.id, -1) for prediction in second.evaluation.predictions])
    shared = np.flatnonzero(in_first >= 0)
    in_second = np.full(len(first_images), -1)
    in_second[in_first[shared]] = shared

    first_missed = _keys(in_second[first.missed.image], first.missed.row)[in_second[first.missed.image] >= 0]
    second_missed = _keys(second.missed.image, second.missed.row)[in_first[second.missed.image] >= 0]
    lost = np.setdiff1d(second_missed, first_missed)
    gained = np.setdiff1d(first_missed, second_missed)
    changes = np.bincount(np.concatenate([lost, gained]) >> _ROW_BITS, minlength=len(in_first))
    first_false = np.bincount(first.false.image, minlength=len(in_second))
    second_false = np.bincount(second.false.image, minlength=len(in_first))
    changes[shared] += abs(second_false[shared] - first_false[in_first[shared]])
    images = _ranked(changes)
    return Difference(len(lost), len(gained), list(zip(in_first[images].tolist(), images.tolist(), strict=True)))


def _keys(image: np.ndarray, row: np.ndarray) -> np.ndarray:
    return (image.astype(np.int64) << _ROW_BITS) + row


def _joined(by_class: list[tuple[np.ndarray, np.ndarray]]) -> Objects:
    """Each class's images and rows as one list."""
    images, rows = zip(*by_class, strict=True)
    image = np.concatenate(images)
    row = np.concatenate(rows)
    column = np.arange(len(by_class)).repeat([len(own) for own in rows])
    order = np.lexsort((row, image))
    return Objects(image[order], row[order], column[order])


def _ranked(counts: np.ndarray) -> np.ndarray:
    """The indices of the counts above 0, largest first."""
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
