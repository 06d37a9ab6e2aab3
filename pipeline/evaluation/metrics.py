"""The kinds of figure: how each compares a detection with a label, by COCO's definitions.

Detections are rounded as in a results file, so that scoring that file gives the same figures.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from pipeline.evaluation.dataset import Dataset, Label
from pipeline.evaluation.matching import IOU_THRESHOLDS, Pairs
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.rows import FoundRows, LabelRows, touching_pairs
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
        with_labels = np.flatnonzero(np.isin(found.image, labelled.image))
        if len(with_labels):
            for pairs in self._pairs(FoundRows(*(values.take(with_labels, axis=0) for values in found)), labelled):
                near = pairs.overlap >= IOU_THRESHOLDS[0]
                parts.append((with_labels[pairs.detection[near]], pairs.label[near], pairs.overlap[near]))
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))

    @abstractmethod
    def detection_areas(self, found: FoundRows) -> np.ndarray:
        """The areas [D] in pixels."""

    @abstractmethod
    def _pairs(self, found: FoundRows, labelled: LabelRows) -> Iterator[Pairs]:
        """How well detections meet the labels near them, from 0 to 1, a part at a time. There is some of each."""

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
        for detections, labels in touching_pairs(found.image, found_boxes, labelled.image, label_boxes):
            first = found_boxes.take(detections, axis=0)
            second = label_boxes.take(labels, axis=0)
            yield Pairs(detections, labels, box_overlaps(first, second, crowd[labels]))


class RotatedMetric(Metric):
    """The IoU of rotated boxes, as polygons.

    A label's four corners are taken as they are. Any other polygon stands for the smallest rotated box around it, and
    a label without one for its upright box.
    """

    def label_corners(self, labelled: LabelRows) -> np.ndarray:
        import cv2  # slow to import, and no other kind needs it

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
        for detections, labels in touching_pairs(found.image, found_boxes, labelled.image, label_boxes):
            first = found_corners[detections]
            second = label_corners[labels]
            shared = intersection_area(first, second)
            yield Pairs(detections, labels, _overlaps(shared, polygon_area(first), polygon_area(second), crowd[labels]))


class MaskMetric(Metric):
    """The IoU of masks. The box of a label without a mask is treated as a crowd."""

    def __init__(self, dataset: Dataset, predictions: Sequence[Prediction]) -> None:
        from faster_coco_eval import mask  # slow to import, and no other kind needs it

        super().__init__(dataset, predictions)
        self._coco_masks = mask

    def is_crowd(self, label: Label) -> bool:
        return label.crowd or not label.mask

    def detection_areas(self, found: FoundRows) -> np.ndarray:
        return np.array(self._coco_masks.area(self._found_masks(found)), float)

    def _pairs(self, found: FoundRows, labelled: LabelRows) -> Iterator[Pairs]:
        masks = self._found_masks(found)
        label_masks = [self._run_lengths(*one) for one in zip(labelled.labels, labelled.image, strict=True)]
        crowd = self.crowds(labelled)
        found_boxes = self._coco_masks.toBbox(masks)
        label_boxes = self._coco_masks.toBbox(label_masks)
        for detections, labels in touching_pairs(found.image, found_boxes, labelled.image, label_boxes):
            overlaps = np.empty(len(labels))
            for label in np.unique(labels):
                own = labels == label
                touching = [masks[detection] for detection in detections[own]]
                overlaps[own] = np.ravel(self._coco_masks.iou(touching, [label_masks[label]], [int(crowd[label])]))
            yield Pairs(detections, labels, overlaps)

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
            return self._coco_masks.frPyObjects(label.mask, picture.height, picture.width)
        outlines = label.mask or _corners(np.array([label.box]))
        polygons = [(np.reshape(outline, (-1, 2)) * self._scales[image]).ravel().tolist() for outline in outlines]
        return self._coco_masks.merge(self._coco_masks.frPyObjects(polygons, picture.height, picture.width))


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
        least, most, measured = self._targets(labelled, points.shape[1])
        spreads = (2 * self._sigmas(points.shape[1])) ** 2
        areas = self.label_areas(labelled) + np.spacing(1)
        # A point that is off by more than this scores below the lowest threshold, and so does a mean of such points.
        reach = np.sqrt(2 * spreads.max() * areas * -np.log(IOU_THRESHOLDS[0]))[:, None] + 1
        top_left = least.min(axis=1, where=measured[..., None], initial=np.inf) - reach
        bottom_right = most.max(axis=1, where=measured[..., None], initial=-np.inf) + reach
        regions = np.hstack([top_left, bottom_right - top_left])
        for detections, labels in touching_pairs(found.image, _enclosing_boxes(points), labelled.image, regions):
            own = points[detections]
            errors = own - own.clip(least[labels], most[labels])
            similarities = np.exp(-(errors**2).sum(axis=2) / spreads / areas[labels, None] / 2)
            yield Pairs(detections, labels, similarities.mean(axis=1, where=measured[labels]))

    def _found_points(self, found: FoundRows) -> np.ndarray:
        """[D,P,2], of at least one detection."""
        return _rounded(self._field(found, "keypoints"))[..., :2]

    def _targets(self, labelled: LabelRows, points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The least and the largest x and y [L,P,2] at which each point is right, and whether it is measured [L,P].

        If none of a label's points is visible, each is right anywhere in its box, grown by its own size on each side.
        """
        keypoints = np.reshape([label.keypoints or [0.0] * 3 * points for label in labelled.labels], (-1, points, 3))
        least = keypoints[..., :2] * self._scales[labelled.image, None]
        most = least.copy()
        measured = keypoints[..., 2] > 0
        hidden = ~measured.any(axis=1)
        boxes = self.label_boxes(labelled)[hidden, None]
        least[hidden] = boxes[..., :2] - boxes[..., 2:]
        most[hidden] = boxes[..., :2] + 2 * boxes[..., 2:]
        measured[hidden] = True
        return least, most, measured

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


def box_overlaps(found: np.ndarray, labels: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """The overlap of each box [N,4] with the label in its row. Both are x, y, width and height."""
    return _overlaps(_shared_areas(found, labels), _box_areas(found), _box_areas(labels), crowd)


def _overlaps(shared: np.ndarray, found_areas: np.ndarray, label_areas: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Intersection over union. With a crowd, it is the share of the detection that lies inside."""
    whole = np.where(crowd, found_areas, found_areas + label_areas - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=whole > 0)
