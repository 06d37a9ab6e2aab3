"""A job's output: a format, written to a file or to stdout so that the job can be resumed."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.errors import PipelineError, naming
from pipeline.files import write_atomic
from pipeline.outputs import records, resume
from pipeline.results import Failure, Result
from pipeline.spec import Spec

CLASSES_FILE, ERRORS_FILE = "classes.txt", "errors.jsonl"  # in a folder of YOLO labels
_BUFFER, _FLUSH_SECONDS = 1 << 16, 0.1


class JsonLines:
    """A format is a head, some bytes for each result, and an ending."""

    head = b""

    def encode(self, result: Result, written: int) -> bytes:
        return records.json_line(records.record(result))

    def finish(self, failures: list[Failure]) -> bytes:
        return b""


class Csv(JsonLines):
    def __init__(self, spec: Spec) -> None:
        self.head, self._task = records.csv_header(spec.task), spec.task

    def encode(self, result: Result, written: int) -> bytes:
        return records.csv_rows(result, self._task)


class Coco(JsonLines):
    """A results file has no place for errors, so they go into a file beside it."""

    head = b"["

    def __init__(self, spec: Spec, ids: dict[str, int | str], errors: Path | None) -> None:
        self._categories, self._ids, self._errors = records.coco_categories(spec.names), ids, errors

    def encode(self, result: Result, written: int) -> bytes:
        if isinstance(result, Failure) or not len(result):
            return b""
        image_id = self._ids.get(str(result.source), str(result.source))
        if result.frame is not None:
            image_id = f"{image_id}/{result.frame}"
        entries = records.coco_entries(result, image_id, self._categories)
        for entry in entries:
            entry["file_name"] = result.source
        return (b",\n" if written > len(self.head) else b"\n") + records.json_line(entries)[1:-2]

    def finish(self, failures: list[Failure]) -> bytes:
        if self._errors and failures:
            write_atomic(self._errors, b"".join(records.json_line(records.record(one)) for one in failures))
        elif self._errors:
            self._errors.unlink(missing_ok=True)
        return b"\n]\n"


class YoloLabels(JsonLines):
    """Writes a file per image or frame. What it encodes is only the error records."""

    def __init__(self, spec: Spec, folder: Path, names: dict[str, str]) -> None:
        self._folder, self._names = folder, names
        write_atomic(folder / CLASSES_FILE, "".join(" ".join(name.split()) + "\n" for name in spec.names).encode())

    def encode(self, result: Result, written: int) -> bytes:
        if isinstance(result, Failure):
            if name := self._names.get(str(result.source)):
                with suppress(FileNotFoundError, IsADirectoryError):
                    (self._folder / name).unlink()  # from an earlier job
            return super().encode(result, written)
        name = self._names[str(result.source)]
        target = self._folder / (name if result.frame is None else f"{name}/{result.frame:06d}.txt")
        lines = records.yolo_lines(result)
        with naming(target):
            try:
                target.write_bytes(lines)
            except FileNotFoundError:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(lines)
        return b""


class Output:
    """Takes the file (stdout for None) for itself and finds where to go on. Nothing in it changes before `begin`."""

    def __init__(self, path: Path | None, job: dict[str, Any], resuming: bool, live: bool) -> None:
        self._path, self._job, self._live = path, job, live
        self._own_account = job["--format"] == "jsonl"
        self._files = ExitStack()
        self._journal: BinaryIO | None = None
        self._format: JsonLines | None = None
        self._regular = is_regular(path)
        if resuming and not self._regular:
            raise PipelineError("--resume needs --out with an ordinary file. Name the one that the job wrote to.")
        self.progress = resume.recover(path, job, self._own_account) if path and resuming else resume.Progress()
        self._failures, self._size, self._due = list(self.progress.failures), self.progress.output_size, 0.0

    def begin(self, form: JsonLines, shield_stdout: bool) -> None:
        """`shield_stdout` keeps what C libraries print out of the results."""
        if self._path is None:
            self._file = self._files.enter_context(_stdout(shield_stdout))
        else:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._files.enter_context(self._path.open("ab", buffering=_BUFFER))
        if self._path and self._regular:
            _lock(self._file, self._path)
            self._file.truncate(self._size)
            self._journal = self._files.enter_context(resume.journal_path(self._path).open("ab"))
            self._journal.truncate(self.progress.journal_size)
            if not self.progress.journal_size:
                self._journal.write(resume.job_line(self._job))
                self._journal.flush()
        if not self._size:
            self._size = self._file.write(form.head)
        self._format = form

    def write(self, result: Result) -> None:
        assert self._format is not None
        try:
            self._size += self._file.write(self._format.encode(result, self._size))
            if self._journal and not self._own_account:
                self._journal.write(resume.journal_line(result, self._size))
            if isinstance(result, Failure):
                self._failures.append(result)
            if self._live or time.monotonic() > self._due:
                self._file.flush()
                if self._journal:
                    self._journal.flush()
                self._due = time.monotonic() + _FLUSH_SECONDS
        except OSError:
            with naming(self._path or "stdout"):
                raise

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with naming(self._path or "stdout"), self._files:
            if self._format and (kind is None or (self._live and kind is KeyboardInterrupt)):  # a stream ends so
                self._file.write(self._format.finish(self._failures))
                self._file.flush()
            elif self._format and kind is KeyboardInterrupt and not self._file.seekable():
                getattr(self._file, "raw", self._file).close()  # flushing would wait for a reader that has stalled


def is_regular(path: Path | None) -> bool:
    """Whether output to this path is, or will be, a file of our own, unlike a pipe or /dev/stdout."""
    if path is None or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return False
    return path.is_file() or not path.exists()


def _lock(file: BinaryIO, path: Path) -> None:
    with suppress(ImportError, OSError):  # not every system or file system has locks
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PipelineError(f"another job is writing {path}. Let it end, or name another file.") from None


@contextmanager
def _stdout(shield: bool) -> Iterator[BinaryIO]:
    sys.stdout.flush()
    if sys.stdout is not sys.__stdout__:
        yield sys.stdout.buffer
        return
    # Our own buffer, since Python may have none, or try to flush its own again at exit.
    with os.fdopen(os.dup(1), "wb", buffering=_BUFFER) as results:
        if shield:
            os.dup2(2, 1)  # for good, since C flushes its buffer only when the process ends
        yield results
