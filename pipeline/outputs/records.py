"""Results as JSON Lines, COCO results, CSV rows and YOLO labels."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from pipeline import rle
from pipeline.results import Detections, Failure, Result
from pipeline.spec import Task

VISIBLE = 0.5  # the confidence from which a keypoint counts as seen

_PIXEL, _SCORE = 100.0, 100_000.0  # steps per unit in what is written
_PIXELS, _SCORES, _POINT = map(np.array, (_PIXEL, _SCORE, [_PIXEL, _PIXEL, _SCORE]))  # arrays need no converting
_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_EXTRA_FIELD = {"segment": "mask", "pose": "keypoints", "obb": "corners"}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(  # to a spreadsheet: formulas, numbers, dates and truth values
    rf"\s*[-=+@'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]|(?=.*\d)({_MONTH}|[ap]m|[-+\d\s.,:/%$()e]){{1,40}}$|(true|false)$",
    re.IGNORECASE,
)


def _rounded(values: np.ndarray, steps: np.ndarray) -> list:
    """In double precision, so that 0.1 is written as such."""
    return (np.rint(values.astype(np.float64) * steps) / steps).tolist()


def record(result: Result) -> dict[str, Any]:
    """A result as plain data: one line of `detect`'s output."""
    if isinstance(result, Failure):
        return {"source": result.source, "error": result.error}
    fields: dict[str, Any] = {"source": result.source}
    if result.frame is not None:
        fields["frame"], fields["time"] = result.frame, result.time
    fields["width"], fields["height"], fields["detections"] = result.width, result.height, _objects(result)
    if result.truncated:
        fields["truncated"] = True
    return fields


def _objects(found: Detections) -> list[dict[str, Any]]:
    names = found.names
    columns = _rounded(found.xyxy, _PIXELS), _rounded(found.confidence, _SCORES), found.class_id.tolist()
    objects = [
        {"box": box, "score": score, "class_id": index, "name": names[index]}
        for box, score, index in zip(*columns, strict=True)
    ]
    extras: dict[str, list] = {}
    if found.keypoints is not None:
        extras["keypoints"] = _rounded(found.keypoints, _POINT)
    if found.corners is not None:
        extras["corners"] = _rounded(found.corners, _PIXELS)
    if found.rle is not None:
        extras["mask"] = [{"size": [found.height, found.width], "counts": text} for text in found.rle]
    for key, values in extras.items():
        for entry, value in zip(objects, values, strict=True):
            entry[key] = value
    return objects


def json_line(value: object) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError:  # a file name that is not UTF-8; Python's `json` reads the escapes back to the same name
        return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def coco_entries(found: Detections, image_id: int | str, categories: Sequence[int] = ()) -> list[dict[str, Any]]:
    """Entries of a COCO results file. Without `categories`, a category's id is the class's."""
    entries = []
    for one in _objects(found):
        left, top, right, bottom = one["box"]
        entry = {
            "image_id": image_id,
            "category_id": categories[one["class_id"]] if categories else one["class_id"],
            "bbox": [left, top, round((right - left) * _PIXEL) / _PIXEL, round((bottom - top) * _PIXEL) / _PIXEL],
            "score": one["score"],
        }
        if "mask" in one:
            entry["segmentation"] = one["mask"]
        if "keypoints" in one:
            entry["keypoints"] = [value for point in one["keypoints"] for value in point]
        if "corners" in one:
            entry["corners"] = one["corners"]
        entries.append(entry)
    return entries


def coco_categories(names: Sequence[str]) -> list[int]:
    """COCO's own ids, which have gaps, for a model with its classes; for any other, the class ids."""
    for count, unused in ((80, _UNUSED_COCO_IDS), (90, ())):  # SSD and EfficientDet have classes for the gaps
        background = len(names) - count
        if background in (0, 1) and (names[background], names[-1]) == ("person", "toothbrush"):
            return [0] * background + [number for number in range(1, 91) if number not in unused]
    return [1] if list(names) == ["person"] else list(range(len(names)))


def csv_header(task: Task) -> bytes:
    extra = f"{_EXTRA_FIELD[task]}," if task in _EXTRA_FIELD else ""
    return f"source,frame,time,width,height,class_id,name,score,x1,y1,x2,y2,{extra}truncated,error\r\n".encode()


def csv_rows(result: Result, task: Task) -> bytes:
    """A row per object. An image without any, and an input that failed, get one row."""
    extra = _EXTRA_FIELD.get(task)
    source, nothing = _cell(result.source or ""), "," * (7 if extra else 6)
    if isinstance(result, Failure):
        rows = f"{source},,,,,{nothing},,{_cell(result.error)}\r\n"
    else:
        moment = "," if result.frame is None else f"{result.frame},{result.time}"
        start, end = f"{source},{moment},{result.width},{result.height},", f",{result.truncated:d},\r\n"
        cells = []
        for one in _objects(result):
            numbers = orjson.dumps([one["score"], *one["box"]])[1:-1].decode()
            more = f",{_quoted(orjson.dumps(one[extra]).decode())}" if extra else ""
            cells.append(f"{one['class_id']},{_cell(one['name'])},{numbers}{more}")
        rows = start + (end + start).join(cells or [nothing]) + end
    return rows.encode(errors="surrogateescape")


@lru_cache(4096)
def _cell(text: str) -> str:
    return _quoted("'" + text if _NOT_TEXT.match(text) else text)


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def yolo_lines(found: Detections) -> bytes:
    """A label file to train on: the class, then a box (and keypoints), four corners or an outline, all from 0 to 1."""
    size = np.array([found.width, found.height], np.float64)
    low, high = found.xyxy[:, :2] / size, found.xyxy[:, 2:] / size
    table = np.hstack([(low + high) / 2, high - low])
    if found.corners is not None:
        table = np.clip(found.corners / size, 0, 1).reshape(-1, 8)
    if found.keypoints is not None and len(found):
        seen = found.keypoints[..., 2:] >= VISIBLE
        points = np.concatenate([found.keypoints[..., :2] / size * seen, 2 * seen], axis=2)
        table = np.hstack([table, points.reshape(len(found), -1)])
    rows = table.tolist()
    if found.rle is not None:
        rows = [(_outline(found, index) / size).ravel().tolist() for index in range(len(found))]
    lines = (
        f"{index}{' %.6g' * len(row) % tuple(row)}\n" for index, row in zip(found.class_id.tolist(), rows, strict=True)
    )
    return "".join(lines).encode()


def _outline(found: Detections, index: int) -> np.ndarray:
    """One polygon [P,2] for a mask: its parts are joined by lines without area. An empty mask gives its box."""
    import cv2

    assert found.rle is not None
    mask = np.ascontiguousarray(rle.decode(found.rle[index], found.height, found.width), np.uint8)
    parts = [part[:, 0] for part in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]]
    parts = [part for part in parts if len(part) > 2]
    if not parts:
        return found.xyxy[index][[[0, 1], [2, 1], [2, 3], [0, 3]]]
    there = [piece for part in parts for piece in (part, part[:1])]
    return np.concatenate([*there, *(part[:1] for part in parts[-2:0:-1])]) + 0.5
