"""JSON Lines: a record for each image, frame or failure."""

from pipeline.outputs.formats.base import Format
from pipeline.outputs.records import json_line, record
from pipeline.results import Result


class JsonLines(Format):
    lists_every_result = True

    def encode(self, result: Result) -> bytes:
        return json_line(record(result))
