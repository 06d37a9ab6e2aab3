"""A COCO results list. It has no place for errors, so those go into a file beside it."""

from typing import Any

from pipeline import ownership
from pipeline.classes import coco_category_ids
from pipeline.files import is_regular, write_atomic
from pipeline.outputs.folders import image_ids
from pipeline.outputs.formats.base import Format, FormatContext
from pipeline.outputs.records import coco_entries, json_line, record, truncation_record
from pipeline.outputs.resume import Progress
from pipeline.results import Failure, Result


class Coco(Format):
    head = b"["
    separator = b","
    tail = b"\n]\n"
    piece_ending = b"}"

    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        self._context = context
        self._categories = coco_category_ids(context.class_names)
        self._image_ids = image_ids(context.inputs.relative)
        self._errors: list[dict[str, Any]] = []
        self.errors_path = None
        if context.out and is_regular(context.out):
            self.errors_path = context.out.with_name(f"{context.out.name}.errors.jsonl")
        self.records_errors = self.errors_path is not None

    def prepare(self, progress: Progress) -> None:
        if self.errors_path is None:
            return
        ownership.check_replaceable(
            self.errors_path,
            overwrite=self._context.overwrite,
            inputs=self._context.inputs.paths,
            is_ours=lambda _: progress.resumed,
        )
        for step in progress.steps():
            if step.error:
                self._errors.append(record(Failure(step.source, step.error)))
            elif step.truncated:
                self._errors.append(truncation_record(step.source, step.frame))

    def encode(self, result: Result) -> bytes:
        if isinstance(result, Failure):
            self._errors.append(record(result))
            return b""
        source = str(result.source)
        image_id = self._image_ids.get(source, source)
        if result.frame is not None:
            image_id = f"{image_id}/{result.frame}"
        entries = coco_entries(result, image_id, self._categories)
        for entry in entries:
            entry["file_name"] = source
        if result.truncated:
            self._errors.append(truncation_record(source, result.frame))
            for entry in entries:
                entry["truncated"] = True
        if not entries:
            return b""
        return b"\n" + json_line(entries).removeprefix(b"[").removesuffix(b"]\n")

    def finish(self) -> None:
        if self.errors_path is None:
            return
        if self._errors:
            write_atomic(self.errors_path, b"".join(map(json_line, self._errors)))
            ownership.record_written(self.errors_path)
        elif self.errors_path.exists():
            self.errors_path.unlink()
            ownership.forget_written(self.errors_path)
