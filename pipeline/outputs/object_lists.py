"""The JSON of `records.objects`, byte for byte, for many results at once and without Python work for each object.

Each object is a row of fixed-width text fields, filled by NumPy and padded with NULs, which JSON never holds. Deleting
the NULs leaves the text. That takes under half the time that dictionaries do.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import orjson

from pipeline.outputs.records import KEYPOINT_STEPS, PIXEL_STEPS, SCORE_STEPS, rounded
from pipeline.results import Detections

_LARGEST_TABLE = 1 << 19  # numbers; enough for the coordinates of a 5K frame


class ObjectLists:
    """Encodes the objects of one model's results. It takes no masks, whose lengths differ too much for padding."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = class_names

    def encode(self, results: Sequence[Detections]) -> list[bytes]:
        """A JSON list for each of `results`, all of which have objects."""
        counts = np.array([len(found.class_id) for found in results])
        ends = counts.cumsum()
        openings = np.full(ends[-1], b",")
        openings[ends - counts] = b"["
        closings = np.full(ends[-1], b"}", "S2")
        closings[ends - 1] = b"}]"

        fields = [np.asarray(field) for field in (openings, *self._fields(results), closings)]
        rows = np.empty(ends[-1], [("", field.dtype) for field in fields])
        for name, field in zip(rows.dtype.names or (), fields, strict=True):
            rows[name] = field
        padded = rows.view(np.uint8).data
        offsets = [0, *(ends * rows.itemsize).tolist()]
        return [padded[start:stop].tobytes().translate(None, b"\0") for start, stop in pairwise(offsets)]

    def _fields(self, results: Sequence[Detections]) -> list[np.ndarray | bytes]:
        """The pieces of an object's text, each either the same for all objects, or an array with one for each."""

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(found, name) for found in results])

        left, top, right, bottom = _numbers(joined("xyxy"), PIXEL_STEPS).T
        fields = [b'{"box":[', left, b",", top, b",", right, b",", bottom]
        fields += [b'],"score":', _numbers(joined("confidence"), SCORE_STEPS), self._classes.take(joined("class_id"))]
        first = results[0]
        if first.track_id is not None:
            fields += [b',"track_id":', _rows(joined("track_id"))]
        if first.keypoints is not None:
            fields += [b',"keypoints":[[', _rows(rounded(joined("keypoints"), KEYPOINT_STEPS)), b"]]"]
        if first.corners is not None:
            fields += [b',"corners":[[', _rows(rounded(joined("corners"), PIXEL_STEPS)), b"]]"]
        return fields

    @cached_property
    def _classes(self) -> np.ndarray:
        """For each class, the text of its number and name."""
        names = map(orjson.dumps, self._class_names)
        return np.array([b',"class_id":%d,"name":%b' % numbered for numbered in enumerate(names)])


def _numbers(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The text of each value, rounded to `steps` steps per unit. Looking it up is quicker than formatting it."""
    in_steps = np.rint(values.astype(np.float64) * steps)
    largest = in_steps.max()
    if largest < _LARGEST_TABLE and not np.signbit(in_steps).any():
        return _table(float(steps), size=1 << int(largest).bit_length()).take(in_steps.astype(np.intp))
    return _rows(rounded(values, steps).ravel()).reshape(values.shape)


@cache
def _table(steps: float, size: int) -> np.ndarray:
    """The text of 0, 1 / steps, 2 / steps and so on."""
    return _rows(np.arange(size) / steps)


def _rows(values: np.ndarray) -> np.ndarray:
    """The JSON of each row of an array, without the brackets at its two ends."""
    depth = values.ndim
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[depth:-depth]
    return np.array(text.split(b"]" * (depth - 1) + b"," + b"[" * (depth - 1)))
