"""The base of formats that have no place for errors, so that those go into a file beside the results."""

from abc import abstractmethod
from typing import Any

from pipeline import ownership
from pipeline.files import is_regular, write_atomic
from pipeline.outputs.formats.base import Format, FormatContext
from pipeline.outputs.records import json_line, record, truncation_record
from pipeline.outputs.resume import Progress
from pipeline.results import Detections, Failure, Result


class ErrorsBeside(Format):
    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        self._context = context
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
        if result.truncated:
            self._errors.append(truncation_record(result.source, result.frame))
        return self.encode_objects(result)

    @abstractmethod
    def encode_objects(self, found: Detections) -> bytes:
        """The piece for one image or frame."""

    def finish(self) -> None:
        if self.errors_path is None:
            return
        if self._errors:
            write_atomic(self.errors_path, b"".join(map(json_line, self._errors)))
            ownership.record_written(self.errors_path)
        elif self.errors_path.exists():
            self.errors_path.unlink()
            ownership.forget_written(self.errors_path)
