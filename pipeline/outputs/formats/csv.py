"""CSV: a row for each object. An image without any, and an input that failed, get one row."""

import csv
import re

import numpy as np
import orjson

from pipeline.outputs.formats.base import Format, FormatContext
from pipeline.outputs.records import PIXEL_STEPS, SCORE_STEPS, extras, rounded
from pipeline.results import Detections, Failure, Result

_IMAGE_COLUMNS = ("source", "frame", "time", "width", "height")
_OBJECT_COLUMNS = ("class_id", "name", "score", "x1", "y1", "x2", "y2")
_JSON_COLUMNS = {"segment": ("mask",), "pose": ("keypoints",), "obb": ("corners",)}  # by task
_STATUS_COLUMNS = ("truncated", "error")
_TRACK_COLUMNS = ("track_id", "events")
_NUMBER_STEPS = np.array([SCORE_STEPS, *[PIXEL_STEPS] * 4])  # of a score and a box

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FORMULA = r"\s*[-=+@'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]"
_NUMBER_OR_DATE = rf"(?=.*\d)({_MONTH}|[ap]m|[-+\d\s.,:/%$()e]){{1,40}}$"
_INTERPRETED = re.compile(rf"{_FORMULA}|{_NUMBER_OR_DATE}|(true|false)$", re.IGNORECASE)


class _MissingNumber(int):
    """An empty cell without quotes, which databases read as NULL. The writer would quote None."""

    def __str__(self) -> str:
        return ""


_EMPTY = _MissingNumber()


class Csv(Format):
    """The csv module writes each group of cells once, and rows are joined from those groups.

    Writing every row anew, and its numbers with the csv module too, took almost twice as long with six objects.
    """

    piece_ending = b"\r\n"

    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        self._json_columns = _JSON_COLUMNS.get(context.task, ())
        self._tracks = context.tracks
        columns = [*_IMAGE_COLUMNS, *_OBJECT_COLUMNS, *self._json_columns, *_STATUS_COLUMNS]
        if self._tracks:
            columns += _TRACK_COLUMNS
        self.head = ",".join(columns).encode() + self.piece_ending
        # All text is quoted, so that it stays in one cell where a spreadsheet splits at semicolons.
        self._cells = csv.writer(_Echo(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow
        self._no_object = self._cells([_EMPTY] * (len(_OBJECT_COLUMNS) + len(self._json_columns)))
        self._status = {truncated: self._cells([int(truncated), _EMPTY]) for truncated in (False, True)}
        self._classes = [self._cells([number, _as_text(name)]) for number, name in enumerate(context.class_names)]

    def encode(self, result: Result) -> bytes:
        source = _as_text(result.source or "")
        if isinstance(result, Failure):
            image = self._cells([source] + [_EMPTY] * (len(_IMAGE_COLUMNS) - 1))
            status = self._cells([_EMPTY, _as_text(result.error)])
            found = []
        else:
            moment = (_EMPTY, _EMPTY) if result.frame is None else (result.frame, result.time)
            image = self._cells([source, *moment, result.width, result.height])
            status = self._status[result.truncated]
            found = self._object_cells(result)
        rows = [f"{image},{cells},{status}" for cells in found or [self._no_object]]
        if self._tracks:
            rows = self._with_tracks(rows, result)
        return ("\r\n".join(rows) + "\r\n").encode(errors="surrogateescape")

    def _with_tracks(self, rows: list[str], result: Result) -> list[str]:
        """Add each object's track, and to the first row the frame's events."""
        track_ids = [_EMPTY]
        if not isinstance(result, Failure) and result.track_id is not None and len(result):
            track_ids = result.track_id.tolist()
        rows = [f"{row},{track_id}," for row, track_id in zip(rows, track_ids, strict=True)]
        events = getattr(result, "events", None)
        if events:
            rows[0] += self._cells([orjson.dumps(events).decode()])
        return rows

    def _object_cells(self, found: Detections) -> list[str]:
        """The cells that differ from object to object, for each of them."""
        if not len(found):
            return []
        numbers = np.empty((len(found), 5))
        numbers[:, 0] = found.confidence
        numbers[:, 1:] = found.xyxy
        table = orjson.dumps(rounded(numbers, _NUMBER_STEPS), option=orjson.OPT_SERIALIZE_NUMPY).decode()
        classes = map(self._classes.__getitem__, found.class_id.tolist())
        columns = [classes, table[2:-2].split("],[")]
        for name in self._json_columns:
            columns.append([self._cells([orjson.dumps(value).decode()]) for value in extras(found)[name]])
        return list(map(",".join, zip(*columns, strict=True)))


class _Echo:
    """A file for `csv.writer`, whose `writerow` then returns the row as text."""

    write = str


def _as_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula, number, date or truth value."""
    return "'" + text if _INTERPRETED.match(text) else text
