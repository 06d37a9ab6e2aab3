"""Detections and labels of many images as parallel arrays, and the pairs of them that share an image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.evaluation.dataset import Label
from pipeline.evaluation.predictions import Prediction

_PAIRS_AT_ONCE = 8192  # bounds the memory for crowded images, and stays in the processor's cache


class FoundRows(NamedTuple):
    """N detections, in the order of their images."""

    image: np.ndarray  # INT32 [N], an index into the predictions
    row: np.ndarray  # INT32 [N], an index into that prediction's detections
    confidence: np.ndarray  # FP32 [N]
    xyxy: np.ndarray  # FP32 [N,4]


@dataclass(frozen=True)
class LabelRows:
    """N labels, in the order of their images."""

    image: np.ndarray  # INT32 [N], an index into the predictions
    row: np.ndarray  # INT32 [N], an index into that sample's labels
    labels: list[Label]

    @classmethod
    def at(cls, predictions: Sequence[Prediction], image: np.ndarray, row: np.ndarray) -> "LabelRows":
        """The labels at these places."""
        places = zip(image.tolist(), row.tolist(), strict=True)
        return cls(image, row, [predictions[index].sample.labels[place] for index, place in places])


def detections_by_category(predictions: Sequence[Prediction], categories: Sequence[int]) -> Iterator[FoundRows]:
    """The detections of each category in turn. Within an image they keep their order, which is best first."""
    column_of = {category: column for column, category in enumerate(categories)}
    unscored = len(categories)
    column_type = np.min_scalar_type(unscored)  # NumPy sorts narrow integers in linear time
    category_of = None
    columns = []
    for prediction in predictions:
        if prediction.category_of is not category_of:  # the images of one run share it
            category_of = prediction.category_of
            lookup = np.full(max(category_of) + 2, unscored, column_type)  # the last stands for all later classes
            for class_id, category in category_of.items():
                lookup[class_id] = column_of.get(category, unscored)
        columns.append(lookup.take(prediction.found.class_id, mode="clip"))
    column = np.concatenate(columns)

    counts = np.array([len(prediction.found) for prediction in predictions])
    first_rows = counts.cumsum() - counts
    images = np.arange(len(predictions), dtype=np.int32).repeat(counts)
    confidence = np.concatenate([prediction.found.confidence for prediction in predictions])
    xyxy = np.concatenate([prediction.found.xyxy for prediction in predictions])
    ends = np.bincount(column, minlength=unscored).cumsum()[:unscored]
    for own in np.split(np.argsort(column, kind="stable"), ends)[:unscored]:
        image = images[own]
        yield FoundRows(image, (own - first_rows[image]).astype(np.int32), confidence[own], xyxy.take(own, axis=0))


def labels_by_category(predictions: Sequence[Prediction], categories: Sequence[int]) -> Iterator[LabelRows]:
    """The labels of each category in turn."""
    places: dict[int, list[tuple[int, int]]] = {category: [] for category in categories}
    for image, prediction in enumerate(predictions):
        for row, label in enumerate(prediction.sample.labels):
            if label.category in places:
                places[label.category].append((image, row))
    for own in places.values():
        images, rows = np.array(own, np.int32).reshape(-1, 2).T
        yield LabelRows.at(predictions, images, rows)


def ranks_in_runs(values: np.ndarray) -> np.ndarray:
    """How many equal values come before each of these sorted ones: [5, 5, 7] gives [0, 1, 0]."""
    places = np.arange(len(values))
    is_first = np.diff(values, prepend=-1) != 0
    return places - np.maximum.accumulate(places * is_first)


def pairs_in_blocks(found: FoundRows, labelled: LabelRows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each detection with each label of its image, as two arrays of indices, some thousand pairs at a time."""
    first_labels = np.searchsorted(labelled.image, found.image)
    counts = np.searchsorted(labelled.image, found.image, "right") - first_labels
    block_starts = np.flatnonzero(np.diff(counts.cumsum() // _PAIRS_AT_ONCE)) + 1
    for block in np.split(np.arange(len(counts)), block_starts):
        detections = block.repeat(counts[block])
        yield detections, first_labels[detections] + ranks_in_runs(detections)


def pairs_by_image(found: FoundRows, labelled: LabelRows) -> Iterator[tuple[int, slice, slice]]:
    """Each image that has both: its index, its detections and its labels."""
    for image in np.intersect1d(found.image, labelled.image):
        bounds = np.array([image, image + 1], np.int32)
        yield int(image), slice(*found.image.searchsorted(bounds)), slice(*labelled.image.searchsorted(bounds))
