"""A list of inputs, one on each line of a file or of stdin."""

# ruff: noqa: PTH112, PTH117, PTH118, PTH120
# Paths stay strings: pathlib would take longer than the file system does.

import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pipeline import sources
from pipeline.errors import PipelineError, option
from pipeline.outputs.folders import source_of
from pipeline.results import Failure
from pipeline.video import holds_url

STDIN = Path("-")

_LONGEST_LINE = 1 << 15  # letters; no system has longer paths
_QUOTES = "\"'"


class FileList:
    """Yields the entries as they are read, and keeps none. It can be read once.

    Attributes:
        name: for messages.
        latest: the source of the last entry so far. Its result may be the last for a long time.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = "stdin" if path == STDIN else str(path)
        self.latest: str | None = None
        # Where relative paths start: "" for the working folder, and None until a path that exists has told.
        self._start: str | None = None if os.path.dirname(path) else ""
        if path != STDIN and (path.is_dir() or not path.exists()):
            cause = "is a folder. Name it as a source" if path.is_dir() else "does not exist"
            raise PipelineError(f"{option('files_from')} takes a text file with a path on each line. {path} {cause}.")

    def __iter__(self) -> Iterator[str | Failure]:
        # Not `sys.stdin` itself, whose lock a thread that waits for a line would still hold when Python exits.
        file = sys.stdin.fileno() if self._path == STDIN else self._path
        with open(file, encoding="utf-8-sig", errors="surrogateescape", closefd=self._path != STDIN) as lines:
            while line := lines.readline(_LONGEST_LINE):
                if "\0" in line or len(line) == _LONGEST_LINE:
                    raise PipelineError(f"{self.name} is not UTF-8 text with a path on each line. Save it as that.")
                path = _unquoted(line.removesuffix("\n"))
                if path:
                    entry = self._entry(path)
                    self.latest = entry.source if isinstance(entry, Failure) else source_of(entry)
                    yield entry

    def _entry(self, path: str) -> str | Failure:
        if "://" in path or holds_url(path):
            return path
        if self._start != "" and not os.path.isabs(path):
            path = self._located(path)
        if sources.is_plain_image_name(path):
            return path
        if os.path.isdir(path):
            return Failure(path, "it is a folder, and a list names files. List those, or name the folder as a source")
        if not os.path.lexists(path):
            return Failure(path, f"cannot read it: {os.strerror(errno.ENOENT)}")
        return sources.as_file(path)

    def _located(self, path: str) -> str:
        """A relative path starts at the working folder, or else, as in Ultralytics' lists, at the list's."""
        if self._start is None:
            starts = ("", os.path.dirname(self._path))
            self._start = next((start for start in starts if os.path.lexists(os.path.join(start, path))), None)
        if not self._start:
            return path
        return os.path.join(self._start, path.removeprefix("./"))


def _unquoted(line: str) -> str:
    """A line without the spaces and quotes around it, unless a file has just that name."""
    path = line.strip()
    if len(path) > 1 and path[0] in _QUOTES and path[0] == path[-1]:
        path = path[1:-1]
    if path != line and os.path.lexists(line):
        return line
    return path
