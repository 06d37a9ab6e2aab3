"""Writing a job's results in some format, so that the job can be resumed and earlier results are not lost."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from pipeline import ownership
from pipeline.errors import PipelineError, naming, option
from pipeline.files import is_regular, lock
from pipeline.outputs import journal, resume
from pipeline.outputs.formats import Format
from pipeline.results import Failure, Result

BUFFER_SIZE = 1 << 16
_FLUSH_SECONDS = 0.1


class ResultsStream:
    """Writes results to a binary stream, such as a pipe. Leaving the block without an error writes the format's tail.

    The results of a `live` job are flushed one by one, and Ctrl-C is its regular end.
    """

    def __init__(self, output_format: Format, stream: BinaryIO | None, name: str, live: bool) -> None:
        self._format = output_format
        self._stream = stream  # None: the format's path is opened when the first result is written
        self._name = name
        self._live = live
        self._files = ExitStack()
        self._files.callback(output_format.close)
        self._journal: BinaryIO | None = None  # where each result gets a line, if anywhere
        self._waiting: list[Result] = []  # to be encoded together
        self._begun = False
        self._size = 0
        self._next_flush = 0.0

    def begin(self) -> None:
        """Get ready for the first result."""
        if self._stream is None:
            assert self._format.path is not None
            self._stream = self._files.enter_context(self._format.path.open("ab", BUFFER_SIZE))
        self._start_writing()

    def write(self, result: Result) -> None:
        """Take a result, which must not be changed afterwards."""
        self._waiting.append(result)
        if self._live or time.monotonic() > self._next_flush:
            self.flush()
        elif len(self._waiting) >= self._format.group:
            self._write_waiting()

    def flush(self) -> None:
        """Hand all results so far to the operating system."""
        assert self._stream is not None
        self._write_waiting()
        with naming(self._name):
            self._stream.flush()
            if self._journal:
                self._journal.flush()
        self._next_flush = time.monotonic() + _FLUSH_SECONDS

    def _write_waiting(self) -> None:
        stream = self._stream
        assert stream is not None
        results = self._waiting
        self._waiting = []
        separator = self._format.separator
        try:
            pieces = self._format.encode_group(results)
            if not (separator or self._journal):
                self._size += stream.write(b"".join(pieces))
                return
            for result, piece in zip(results, pieces, strict=True):
                if separator and piece and self._size > len(self._format.head):
                    piece = separator + piece
                self._size += stream.write(piece)
                if self._journal:
                    self._journal.write(_journal_line(result, self._size, self._format.note))
        except OSError:
            with naming(self._name):
                raise

    def __enter__(self) -> "ResultsStream":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with naming(self._name), self._files:
            if kind is None or (self._live and kind is KeyboardInterrupt and self._begun):
                self._finish()
            elif kind is KeyboardInterrupt and self._stream and not self._stream.seekable():
                getattr(self._stream, "raw", self._stream).close()  # flushing would wait for a reader that has stalled
            elif self._waiting:
                self._write_waiting()

    def _start_writing(self) -> None:
        assert self._stream is not None
        if not self._size:
            self._size = self._stream.write(self._format.head)
        self._format.begin()
        self._begun = True

    def _finish(self) -> None:
        assert self._stream is not None
        self._write_waiting()
        self._format.finish()
        self._stream.write(self._format.tail)
        self._stream.flush()


def _journal_line(result: Result, end: int, note: Any) -> bytes:
    if isinstance(result, Failure):
        return journal.step_line(result.source, None, result.error, False, end, None)
    return journal.step_line(result.source, result.frame, None, result.truncated, end, note)


class ResultsFile(ResultsStream):
    """Writes results to the format's file, with a journal beside it. Nothing changes before `begin`.

    Args:
        output_format: says which file that is.
        job: all that shapes the records, which a resumed job must share.
    """

    def __init__(self, output_format: Format, job: dict[str, Any], live: bool) -> None:
        assert output_format.path is not None and is_regular(output_format.path)
        super().__init__(output_format, None, str(output_format.path), live)
        self._path = output_format.path
        self._journal_path = journal.journal_path(self._path)
        self._job = job | {"live": live}
        self._progress = resume.Progress([])
        self._target = self._path.resolve()  # a link to the file stays a link
        self._draft = self._target.with_name(f".{self._target.name}.part")
        self._journal_draft = self._journal_path.with_name(f"{self._journal_path.name}.part")
        if self._path.exists():
            self._open_and_lock()
            self._complete_rewrite()

    def holds_good_result(self) -> bool:
        """Whether the file stands for more than error records."""
        header = journal.read_header(self._path)
        if header is None or not self._path.exists():
            return self._holds_anything()
        try:
            steps = journal.read_steps(self._path, header, lists_every_result=header.job.get("format") == "jsonl")
            return any(step.error is None for step in steps)
        except PipelineError:
            return True

    def _holds_anything(self) -> bool:
        if not self._path.exists():
            return False
        header = journal.read_header(self._path)
        if header and self._journal_path.stat().st_size > header.size:
            return True
        with self._path.open("rb") as file:
            return file.read(len(self._format.head) + 1) not in (b"", self._format.head)

    def check_replaceable(self, overwrite: bool, sources: Sequence[str | Path], inputs: Sequence[str]) -> None:
        """Refuse to start afresh if that loses somebody's file or an unfinished job.

        `sources` are the files that the user named, the model among them, and `inputs` all that the job reads.
        """
        if not self._path.exists():
            return
        ownership.check_not_input(self._path, sources)
        entry = ownership.read_manifest(self._path.parent).get(self._path.name)
        if entry and entry.matches(self._path):
            return  # results are no image, so 100,000 inputs need not be compared with them
        ownership.check_not_input(self._path, inputs)
        if overwrite or not self._holds_anything():
            return
        header = journal.read_header(self._path)
        if header is None or header.job.get("live") or (entry and entry.sha256):
            raise ownership.refusal(self._path, entry)
        state = "is unfinished" if header.started else "an earlier version began, and that may be unfinished"
        raise PipelineError(
            f"{self._path} belongs to a job that {state}. Continue it with {option('resume', True)}, "
            f"start afresh with {option('overwrite', True)}, or write to another place."
        )

    def recover(self, inputs: Sequence[str | Failure], sources: Sequence[str], overwrite: bool) -> resume.Progress:
        """Find where the earlier run stopped, and go on from there at `begin`. See `resume.recover`."""
        entry = ownership.read_manifest(self._path.parent).get(self._path.name)
        has_content = self._path.exists() and self._path.stat().st_size > 0
        if entry and entry.sha256 and has_content and not overwrite and not entry.matches(self._path):
            raise ownership.refusal(self._path, entry)
        self._progress = resume.recover(
            self._path,
            self._job,
            inputs,
            sources,
            head_size=len(self._format.head),
            lists_every_result=self._format.lists_every_result,
            is_tracked=bool(self._job.get("track")),
        )
        if self._progress.kept and not self._format.lists_every_result:
            self._check_unedited()
        return self._progress

    def begin(self) -> None:
        """Drop what is not kept of earlier runs."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._journal_path.touch()  # so that a read-only folder is found while the results are still whole
        if self._stream is None:
            self._open_and_lock()
        ownership.forget_written(self._path)
        kept = self._progress.kept
        header = self._progress.header
        if header is None:
            journal_size = 0
        elif self._progress.has_gaps:
            journal_size = self._rewrite(header)
        else:
            self._size = kept[-1].end if kept else 0
            journal_size = kept[-1].steps[-1].journal_end if kept else header.size
        assert self._stream is not None
        journal_file = self._files.enter_context(self._journal_path.open("ab"))
        self._stream.truncate(self._size)
        journal_file.truncate(journal_size)
        if header is None:
            journal_file.write(journal.header_line(self._job, time.time()))
            journal_file.flush()
        if not self._format.lists_every_result:
            self._journal = journal_file
        self._start_writing()

    def _finish(self) -> None:
        super()._finish()
        if self._journal:
            self._journal.flush()
        ownership.record_written(self._path)

    def _open_and_lock(self) -> None:
        self._stream = self._files.enter_context(self._path.open("ab", BUFFER_SIZE))
        if not lock(self._stream, wait=False):
            self._files.close()
            raise PipelineError(f"another job is writing {self._path}. Let it end, or name another file.")

    def _check_unedited(self) -> None:
        """Refuse a file whose pieces no longer end where the journal says. Resuming would cut it in a wrong place."""
        ending = self._format.piece_ending
        with self._path.open("rb") as file:
            for attempt in self._progress.kept:
                if attempt.end > attempt.start:
                    file.seek(max(0, attempt.end - len(ending)))
                    if file.read(len(ending)) != ending:
                        raise journal.cannot_resume(self._path, "it has been edited since its job wrote it")

    def _rewrite(self, header: journal.Header) -> int:
        """Replace both files with copies that hold only what is kept. Returns the journal's size.

        Both drafts are whole before the results' draft takes its place, so `_complete_rewrite` can mend any crash.
        """
        separator = self._format.separator
        with self._path.open("rb") as old, self._draft.open("wb") as new, self._journal_draft.open("wb") as steps:
            new.write(self._format.head)
            with self._journal_path.open("rb") as old_journal:
                steps.write(old_journal.read(header.size))
            for attempt in self._progress.kept:
                old.seek(attempt.start)
                is_first = new.tell() == len(self._format.head)
                if is_first and old.read(min(len(separator), attempt.end - attempt.start)) != separator:
                    old.seek(attempt.start)
                shift = new.tell() - old.tell()
                while block := old.read(min(BUFFER_SIZE, attempt.end - old.tell())):
                    new.write(block)
                if not self._format.lists_every_result:
                    for step in attempt.steps:
                        end = max(step.end + shift, len(self._format.head))
                        steps.write(
                            journal.step_line(step.source, step.frame, step.error, step.truncated, end, step.note)
                        )
            for file in (new, steps):
                file.flush()
                os.fsync(file.fileno())
            self._size = new.tell()
        self._draft.chmod(self._target.stat().st_mode)
        self._draft.replace(self._target)
        self._complete_rewrite()
        self._open_and_lock()
        return self._journal_path.stat().st_size

    def _complete_rewrite(self) -> None:
        """Finish a rewrite that has replaced the results, or remove the drafts of one that has not."""
        if not self._journal_draft.exists():
            return
        if self._draft.exists():
            self._journal_draft.unlink()
            self._draft.unlink()
        else:
            self._journal_draft.replace(self._journal_path)
