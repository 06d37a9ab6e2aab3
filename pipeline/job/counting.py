"""A job's totals at lines and zones: their file, and the hidden one from which a resumed job takes them over."""

import json
from pathlib import Path

from pipeline import ownership
from pipeline.errors import naming
from pipeline.files import is_regular, write_atomic
from pipeline.job.plan import JobPlan
from pipeline.outputs.journal import cannot_resume, read_entries
from pipeline.outputs.records import json_line
from pipeline.outputs.resume import Progress
from pipeline.results import Detections, Result
from pipeline.tracking import Counts, sequence_of
from pipeline.video import is_live


class Counting:
    """Adds up results. Changes no file before `begin`.

    A sequence's totals are stored before the first result of the next is written. So they are there for each sequence
    that a resumed job keeps.

    Args:
        results: the file from which the job can be resumed, if any.
    """

    def __init__(self, plan: JobPlan, results: Path | None, progress: Progress) -> None:
        options = plan.options
        self.counts = Counts(options.line, options.zone, options.fps)
        self._path = options.counts
        self._sequence: str | None = None  # of the latest result
        self._kept: list[str] = []
        self._store: Path | None = None
        if results and not plan.is_live:
            self._store = results.with_name(f".{results.name}.counts")
            self._restore(results, self._store, progress)
        if self._path:
            ownership.check_replaceable(self._path, overwrite=options.overwrite, inputs=[*plan.named, *plan.paths])

    def _restore(self, results: Path, store: Path, progress: Progress) -> None:
        done = {attempt.folder or attempt.source for attempt in progress.kept if attempt.has_results}
        done -= {entry.source for entry in progress.remaining if not isinstance(entry, str)}  # videos that are gone
        if not done:
            return
        stored = {}
        if store.exists():
            with store.open("rb") as file:
                stored = {entry["source"]: entry["totals"] for entry, _ in read_entries(file, store)}
        if done - stored.keys():
            raise cannot_resume(results, f"{store.name}, which holds the counts so far, is gone or incomplete")
        self._kept = sorted(done)
        for sequence in self._kept:
            self.counts.restore(sequence, stored[sequence])

    def begin(self) -> None:
        if self._store:
            write_atomic(self._store, b"".join(map(self._line, self._kept)))

    def add(self, result: Result) -> None:
        """Take a result before it is written."""
        sequence = sequence_of(result)
        if self._sequence is not None and (sequence != self._sequence or getattr(result, "frame", None) == 0):
            self._store_sequence()
        if isinstance(result, Detections):
            self._sequence = sequence
        self.counts.add(result)

    def finish(self) -> None:
        """Write the totals, after the last result."""
        self._store_sequence()
        if self._path is None:
            return
        text = (json.dumps(self.counts.to_dict(), indent=2) + "\n").encode()
        if is_regular(self._path):
            write_atomic(self._path, text)
            ownership.record_written(self._path)
        else:
            with naming(self._path), self._path.open("ab") as stream:
                stream.write(text)

    def _store_sequence(self) -> None:
        if self._store and self._sequence is not None and not is_live(self._sequence):
            with naming(self._store), self._store.open("ab") as file:
                file.write(self._line(self._sequence))
        self._sequence = None

    def _line(self, sequence: str) -> bytes:
        return json_line({"source": sequence, "totals": self.counts.of(sequence)})
