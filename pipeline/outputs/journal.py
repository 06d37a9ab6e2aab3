"""The hidden file beside a job's results from which the job is resumed.

Its first line describes the job. JSON Lines results say by themselves what is done. For the other formats, the journal
goes on with a line for each result that says where the results file then ended.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pipeline.errors import PipelineError, option
from pipeline.outputs.records import json_line

FORMAT = 2


class Header(NamedTuple):
    """The first line of a journal."""

    job: dict[str, Any]  # all that shapes the records, and whether the job has live sources
    started: float | None  # seconds since the epoch; None in format 1
    size: int  # of the line


class Step(NamedTuple):
    """One result that has reached the disk."""

    source: str
    frame: int | None
    error: str | None
    truncated: bool
    end: int  # the size of the results file after it
    journal_end: int  # and of the journal
    note: Any = None  # what the format wants to remember of it


def journal_path(results: Path) -> Path:
    return results.with_name(f".{results.name}.resume")


def header_line(job: dict[str, Any], started: float) -> bytes:
    return json_line({"format": FORMAT, "job": job, "started": started})


def step_line(source: str | None, frame: int | None, error: str | None, truncated: bool, end: int, note: Any) -> bytes:
    if error is not None:
        return json_line({"source": source, "error": error, "end": end})
    fields = {"source": source, "frame": frame, "end": end}
    if truncated:
        fields["truncated"] = True
    if note is not None:
        fields["note"] = note
    return json_line(fields)


def read_header(results: Path) -> Header | None:
    """The header of the journal for a results file. None if it is missing, damaged or from a later version."""
    try:
        with journal_path(results).open("rb") as file:
            line = file.readline()
    except FileNotFoundError:
        return None
    stored = _parse(line)
    if stored is None or not isinstance(stored.get("job"), dict):
        return None
    if stored.get("format") == 1:  # which named the options as flags
        job = {key.removeprefix("--").replace("-", "_"): value for key, value in stored["job"].items()}
        return Header({"live": False} | job, None, len(line))
    if stored.get("format") == FORMAT and isinstance(stored.get("started"), float):
        return Header(stored["job"], stored["started"], len(line))
    return None


def read_steps(results: Path, header: Header, lists_every_result: bool) -> Iterator[Step]:
    """The results that are whole, both in the results file and in the journal."""
    if lists_every_result:
        with results.open("rb") as file:
            for entry, end in read_entries(file, results):
                yield _step(entry, end, header.size)
        return
    size = results.stat().st_size
    with journal_path(results).open("rb") as file:
        file.seek(header.size)
        previous_end = 0
        for entry, journal_end in read_entries(file, journal_path(results)):
            stored_end = entry.get("end")
            if not isinstance(stored_end, int) or not previous_end <= stored_end <= size:
                return
            previous_end = stored_end
            yield _step(entry, stored_end, journal_end)


def cannot_resume(results: Path, cause: str) -> PipelineError:
    afresh = f"To start afresh, give {option('overwrite', True)} in place of {option('resume', True)}"
    return PipelineError(f"cannot resume {results}: {cause}. {afresh}.")


def _step(entry: dict[str, Any], end: int, journal_end: int) -> Step:
    frame = entry.get("frame")
    error = entry.get("error")
    return Step(
        source=entry["source"],
        frame=frame if isinstance(frame, int) else None,
        error=str(error) if error else None,
        truncated=bool(entry.get("truncated")),
        end=end,
        journal_end=journal_end,
        note=entry.get("note"),
    )


def read_entries(file: BinaryIO, path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line, and where it ends. Only the last may be torn."""
    end = file.tell()
    for line in file:
        entry = _parse(line)
        if entry is None or not isinstance(entry.get("source"), str):
            if file.read(1):
                raise cannot_resume(path, f"it is damaged after byte {end}. Cut it there")
            return
        end += len(line)
        yield entry, end


def _parse(line: bytes) -> dict[str, Any] | None:
    if not line.endswith(b"\n"):
        return None
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
