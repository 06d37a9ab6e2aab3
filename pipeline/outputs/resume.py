"""What a resumed job keeps of its earlier runs, and what it has yet to do. Nothing here changes a file."""

import errno
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline import ownership
from pipeline.errors import option
from pipeline.outputs.folders import source_of
from pipeline.outputs.journal import Header, Step, cannot_resume, journal_path, read_header, read_steps
from pipeline.results import Failure
from pipeline.text import to_json
from pipeline.video import is_video

log = logging.getLogger("pipeline")

# An error that quotes one of these says nothing about the file's content, so it may pass.
_PASSING_ERRORS = (
    *(errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE, errno.ENODEV, errno.ENXIO),
    *(errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ENOTCONN),
    *(errno.ECONNRESET, errno.ECONNABORTED, errno.ECONNREFUSED, errno.EAGAIN, errno.EBUSY, errno.EMFILE, errno.ENFILE),
)
_PASSING_CAUSES = (*map(os.strerror, _PASSING_ERRORS), "memory", "no answer in time", "matches it")
_VIDEO_GONE = f"its results may be unfinished, and it cannot be read now ({os.strerror(errno.ENOENT)}). Put it back"


@dataclass(slots=True)
class Attempt:
    """The results that an earlier run wrote for one input."""

    source: str
    start: int  # where they begin in the results file
    steps: list[Step]  # without the frames in the middle of a video that tell nothing more

    @property
    def end(self) -> int:
        return self.steps[-1].end

    @property
    def error(self) -> str | None:
        return next((step.error for step in self.steps if step.error), None)

    @property
    def has_results(self) -> bool:
        return self.steps[0].error is None

    @property
    def folder(self) -> str | None:
        """The folder of a still image."""
        return _folder(self.source) if self.steps[0].frame is None else None

    def is_continued_by(self, step: Step) -> bool:
        """Whether `step` is a later frame of this video, or the error that ended it."""
        last = self.steps[-1]
        if step.source != self.source or last.frame is None:
            return False
        return step.error is not None or (step.frame is not None and step.frame > last.frame)


@dataclass
class Progress:
    """Where a job stands when it starts."""

    remaining: list[str | Failure]  # the inputs to do
    header: Header | None = None  # of the earlier run's journal, if the job is resumed
    kept: list[Attempt] = field(default_factory=list)
    retried: int = 0  # errors that are dropped, because their cause may have passed
    has_gaps: bool = False  # results are dropped that may come before others that are kept

    @property
    def resumed(self) -> bool:
        return self.header is not None

    def steps(self) -> Iterator[Step]:
        for attempt in self.kept:
            yield from attempt.steps


def recover(
    results: Path,
    job: dict[str, Any],
    inputs: Sequence[str | Failure],
    sources: Sequence[str],
    *,
    head_size: int,
    lists_every_result: bool,
    is_tracked: bool = False,
) -> Progress:
    """Tell from what reached the disk where a job stopped.

    Args:
        results: the job's results file.
        job: its description, which has to be that of the earlier run.
        inputs: all its inputs, as they are now.
        sources: the files, folders and globs that the user named.
        head_size, lists_every_result: as its format has them.
        is_tracked: the images of a folder are one sequence, which is done whole or again.

    Raises:
        PipelineError: the file is another job's, or damaged.
    """
    header = _matching_header(results, job)
    if header is None:
        return Progress(list(inputs))
    attempts = _attempts(read_steps(results, header, lists_every_result), head_size)
    files = {entry for entry in inputs if isinstance(entry, str)}

    last_folder = attempts[-1].folder if attempts else None

    # A video that may be unfinished starts again, so that its records and its drawing are whole.
    lost_videos: list[str | Failure] = []
    if attempts and attempts[-1].steps[-1].frame is not None and not _is_finished(results):
        video = attempts[-1].source
        if video in files and _is_readable(video):
            attempts.pop()
        elif header.started is None:  # format 1 does not say whether a job has finished
            log.warning("warning: cannot read %s any more. Its records are kept, and may be unfinished.", video)
        else:
            lost_videos.append(Failure(video, _VIDEO_GONE))

    started = header.started or results.stat().st_mtime
    unlisted = {entry.source for entry in inputs if isinstance(entry, Failure)}

    def is_worth_retrying(attempt: Attempt) -> bool:
        source = attempt.source
        if attempt.error is None or source in unlisted:
            return False
        may_pass = any(cause in attempt.error for cause in _PASSING_CAUSES)
        if source in files:
            return _is_readable(source) and (may_pass or Path(source).stat().st_ctime > started)
        # A folder or glob that gave an error, and whose files are among the inputs now.
        return may_pass and (source in sources or Path(source).is_dir())

    kept = [attempt for attempt in attempts if not is_worth_retrying(attempt)]
    retried = len(attempts) - len(kept)
    if is_tracked:
        to_do = (entry for entry in _not_done(inputs, kept) if isinstance(entry, str))
        unfinished = {_folder(entry) for entry in to_do if not is_video(entry)}
        if last_folder and not _is_finished(results):
            unfinished.add(last_folder)
        for attempt in kept:
            if attempt.folder in unfinished and attempt.error is None and attempt.source not in files:
                cause = f"tracking has to start its folder again, and {attempt.source} is gone. Put it back"
                raise cannot_resume(results, cause)
        kept = [attempt for attempt in kept if attempt.folder not in unfinished]
    return Progress(lost_videos + _not_done(inputs, kept), header, kept, retried, has_gaps=len(kept) < len(attempts))


def _folder(image: str) -> str:
    return os.path.dirname(image) or os.curdir  # noqa: PTH120


def _matching_header(results: Path, job: dict[str, Any]) -> Header | None:
    """The header of the earlier run, or None if there is nothing to resume."""
    if not results.exists():
        return None
    journal = journal_path(results)
    if not journal.exists() or not journal.stat().st_size:
        if results.stat().st_size:
            raise cannot_resume(results, f"{journal.name}, which describes its job, is gone")
        return None
    header = read_header(results)
    if header is None:
        raise cannot_resume(results, f"{journal.name} is damaged or from another version")
    described = json.loads(to_json(job))
    for key in described | header.job:  # an option that is not used may be left out
        then = header.job.get(key)
        now = described.get(key)
        if then == now:
            continue
        if key in ("model", "list of sources", "live"):
            change = "another model" if key == "model" else "another list of sources"
        elif key == "working folder":
            change = f"the working folder {then}, not {now}"
        elif now is None:
            change = option(key, then)
        elif then is None:
            change = f"no {option(key)}"
        else:
            change = f"{option(key)} {then}, not {now}"
        raise cannot_resume(results, f"it was made with {change}. Use the same options as then")
    return header


def _attempts(steps: Iterable[Step], start: int) -> list[Attempt]:
    """Group results by their input."""
    attempts: list[Attempt] = []
    for step in steps:
        if attempts and attempts[-1].is_continued_by(step):
            own = attempts[-1].steps
            if len(own) > 1 and not own[-1].truncated and own[-1].note is None:
                own.pop()
            own.append(step)
        else:
            attempts.append(Attempt(step.source, start, [step]))
        start = step.end
    return attempts


def _is_finished(results: Path) -> bool:
    """A results file is in its folder's manifest from the end of its job until a job next changes it."""
    entry = ownership.read_manifest(results.parent).get(results.name)
    return entry is not None and entry.sha256 is not None and results.stat().st_size >= entry.size


def _is_readable(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113


def _not_done(inputs: Sequence[str | Failure], attempts: list[Attempt]) -> list[str | Failure]:
    """An input that is named twice has to be done twice."""
    done = Counter(attempt.source for attempt in attempts)
    remaining = []
    for entry in inputs:
        source = source_of(entry) if isinstance(entry, str) else str(entry.source)
        if done[source]:
            done[source] -= 1
        else:
            remaining.append(entry)
    return remaining
