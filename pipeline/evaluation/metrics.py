"""The kinds of figure: how each compares a detection with a label, by COCO's definitions.

Detections are rounded as in a results file, so that scoring that file gives the same figures.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import cv2
import numpy as np
from faster_coco_eval import mask as coco_masks

from pipeline.evaluation.dataset import Dataset, Label
from pipeline.evaluation.matching import IOU_THRESHOLDS, Pairs
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.rows import FoundRows, LabelRows, pairs_by_image, pairs_in_blocks
from pipeline.polygons import in_turning_order, intersection_area, polygon_area

Kind = Literal["boxes", "rotated", "masks", "keypoints"]

# How far each of COCO's 17 keypoints may be off, from the nose to the ankles.
_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_PIXEL_DECIMALS = 2


class Metric(ABC):
    """Compares the detections of some predictions with their labels."""

    max_per_class = 100  # how many detections of a class in an image COCO counts
    sizes: tuple[str, ...] = ("small", "medium", "large")  # the object sizes that have figures of their own

    def __init__(self, dataset: Dataset, predictions: Sequence[Prediction]) -> None:
        self._dataset = dataset
        self._predictions = predictions
        self._scales = np.ones((len(predictions), 2))  # from the labels' x and y to pixels
        if dataset.relative:
            self._scales[:] = [(prediction.found.width, prediction.found.height) for prediction in predictions]

    def counts(self, label: Label) -> bool:
        """Whether a model has to find this label. A detection that meets any other is ignored."""
        return not self.is_crowd(label)

    def is_crowd(self, label: Label) -> bool:
        """Whether any number of detections may meet this label."""
        return label.crowd

    def crowds(self, labelled: LabelRows) -> np.ndarray:
        """`is_crowd` as bool [L]."""
        return np.array([self.is_crowd(label) for label in labelled.labels], bool)

    def label_areas(self, labelled: LabelRows) -> np.ndarray:
        """The areas [L] in pixels."""
        x_scales, y_scales = self._scales[labelled.image].T
        return np.array([label.area for label in labelled.labels]) * x_scales * y_scales

    def label_boxes(self, labelled: LabelRows) -> np.ndarray:
        """[L,4]: x, y, width and height in pixels."""
        boxes = np.array([label.box for label in labelled.labels], float).reshape(-1, 4)
        return boxes * np.tile(self._scales[labelled.image], 2)

    def label_corners(self, labelled: LabelRows) -> np.ndarray:
        """The corners [L,4,2] of the labels' boxes, in pixels."""
        return _corners(self.label_boxes(labelled))

    def detection_corners(self, found: FoundRows) -> np.ndarray:
        """The corners [D,4,2] of the detections' boxes."""
        return _corners(_found_boxes(found))

    def near_pairs(self, found: FoundRows, labelled: LabelRows) -> Pairs:
        """The detections and labels of one image that overlap enough to be matched, for all images."""
        parts = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
        if len(found.image) and len(labelled.image):
            for pairs in self._pairs(found, labelled):
                near = pairs.overlap >= IOU_THRESHOLDS[0]
                parts.append((pairs.detection[near], pairs.label[near], pairs.overlap[near]))
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))

    @abstractmethod
    def detection_areas(self, found: FoundRows) -> np.ndarray:
        """The areas [D] in pixels."""

    @abstractmethod
    def _pairs(self, found: FoundRows, labelled: LabelRows) -> Iterator[Pairs]:
        """How well detections meet the labels of their images, from 0 to 1, a part at a time."""

    def _field(self, found: FoundRows, name: str) -> list[Any]:
        """Each detection's value in a field of `Detections`."""
        places = zip(found.image.tolist(), found.row.tolist(), strict=True)
        return [getattr(self._predictions[image].found, name)[row] for image, row in places]


class BoxMetric(Metric):
    """The IoU of upright boxes."""

    def detection_areas(self, found: FoundRows) -> np.ndarray:
        return _box_areas(_found_boxes(found))

    def _pairs(self, found: FoundRows, labelled: LabelRows) -> Iterator[Pairs]:
        found_boxes = _found_boxes(found)
        label_boxes = self.label_boxes(labelled)
        crowd = self.crowds(labelled)
        for detections, labels in pairs_in_blocks(found, labelled):
            first = found_boxes.take(detections, axis=0)
            second = label_boxes.take(labels, axis=0)
            overlaps = _overlaps(_shared_areas(first, second), _box_areas(first), _box_areas(second), crowd[labels])
            yield Pairs(detections, labels, overlaps)


class RotatedMetric(Metric):
    """The IoU of rotated boxes, as polygons.

    A label's four corners are taken as they are. Any other polygon stands for the smallest rotated box around it, and
    a label without one for its upright box.
    """

    def label_corners(self, labelled: LabelRows) -> np.ndarray:
        corners = super().label_corners(labelled)
        for index, label in enumerate(labelled.labels):
            if isinstance(label.mask, list):
                points = np.concatenate(label.mask).reshape(-1, 2) * self._scales[labelled.image[index]]
                if len(points) != 4:
                    points = cv2.boxPoints(cv2.minAreaRect(points.astype(np.float32)))
                corners[index] = points
        return in_turning_order(corners)

    def detection_corners(self, found: FoundRows) -> np.ndarray:
        return in_turning_order(_rounded(self._field(found, "corners")).reshape(-1, 4, 2))

    def detection_areas(self, found: FoundRows) -> np.ndarray:
        return polygon_area(self.detection_corners(found))

    def _pairs(self, found: FoundRows, labelled: LabelRows) -> Iterator[Pairs]:
        found_corners = self.detection_corners(found)
        label_corners = self.label_corners(labelled)
        found_boxes = _enclosing_boxes(found_corners)
        label_boxes = _enclosing_boxes(label_corners)
        crowd = self.crowds(labelled)
        for all_detections, all_labels in pairs_in_blocks(found, labelled):
            touching = _shared_areas(found_boxes[all_detections], label_boxes[all_labels]) > 0
            detections = all_detections[touching]
            labels = all_labels[touching]
            first = found_corners[detections]
            second = label_corners[labels]
            shared = intersection_area(first, second)
            yield Pairs(detections, labels, _overlaps(shared, polygon_area(first), polygon_area(second), crowd[labels]))


class MaskMetric(Metric):
    """The IoU of masks. The box of a label without a mask is treated as a crowd."""

    def is_crowd(self, label: Label) -> bool:
        return label.crowd or not label.mask

    def detection_areas(self, found: FoundRows) -> np.ndarray:
        return np.array([coco_masks.area(mask) for mask in self._found_masks(found)], float)

    def _pairs(self, found: FoundRows, labelled: LabelRows) -> Iterator[Pairs]:
        masks = self._found_masks(found)
        crowd = self.crowds(labelled).astype(int).tolist()
        for image, detections, labels in pairs_by_image(found, labelled):
            label_masks = [self._run_lengths(label, image) for label in labelled.labels[labels]]
            overlaps = np.asarray(coco_masks.iou(masks[detections], label_masks, crowd[labels]))
            yield _as_pairs(overlaps, detections, labels)

    def _found_masks(self, found: FoundRows) -> list[Any]:
        masks = []
        for image, counts in zip(found.image.tolist(), self._field(found, "rle"), strict=True):
            picture = self._predictions[image].found
            masks.append({"size": [picture.height, picture.width], "counts": counts})
        return masks

    def _run_lengths(self, label: Label, image: int) -> Any:
        """A label's mask as compressed run lengths."""
        picture = self._predictions[image].found
        if isinstance(label.mask, dict):
            if isinstance(label.mask["counts"], str):
                return label.mask
            return coco_masks.frPyObjects(label.mask, picture.height, picture.width)
        outlines = label.mask or _corners(np.array([label.box]))
        polygons = [(np.reshape(outline, (-1, 2)) * self._scales[image]).ravel().tolist() for outline in outlines]
        return coco_masks.merge(coco_masks.frPyObjects(polygons, picture.height, picture.width))


class KeypointMetric(Metric):
    """Object keypoint similarity: the mean of a Gaussian of each labelled point's error."""

    max_per_class = 20
    sizes = ("medium", "large")

    def counts(self, label: Label) -> bool:
        visibilities = (label.keypoints or [])[2::3]
        return not label.crowd and any(visibility > 0 for visibility in visibilities)

    def detection_areas(self, found: FoundRows) -> np.ndarray:
        if not len(found.image):
            return np.empty(0)
        return np.ptp(self._found_points(found), axis=1).prod(axis=1)

    def _pairs(self, found: FoundRows, labelled: LabelRows) -> Iterator[Pairs]:
        points = self._found_points(found)
        boxes = self.label_boxes(labelled)
        areas = self.label_areas(labelled) + np.spacing(1)
        for image, detections, labels in pairs_by_image(found, labelled):
            columns = []
            for label, box, area in zip(labelled.labels[labels], boxes[labels], areas[labels], strict=True):
                columns.append(self._similarity(points[detections], label, box, area, self._scales[image]))
            yield _as_pairs(np.column_stack(columns), detections, labels)

    def _found_points(self, found: FoundRows) -> np.ndarray:
        """[D,P,2], of at least one detection."""
        return _rounded(self._field(found, "keypoints"))[..., :2]

    def _similarity(
        self, found: np.ndarray, label: Label, box: np.ndarray, area: float, scale: np.ndarray
    ) -> np.ndarray:
        """Of detections' points [D,P,2] with one label, whose box and area are given in pixels."""
        sigmas = self._sigmas(found.shape[1])
        labelled = np.reshape(label.keypoints or [], (-1, 3))
        visible = labelled[:, 2] > 0
        if visible.any():
            errors = found[:, visible] - labelled[visible, :2] * scale
            sigmas = sigmas[visible]
        else:  # a point is right anywhere in the box, grown by its own size on each side
            corner, sides = box.reshape(2, 2)
            errors = found - np.clip(found, corner - sides, corner + 2 * sides)
        return np.exp(-(errors**2).sum(axis=2) / (2 * sigmas) ** 2 / area / 2).mean(axis=1)

    def _sigmas(self, points: int) -> np.ndarray:
        if self._dataset.sigmas:
            return np.array(self._dataset.sigmas)
        if points == len(_COCO_SIGMAS):
            return _COCO_SIGMAS
        return np.full(points, 1 / points)


METRICS: dict[Kind, type[Metric]] = {
    "boxes": BoxMetric,
    "rotated": RotatedMetric,
    "masks": MaskMetric,
    "keypoints": KeypointMetric,
}


def _rounded(pixels: Any) -> np.ndarray:
    return np.asarray(pixels, np.float64).round(_PIXEL_DECIMALS)


def _found_boxes(found: FoundRows) -> np.ndarray:
    """[D,4]: x, y, width and height."""
    left, top, right, bottom = _rounded(found.xyxy).T
    return np.column_stack([left, top, _rounded(right - left), _rounded(bottom - top)])


def _corners(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, None, :2] + boxes[:, None, 2:] * [[0, 0], [1, 0], [1, 1], [0, 1]]


def _enclosing_boxes(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners.min(axis=1), np.ptp(corners, axis=1)])


def _box_areas(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2] * boxes[:, 3]


def _shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of boxes [N,4] given as x, y, width and height. It rounds as pycocotools does, which decides exact ties."""
    shared = np.ones(len(first))
    for axis in (0, 1):
        start = np.maximum(first[:, axis], second[:, axis])
        end = np.minimum(first[:, axis] + first[:, axis + 2], second[:, axis] + second[:, axis + 2])
        shared *= np.maximum(end - start, 0)
    return shared


def _overlaps(shared: np.ndarray, found_areas: np.ndarray, label_areas: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Intersection over union. With a crowd, it is the share of the detection that lies inside."""
    whole = np.where(crowd, found_areas, found_areas + label_areas - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=whole > 0)


def _as_pairs(overlaps: np.ndarray, detections: slice, labels: slice) -> Pairs:
    """One image's overlaps [D,L]."""
    rows, columns = np.nonzero(overlaps)
    return Pairs(rows + detections.start, columns + labels.start, overlaps[rows, columns])
