"""A COCO results list."""

from typing import Any

from pipeline.classes import coco_category_ids
from pipeline.outputs.folders import InputNames, image_ids
from pipeline.outputs.formats.base import FormatContext
from pipeline.outputs.formats.errors_beside import ErrorsBeside
from pipeline.outputs.records import coco_entries
from pipeline.outputs.resume import Progress
from pipeline.results import Detections
from pipeline.text import to_json


class Coco(ErrorsBeside):
    head = b"["
    separator = b","
    tail = b"\n]\n"
    piece_ending = b"}"

    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        self._categories = coco_category_ids(context.class_names)
        self._image_ids: dict[str, int | str] = {}

    def prepare(self, progress: Progress) -> None:
        super().prepare(progress)
        inputs = self._context.inputs
        done = {attempt.source for attempt in progress.kept if attempt.has_results}
        gone = done.difference(inputs.paths)  # their ids stay taken
        if gone:
            inputs = InputNames(inputs.sources, [*inputs.paths, *gone])
        self._image_ids = image_ids(inputs.relative)

    def encode_objects(self, found: Detections) -> bytes:
        source = str(found.source)
        image_id = self._image_ids.get(source, source)
        if found.frame is not None:
            image_id = f"{image_id}/{found.frame}"
        entries = coco_entries(found, image_id, self._categories)
        for entry in entries:
            entry["file_name"] = source
            if found.truncated:
                entry["truncated"] = True
        return list_items(entries)


def list_items(entries: list[dict[str, Any]]) -> bytes:
    """Entries as a part of a JSON list, on a line of their own."""
    if not entries:
        return b""
    return b"\n" + to_json(entries)[1:-1]
