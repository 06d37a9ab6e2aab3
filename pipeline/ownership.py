"""Which files this program wrote, and so may replace.

Every command follows one rule: replace only what we wrote and nobody has changed, anything else only with `overwrite`,
and an input never. Call `check_replaceable` before the work and `record_written` after it.

Each folder of outputs has a hidden manifest. It is a log of JSON lines in which the last entry for a name counts, so
writers only append, and a crash tears one line at most. Files are known by size and hash, which a copy of the folder
keeps. Whatever goes wrong with a manifest makes a file somebody else's, never ours.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pipeline.errors import PipelineError, naming, option
from pipeline.files import identity, is_regular, lock, sha256, write_atomic
from pipeline.text import to_json

MANIFEST = ".pipeline-outputs"
LINK = "link"  # in place of a hash. A link holds no data, so it stays ours for as long as it is a link

log = logging.getLogger("pipeline")
_HEADER = b'{"format":2}'
_FORMAT_1_HEADER = b"format 1"  # followed by names, with a NUL before each
_GONE = -1  # the size in an entry that takes a name off the list


class Entry(NamedTuple):
    """What a manifest says of one file. Without a hash it only says that a job set out to write it."""

    name: str  # the path below the manifest's folder
    size: int = 0
    sha256: str | None = None
    origins: tuple[str, ...] = ()  # the input that the file was made from, under each path that it is known by

    @classmethod
    def for_content(cls, name: str, content: bytes, origins: tuple[str, ...]) -> "Entry":
        """The entry of a file whose bytes are at hand."""
        return cls(name, len(content), hashlib.sha256(content).hexdigest(), origins)

    def matches(self, path: str | Path) -> bool:
        """Whether the file at `path` is still the one that was written."""
        try:
            size = os.path.getsize(path)  # noqa: PTH202
            return self.sha256 is not None and size == self.size and sha256(path) == self.sha256
        except OSError:
            return False

    def may_match(self, path: str) -> bool:
        """As `matches`, but by the size alone, and true for a link and where there is no hash."""
        if self.sha256 in (None, LINK):
            return True
        try:
            return os.path.getsize(path) == self.size  # noqa: PTH202
        except OSError:
            return False


def check_replaceable(
    path: str | Path,
    *,
    overwrite: bool,
    inputs: Iterable[str | os.PathLike[str]] = (),
    is_ours: Callable[[Path], bool] | None = None,
) -> None:
    """Refuse to write to `path` if somebody's file would be lost. Changes nothing.

    A missing or empty file passes, and so does a device or a pipe.

    Args:
        path: the file that is about to be written.
        overwrite: also accept a file that we did not write, or that has been changed since.
        inputs: the files that the command reads. They are never replaced, under any name or link.
        is_ours: vouches for an existing file that the manifest has no hash of.

    Raises:
        PipelineError: the file has to stay, is a folder, or lies where nothing can be written.
    """
    path = Path(path)
    if path.is_dir():
        raise PipelineError(f"{path} is a folder. Name a file.")
    if not is_regular(path):
        return
    _check_writable(path)
    if not path.exists():
        return
    check_not_input(path, inputs)
    if overwrite or path.stat().st_size == 0:
        return
    entry = read_manifest(path.parent).get(path.name)
    if entry is not None and entry.sha256 is not None:
        if not entry.matches(path):
            raise refusal(path, entry)
    elif is_ours is None or not is_ours(path):
        raise refusal(path, entry)


def _check_writable(path: Path) -> None:
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not folder.is_dir():
        raise PipelineError(f"cannot write {path}: {folder} is a file. Name another place.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PipelineError(f"cannot write {path}: {folder} is read-only. Name another place.")


def check_not_input(path: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise a `PipelineError` if `path` is one of `inputs`, under any name or link."""
    target = identity(path)
    if target is None:
        return
    for source in inputs:
        if identity(source) == target:
            raise PipelineError(f"writing {path} would overwrite the input {os.fspath(source)}. Name another file.")


def refusal(path: str | Path, entry: Entry | None) -> PipelineError:
    """The error for a file that does not match its entry in the manifest, or has none."""
    if entry is None:
        cause = "exists, and there is no record that this program wrote it"
    elif entry.sha256 is None:
        cause = "has no checksum on record, so it may have been changed since this program wrote it"
    else:
        cause = "has been changed since this program wrote it"
    return PipelineError(f"{path} {cause}. Write to another place, or replace it with {option('overwrite', True)}.")


def record_written(path: str | Path) -> None:
    """Note that the finished file at `path` is ours. Devices and pipes are passed over."""
    path = Path(path)
    if not is_regular(path):
        return
    try:
        entry = Entry(path.name, path.stat().st_size, sha256(path))
        with ManifestWriter(path.parent) as manifest:
            manifest.add([entry])
    except OSError as error:  # the file itself is good, so this is no reason to fail
        message = "warning: cannot note %s in %s (%s), so replacing it will need %s"
        log.warning(message, path, MANIFEST, error.strerror, option("overwrite", True))


def forget_written(path: Path) -> None:
    """Take a file off its folder's list, because it is about to change or has been deleted."""
    if path.name in read_manifest(path.parent):
        with suppress(PermissionError), ManifestWriter(path.parent) as manifest:  # a stale hash only protects the file
            manifest.forget([path.name])


def read_manifest(folder: str | Path) -> dict[str, Entry]:
    """The current entries of a folder's manifest, by name. A missing or unreadable manifest has none."""
    try:
        return _parse(Path(folder, MANIFEST).read_bytes())
    except OSError:
        return {}


class ManifestWriter:
    """Appends to the manifest of a folder that exists. Any number of processes may do so at once."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / MANIFEST
        self._file = self._open()

    def add(self, entries: Iterable[Entry]) -> None:
        """Append entries, which are with the operating system when this returns."""
        lines = _lines(entries)
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
        except OSError:
            with naming(self._path):
                raise

    def forget(self, names: Iterable[str]) -> None:
        """Take names off the list."""
        self.add(Entry(name, _GONE) for name in names)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "ManifestWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> BinaryIO:
        """Open the log under a shared lock. A writer that finds itself alone first converts or compacts it."""
        attempts = 0
        while True:
            attempts += 1
            file = self._path.open("a+b", buffering=0)
            try:
                # A manifest that was spoiled while another job holds it open would never be found alone.
                alone = lock(file, wait=False) or attempts > 1000
                if alone and self._is_current(file):
                    self._compact(file)
                lock(file, shared=True)
                file.seek(0)
                if self._is_current(file) and file.read(len(_HEADER)) == _HEADER:
                    return file
            except BaseException:
                file.close()
                raise
            file.close()

    def _is_current(self, file: BinaryIO) -> bool:
        """Whether no compaction has replaced the file since it was opened."""
        return identity(file.fileno()) == identity(self._path)

    def _compact(self, file: BinaryIO) -> None:
        file.seek(0)
        data = file.read()
        entries = _parse(data)
        if not data.startswith(_HEADER) or data.count(b"\n") > 2 * len(entries) + 16:
            write_atomic(self._path, _HEADER + _lines(entries.values()))


def _lines(entries: Iterable[Entry]) -> bytes:
    """A newline comes before each entry, so that a torn line cannot spoil the next."""
    return b"".join([b"\n" + to_json(tuple(entry)) for entry in entries])


def _parse(data: bytes) -> dict[str, Entry]:
    if data.startswith(_FORMAT_1_HEADER + b"\0"):
        names = map(os.fsdecode, data.split(b"\0")[1:])
        return {name: Entry(name) for name in names}
    header, *lines = data.split(b"\n")
    entries: dict[str, Entry] = {}
    if header != _HEADER:
        return entries
    for line in lines:
        with suppress(ValueError, TypeError, RecursionError):  # torn by a crash
            name, size, digest, origins = json.loads(line)
            if size == _GONE:
                entries.pop(name, None)
            elif isinstance(name, str) and _stays_inside(name):
                entries[name] = Entry(name, size, digest, tuple(map(str, origins)))
    return entries


def _stays_inside(name: str) -> bool:
    """A manifest may come with a downloaded dataset, and has no say over files outside its folder."""
    return not name.startswith("/") and "/../" not in f"/{name}/"
