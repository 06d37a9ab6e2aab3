"""Where a job stopped, told from what reached the disk.

A hidden file beside the output starts with a line that describes the job. JSON Lines output is its own account of what
is done. For other formats, the hidden file goes on with a line per result that says where the output then ended.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.errors import PipelineError
from pipeline.outputs.records import json_line
from pipeline.results import Failure, Result

FORMAT = 1
_AFRESH = "To start afresh, leave out --resume"


@dataclass
class Progress:
    """What is kept of an earlier run."""

    done: Counter[str] = field(default_factory=Counter)  # how often each source has been dealt with
    failures: list[Failure] = field(default_factory=list)
    output_size: int = 0
    journal_size: int = 0

    def remaining(self, inputs: list[str | Failure]) -> list[str | Failure]:
        done, left = self.done.copy(), []
        for entry in inputs:
            source = entry if isinstance(entry, str) else str(entry.source)
            if done[source]:
                done[source] -= 1
            else:
                left.append(entry)
        return left


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.resume")


def job_line(job: dict[str, Any]) -> bytes:
    return json_line({"format": FORMAT, "job": job})


def journal_line(result: Result, end: int) -> bytes:
    if isinstance(result, Failure):
        return json_line({"source": result.source, "error": result.error, "end": end})
    return json_line({"source": result.source, "frame": result.frame, "end": end})


def recover(output: Path, job: dict[str, Any], own_account: bool) -> Progress:
    """Changes nothing. A video that may be unfinished is not kept, so its records and its drawing are made again."""
    size, journal = output.stat().st_size if output.exists() else 0, journal_path(output)
    if not journal.exists() or not journal.stat().st_size:
        if size:
            raise PipelineError(f"cannot resume {output}: {journal.name}, which describes its job, is gone. {_AFRESH}.")
        return Progress()
    if not output.exists():
        return Progress()
    with journal.open("rb") as lines:
        first = lines.readline()
        _check_job(first, job, output)
        progress = Progress(journal_size=len(first))
        if own_account:
            with output.open("rb") as records:
                _follow(progress, ((entry, end, len(first)) for entry, end in _entries(records, output)))
        else:
            steps = ((entry, entry.get("end"), end) for entry, end in _entries(lines, journal))
            _follow(progress, ((entry, at, end) for entry, at, end in steps if isinstance(at, int) and 0 <= at <= size))
    return progress


def _check_job(line: bytes, job: dict[str, Any], output: Path) -> None:
    stored = _parse(line)
    if stored is None or stored.get("format") != FORMAT or not isinstance(stored.get("job"), dict):
        where = journal_path(output).name
        raise PipelineError(f"cannot resume {output}: {where} is damaged or from another version. {_AFRESH}.")
    for key, now in json.loads(json_line(job)).items():
        if (then := stored["job"].get(key)) != now:
            change = f"another {key}" if key in ("model", "list of sources") else f"{key} {then}, not {now}"
            raise PipelineError(f"cannot resume {output}: it was made with {change}. Repeat its command. {_AFRESH}.")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(line) if line.endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _entries(file: BinaryIO, path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line, and where it ends. Only the last may be torn."""
    end = file.tell()
    for line in file:
        entry = _parse(line)
        if entry is None or not isinstance(entry.get("source"), str):
            if file.read(1):
                raise PipelineError(f"cannot resume: {path} is damaged after byte {end}. Cut it there. {_AFRESH}.")
            return
        end += len(line)
        yield entry, end


def _follow(progress: Progress, steps: Iterator[tuple[dict[str, Any], int, int]]) -> None:
    """Each step is a result, with the sizes of the output and of the journal once it was written."""
    video, sizes = None, (0, 0)
    for entry, *after in steps:
        source, frame, error = entry["source"], entry.get("frame"), entry.get("error")
        if video is not None and (source != video or not (frame or error)):  # so the video was finished
            progress.done[video] += 1
            progress.output_size, progress.journal_size = sizes
        sizes = after[0], after[1]
        video = None if frame is None else source
        if video is None:
            progress.done[source] += 1
            progress.output_size, progress.journal_size = sizes
            if error:
                progress.failures.append(Failure(source, str(error)))
