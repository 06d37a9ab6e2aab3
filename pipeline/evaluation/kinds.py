"""Which kinds of figure a model and a dataset allow."""

import logging
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.evaluation.dataset import Dataset
from pipeline.evaluation.metrics import Kind
from pipeline.spec import Spec

log = logging.getLogger("pipeline")


def kinds_to_score(dataset: Dataset, categories: set[int], spec: Spec, model: Path) -> list[Kind]:
    """Boxes, and rotated boxes, masks or keypoints if both the model and the dataset have them."""
    task = spec.task
    if task not in ("obb", "segment", "pose"):
        return ["boxes"]

    labels = [label for label in dataset.labels() if label.category in categories and not label.crowd]
    if task == "obb":
        if any(isinstance(label.mask, list) for label in labels):
            return ["boxes", "rotated"]
        message = "warning: %s has no rotated boxes, so the upright boxes around those of %s are scored"
        log.warning(message, dataset.path, model)
        return ["boxes"]
    kind: Kind
    if task == "segment":
        kind = "masks"
        lacking = sum(not label.mask for label in labels)
    else:
        kind = "keypoints"
        lacking = sum(not label.keypoints for label in labels)
        _check_keypoint_count(dataset, categories, spec, model)
    if lacking == len(labels):
        message = "warning: %s has no %s, so only the boxes of %s are scored"
        log.warning(message, dataset.path, kind, model)
        return ["boxes"]
    if lacking:
        log.warning("warning: %d of %d labels have no %s, and count only as boxes", lacking, len(labels), kind)
    return ["boxes", kind]


def _check_keypoint_count(dataset: Dataset, categories: set[int], spec: Spec, model: Path) -> None:
    points = spec.extras // 3
    for label in dataset.labels():
        if label.category in categories and label.keypoints and len(label.keypoints) != 3 * points:
            raise PipelineError(
                f"{model} finds {points} keypoints, but {dataset.path} labels "
                f"{len(label.keypoints) // 3}. Use the dataset that the model was trained for."
            )
