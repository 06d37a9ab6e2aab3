"""Results as plain data: the records that every output format is made from."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from pipeline.results import Detections, Failure, Result
from pipeline.text import to_json

VISIBLE = 0.5  # the confidence from which a keypoint counts as seen

# Steps per unit in what is written. NumPy multiplies by an array faster than by a number, which it has to convert.
PIXEL_STEPS = np.array(100.0)
SCORE_STEPS = np.array(100_000.0)
KEYPOINT_STEPS = np.array([PIXEL_STEPS, PIXEL_STEPS, SCORE_STEPS])


def record(result: Result) -> dict[str, Any]:
    """A result as plain data: one line of `detect`'s JSON Lines output."""
    if not isinstance(result, Failure):
        return record_with(result, objects(result))
    fields: dict[str, Any] = {"source": result.source, "error": result.error}
    events = getattr(result, "events", None)  # of a camera that has gone
    if events:
        fields["events"] = events
    return fields


def record_with(found: Detections, detections: object) -> dict[str, Any]:
    """The record of an image or frame whose objects have been converted already."""
    fields: dict[str, Any] = {"source": found.source}
    if found.frame is not None:
        fields["frame"] = found.frame
        fields["time"] = found.time
    fields["width"] = found.width
    fields["height"] = found.height
    fields["detections"] = detections
    if found.events:
        fields["events"] = found.events
    if found.truncated:
        fields["truncated"] = True
    return fields


def objects(found: Detections) -> list[dict[str, Any]]:
    """A dictionary for each object, with coordinates rounded to two decimals and scores to five."""
    class_ids = found.class_id.tolist()
    if not class_ids:
        return []
    names = found.names
    boxes = rounded(found.xyxy, PIXEL_STEPS).tolist()
    scores = rounded(found.confidence, SCORE_STEPS).tolist()
    entries = [
        {"box": box, "score": score, "class_id": class_id, "name": names[class_id]}
        for box, score, class_id in zip(boxes, scores, class_ids, strict=True)
    ]
    for key, values in extras(found).items():
        _add_field(entries, key, values)
    return entries


def extras(found: Detections) -> dict[str, list]:
    """What the objects have beyond a box, a score and a class: a value for each of them, by its name in a record."""
    fields: dict[str, list] = {}
    if found.track_id is not None:
        fields["track_id"] = found.track_id.tolist()
    if found.keypoints is not None:
        fields["keypoints"] = rounded(found.keypoints, KEYPOINT_STEPS).tolist()
    if found.corners is not None:
        fields["corners"] = rounded(found.corners, PIXEL_STEPS).tolist()
    if found.rle is not None:
        fields["mask"] = [{"size": [found.height, found.width], "counts": text} for text in found.rle]
    return fields


def _add_field(entries: list[dict[str, Any]], key: str, values: list) -> None:
    for entry, value in zip(entries, values, strict=True):
        entry[key] = value


def rounded(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A copy with `steps` steps per unit. It has double precision, so that 0.1 is written as such."""
    copy = values.astype(np.float64, order="C")
    copy *= steps
    np.rint(copy, copy)
    copy /= steps
    return copy


def json_line(value: object) -> bytes:
    """Compact JSON in UTF-8, with a newline."""
    return to_json(value) + b"\n"


def coco_entries(found: Detections, image_id: int | str, categories: Sequence[int] = ()) -> list[dict[str, Any]]:
    """The entries of a COCO results file for one image.

    `categories` holds the category id of each class. Without it, a category's id is the class's.
    """
    category_ids = found.class_id.tolist()
    if not category_ids:
        return []
    if categories:
        category_ids = [categories[class_id] for class_id in category_ids]
    steps = np.rint(found.xyxy.astype(np.float64) * PIXEL_STEPS)
    steps[:, 2:] -= steps[:, :2]
    boxes = (steps / PIXEL_STEPS).tolist()
    scores = rounded(found.confidence, SCORE_STEPS).tolist()
    entries = [
        {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}
        for category_id, box, score in zip(category_ids, boxes, scores, strict=True)
    ]
    for key, values in extras(found).items():
        if key == "keypoints":
            values = [list(chain.from_iterable(points)) for points in values]
        _add_field(entries, "segmentation" if key == "mask" else key, values)
    return entries


def truncation_record(source: str | None, frame: int | None) -> dict[str, Any]:
    """The line in an errors file for a result that a limit may have cut short."""
    fields: dict[str, Any] = {"source": source}
    if frame is not None:
        fields["frame"] = frame
    fields["truncated"] = True
    fields["error"] = "its result is written, but reached a limit of the model, so objects may be missing"
    return fields
