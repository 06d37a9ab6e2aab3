"""Detections and labels of many images as parallel arrays, and the pairs of them that touch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from pipeline.evaluation.dataset import Label
from pipeline.evaluation.predictions import Prediction

_PAIRS_AT_ONCE = 8192  # bounds the memory for crowded images, and stays in the processor's cache
_IMAGE_WIDTH = 2.0**20  # pixels that each image gets when all are laid side by side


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


def touching_pairs(
    found_images: np.ndarray, found_boxes: np.ndarray, label_images: np.ndarray, label_boxes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each detection with each label of its image whose box it touches, some thousand pairs at a time.

    Boxes are [N,4]: x, y, width and height. Sorting by x avoids trying all pairs of a crowded image.

    Yields:
        Indices of detections, and of their labels.
    """
    found_spans = _spans(found_images, found_boxes)
    label_spans = _spans(label_images, label_boxes)
    # Of two spans that overlap, one starts inside the other.
    label_starts_inside = _starting_inside(found_spans, label_spans, "left")
    detection_starts_inside = (pair[::-1] for pair in _starting_inside(label_spans, found_spans, "right"))
    for detections, labels in chain(label_starts_inside, detection_starts_inside):
        found_tops = found_boxes[detections, 1]
        label_tops = label_boxes[labels, 1]
        touching = found_tops <= label_tops + label_boxes[labels, 3]
        touching &= label_tops <= found_tops + found_boxes[detections, 3]
        yield detections[touching], labels[touching]


def _spans(images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """[2,N]: the boxes' left and right edges, with the images laid side by side."""
    edges = np.stack([boxes[:, 0], boxes[:, 0] + boxes[:, 2]])
    return edges.clip(0, _IMAGE_WIDTH - 1) + images * _IMAGE_WIDTH


def _starting_inside(
    outer: np.ndarray, inner: np.ndarray, side: Literal["left", "right"]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices of outer spans, and of the inner ones that start in them. Equal starts count if `side` is "left"."""
    order = inner[0].argsort()
    starts = inner[0, order]
    firsts = starts.searchsorted(outer[0], side)
    counts = np.maximum(starts.searchsorted(outer[1], "right") - firsts, 0)  # a box may be inside out
    block_starts = np.flatnonzero(np.diff(counts.cumsum() // _PAIRS_AT_ONCE)) + 1
    for block in np.split(np.arange(len(counts)), block_starts):
        spans = block.repeat(counts[block])
        yield spans, order[firsts[spans] + ranks_in_runs(spans)]
