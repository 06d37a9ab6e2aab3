"""The three kinds of figure: how each compares a detection with a label, by COCO's definitions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from faster_coco_eval import mask as coco_masks

from pipeline.evaluation.dataset import Dataset, Label

Kind = Literal["boxes", "masks", "keypoints"]
Entry = dict[str, Any]  # of a COCO results file

# How far each of COCO's 17 keypoints may be off, from the nose to the ankles.
_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000


class Metric(ABC):
    """Compares detections with labels. An image's `size` is its width and height."""

    max_per_class = 100  # how many detections of a class in an image COCO counts
    sizes: tuple[str, ...] = ("small", "medium", "large")  # the object sizes that have figures of their own

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def counts(self, label: Label) -> bool:
        """Whether a model has to find this label. A detection that meets any other is ignored."""
        return not label.crowd

    def is_crowd(self, label: Label) -> bool:
        """Whether any number of detections may meet this label."""
        return label.crowd

    def label_area(self, label: Label, size: tuple[int, int]) -> float:
        """A label's area in pixels."""
        x_scale, y_scale = self._scale(size)
        return label.area * x_scale * y_scale

    @abstractmethod
    def detection_areas(self, entries: Sequence[Entry]) -> np.ndarray:
        """The areas [D] of at least one detection."""

    @abstractmethod
    def overlaps(self, entries: Sequence[Entry], labels: Sequence[Label], size: tuple[int, int]) -> np.ndarray:
        """How well each detection meets each label, [D,L], from 0 to 1. Neither list is empty."""

    def _scale(self, size: tuple[int, int]) -> tuple[int, int]:
        return size if self._dataset.relative else (1, 1)

    def _in_pixels(self, coordinates: Sequence[float], size: tuple[int, int]) -> np.ndarray:
        """A label's x, y, x, y, ... in pixels."""
        return (np.array(coordinates, float).reshape(-1, 2) * self._scale(size)).ravel()


class BoxMetric(Metric):
    """The IoU of boxes. With a crowd, it is the share of the detection that lies inside."""

    def detection_areas(self, entries: Sequence[Entry]) -> np.ndarray:
        return np.array([entry["bbox"][2] * entry["bbox"][3] for entry in entries])

    def overlaps(self, entries: Sequence[Entry], labels: Sequence[Label], size: tuple[int, int]) -> np.ndarray:
        found = [entry["bbox"] for entry in entries]
        labelled = [self._in_pixels(label.box, size).tolist() for label in labels]
        return np.asarray(coco_masks.iou(found, labelled, [int(label.crowd) for label in labels]))


class MaskMetric(Metric):
    """The IoU of masks. The box of a label without a mask is treated as a crowd."""

    def counts(self, label: Label) -> bool:
        return not self.is_crowd(label)

    def is_crowd(self, label: Label) -> bool:
        return label.crowd or not label.mask

    def detection_areas(self, entries: Sequence[Entry]) -> np.ndarray:
        return np.array([coco_masks.area(entry["segmentation"]) for entry in entries], float)

    def overlaps(self, entries: Sequence[Entry], labels: Sequence[Label], size: tuple[int, int]) -> np.ndarray:
        found = [entry["segmentation"] for entry in entries]
        labelled = [self._run_lengths(label, size) for label in labels]
        return np.asarray(coco_masks.iou(found, labelled, [int(self.is_crowd(label)) for label in labels]))

    def _run_lengths(self, label: Label, size: tuple[int, int]) -> Any:
        """A label's mask as compressed run lengths."""
        width, height = size
        if isinstance(label.mask, dict):
            if isinstance(label.mask["counts"], str):
                return label.mask
            return coco_masks.frPyObjects(label.mask, height, width)
        left, top, box_width, box_height = label.box
        right = left + box_width
        bottom = top + box_height
        polygons = label.mask or [[left, top, right, top, right, bottom, left, bottom]]
        polygons = [self._in_pixels(polygon, size).tolist() for polygon in polygons]
        return coco_masks.merge(coco_masks.frPyObjects(polygons, height, width))


class KeypointMetric(Metric):
    """Object keypoint similarity: the mean of a Gaussian of each labelled point's error."""

    max_per_class = 20
    sizes = ("medium", "large")

    def counts(self, label: Label) -> bool:
        visibilities = (label.keypoints or [])[2::3]
        return not label.crowd and any(visibility > 0 for visibility in visibilities)

    def detection_areas(self, entries: Sequence[Entry]) -> np.ndarray:
        return np.ptp(_found_points(entries), axis=1).prod(axis=1)

    def overlaps(self, entries: Sequence[Entry], labels: Sequence[Label], size: tuple[int, int]) -> np.ndarray:
        found = _found_points(entries)
        return np.column_stack([self._similarity(found, label, size) for label in labels])

    def _similarity(self, found: np.ndarray, label: Label, size: tuple[int, int]) -> np.ndarray:
        """Of detections' points [D,P,2] with one label."""
        sigmas = self._sigmas(found.shape[1])
        labelled = np.reshape(label.keypoints or [], (-1, 3))
        visible = labelled[:, 2] > 0
        if visible.any():
            errors = found[:, visible] - labelled[visible, :2] * self._scale(size)
            sigmas = sigmas[visible]
        else:  # a point is right anywhere in the box, grown by its own size on each side
            corner, sides = self._in_pixels(label.box, size).reshape(2, 2)
            errors = found - np.clip(found, corner - sides, corner + 2 * sides)
        area = self.label_area(label, size) + np.spacing(1)
        return np.exp(-(errors**2).sum(axis=2) / (2 * sigmas) ** 2 / area / 2).mean(axis=1)

    def _sigmas(self, points: int) -> np.ndarray:
        if self._dataset.sigmas:
            return np.array(self._dataset.sigmas)
        if points == len(_COCO_SIGMAS):
            return _COCO_SIGMAS
        return np.full(points, 1 / points)


METRICS: dict[Kind, type[Metric]] = {"boxes": BoxMetric, "masks": MaskMetric, "keypoints": KeypointMetric}


def _found_points(entries: Sequence[Entry]) -> np.ndarray:
    """The detections' keypoints as [D,P,2]."""
    values = np.array([entry["keypoints"] for entry in entries])
    return values.reshape(len(entries), -1, 3)[..., :2]
