"""JSON Lines: a record for each image, frame or failure."""

from collections.abc import Sequence

import orjson

from pipeline.outputs.formats.base import Format, FormatContext
from pipeline.outputs.object_lists import ObjectLists
from pipeline.outputs.records import json_line, record, record_with
from pipeline.results import Detections, Result

_FEWEST_OBJECTS = 64  # that repay the NumPy calls


class JsonLines(Format):
    lists_every_result = True

    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        self.group = 1 if context.keeps_frames else 256  # results that wait would hold their pixels
        self._object_lists = ObjectLists(context.class_names)

    def encode(self, result: Result) -> bytes:
        return json_line(record(result))

    def encode_group(self, results: Sequence[Result]) -> list[bytes]:
        found = [result for result in results if isinstance(result, Detections) and len(result.class_id)]
        if sum(map(len, found)) < _FEWEST_OBJECTS or found[0].rle is not None:
            return super().encode_group(results)
        try:
            lines = [
                orjson.dumps(record_with(one, orjson.Fragment(text)), option=orjson.OPT_APPEND_NEWLINE)
                for one, text in zip(found, self._object_lists.encode(found), strict=True)
            ]
        except TypeError:  # a name that is not UTF-8
            return super().encode_group(results)
        if len(found) == len(results):
            return lines
        by_result = dict(zip(map(id, found), lines, strict=True))
        return [by_result.get(id(result)) or self.encode(result) for result in results]
