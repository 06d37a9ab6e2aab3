"""The rule of `ownership` for folders of labels, crops and drawings, which may hold 100,000 files.

The manifest also says which input each file was made from, so that the output of day1/a.jpg is not lost to day2/a.jpg.
"""

# ruff: noqa: PTH100, PTH103, PTH108, PTH112, PTH113, PTH114, PTH118, PTH120, PTH208, PTH211
# Paths stay strings: pathlib would take longer than the file system does.

import filecmp
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import PipelineError, option
from pipeline.files import identity, write_whole
from pipeline.outputs.folders import InputNames, path_from
from pipeline.ownership import LINK, Entry, ManifestWriter, read_manifest, refusal
from pipeline.text import printable
from pipeline.video import is_live

log = logging.getLogger("pipeline")

Entries = Mapping[str, Entry]  # by name


class Link(NamedTuple):
    """The content of a file that is only a symbolic link."""

    target: str  # absolute, or from the link's folder

    def followed_from(self, path: str) -> str:
        """Where the link leads if it lies at `path`."""
        return os.path.join(os.path.dirname(path), self.target)


class OutputFolder:
    """A folder with a file for each input. Nothing in it changes before `open`."""

    _replaces_links = False  # drawings must not take the place of a dataset's images

    def __init__(self, path: Path, inputs: InputNames, overwrite: bool, entries: Entries | None = None) -> None:
        """`entries` are those of the folder's manifest, if that has been read already."""
        if path.exists() and not path.is_dir():
            raise PipelineError(f"{path} is a file, and a folder is needed there. Name another.")
        self.path = path
        self._prefix = os.path.join(path, "")
        self._inputs = inputs
        self._overwrite = overwrite
        self._entries = read_manifest(path) if entries is None else entries  # as the job found them
        self._manifest: ManifestWriter | None = None
        self._input_folders: dict[str, tuple[str, str]] = {}  # a cache for `_origins`

    def open(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._manifest = ManifestWriter(self.path)

    def close(self) -> None:
        if self._manifest:
            self._manifest.close()

    def check(self, name: str, source: str | None = None, *, needs_hash: bool = True) -> bool:
        """Refuse the job if the file `name` may not be replaced by an output for `source`. Returns whether it exists.

        Without `needs_hash`, a file that the manifest lists by name alone passes.
        """
        path = self._prefix + name
        if not os.path.lexists(path):
            return False
        entry = self._entries.get(name)
        if entry and entry.sha256 == LINK and os.path.islink(path) and self._replaces_links:
            return True
        if os.path.isdir(path):
            raise PipelineError(f"{path} is a folder, and a file is to be written there. Write to another place.")
        if identity(path) in self._input_identities:
            raise PipelineError(f"writing to {self.path} would overwrite the input {path}. Name another folder.")
        if self._overwrite:
            return True
        if entry is None or ((needs_hash or entry.sha256) and not entry.matches(path)):
            raise refusal(path, entry)
        if source is not None and entry.origins and not set(entry.origins) & set(self._origins(source)):
            raise PipelineError(
                f"{path} was made from {entry.origins[0]}, not from {source}. Write to another folder, name both "
                f"inputs' folders in one job, or replace it with {option('overwrite', True)}."
            )
        return True

    @cached_property
    def _input_identities(self) -> set[tuple[int, int] | None]:
        return set(map(identity, self._inputs.paths)) - {None}

    def _origins(self, source: str) -> tuple[str, ...]:
        """An input's absolute path, and its path from this folder. One of them survives most moves and copies."""
        if is_live(source):
            return (source,)
        folder, separator, name = source.rpartition(os.sep)
        folder += separator
        if folder not in self._input_folders:
            absolute = os.path.abspath(folder)
            relative = path_from(self.path, absolute)
            self._input_folders[folder] = os.path.join(absolute, ""), os.path.join(relative, "")
        absolute, relative = self._input_folders[folder]
        return absolute + name, relative + name

    @property
    def _log(self) -> ManifestWriter:
        assert self._manifest is not None, "the folder is not open"
        return self._manifest


class FileSets(OutputFolder):
    """A folder in which each input has any number of small files, such as the labels or the crops of its frames.

    Each file is listed with its hash before it appears, so even `kill -9` leaves none that we cannot tell. Whether it
    may be replaced is asked twice: before the job, and again at the last moment, since people edit while jobs run.
    """

    _replaces_links = True

    def __init__(self, path: Path, inputs: InputNames, overwrite: bool, entries: Entries | None = None) -> None:
        super().__init__(path, inputs, overwrite, entries)
        self._earlier: dict[str, list[str]] = {}  # by source: files that go once it has a new result

    def for_other_kind(self) -> "FileSets":
        """The same folder, for files that are replaced independently of these, such as the images beside labels."""
        return FileSets(self.path, self._inputs, self._overwrite, self._entries)

    def claim(self, source: str, files: Mapping[str, Link | None], is_of_kind: Callable[[Entry], bool]) -> None:
        """Find the files that an input's new ones replace, and refuse the job if one of them has to stay.

        Args:
            files: those that the input may get, with the link that each will be, if any.
            is_of_kind: tells which of the input's other files are earlier forms of those. A file has another name once
                a namesake joins its input, or the job starts from another folder.
        """
        earlier = {name for name, link in files.items() if not self._is_copy(name, link) and self.check(name, source)}
        for entry in self._by_origin.get(self._origins(source)[0], ()):
            if entry.name in earlier or not is_of_kind(entry) or self._is_target(entry.name, files.get(entry.name)):
                continue
            if self.is_unchanged(entry.name):
                earlier.add(entry.name)
        if earlier:
            self._earlier[source] = sorted(earlier)

    def keep_for_owners(self, owners: Mapping[str, str]) -> None:
        """See that the new file of one input does not go as the old file of another. `owners` has sources by name."""
        for source, names in self._earlier.items():
            names[:] = [name for name in names if owners.get(name, source) == source]

    def frame_files(self, folder_name: str, suffix: str) -> list[str]:
        """The numbered files that are in the folder of a video's frames now."""
        folder = self._prefix + folder_name
        if not os.path.lexists(folder):
            return []
        if not os.path.isdir(folder):
            raise PipelineError(f"{folder} is a file, and a video's frames need a folder there. Name another place.")
        names = (name for name in os.listdir(folder) if name.endswith(suffix) and name[: -len(suffix)].isdecimal())
        return [f"{folder_name}/{name}" for name in sorted(names)]

    def add(self, source: str, files: Mapping[str, bytes | Link]) -> None:
        """Write files of an input. The first call takes away all its earlier ones, even if it brings none."""
        for name in self._earlier.pop(source, ()):
            if isinstance(files.get(name), bytes):
                continue  # it is replaced in one step, and only if it differs
            if self._overwrite or self.is_unchanged(name):
                self.remove(name)
                if name not in files:
                    self._log.forget([name])
        for name, content in files.items():
            self.write(name, content, self._origins(source))

    def write(self, name: str, content: bytes | Link, origins: tuple[str, ...] = ()) -> None:
        """Write a file, which appears whole or not at all. One that somebody has made or changed meanwhile stays."""
        path = self._prefix + name
        if isinstance(content, Link):
            entry = Entry(name, 0, LINK, origins)
        else:
            entry = Entry.for_content(name, content, origins)
        if os.access(path, os.F_OK):
            if self._is_copy(name, content) if isinstance(content, Link) else entry.matches(path):
                self._log.add([entry])
                return
            if not (self._overwrite or self.is_unchanged(name)):
                log.warning("warning: %s was edited while the job ran, so it stays as it is", printable(path))
                return
        self._log.add([entry])
        try:
            try:
                self._place(path, content)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._place(path, content)
        except OSError as error:
            error.filename = path
            raise

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._prefix + name)

    def _place(self, path: str, content: bytes | Link) -> None:
        if isinstance(content, Link):
            try:
                os.symlink(content.target, path)
                return
            except FileExistsError:
                os.unlink(path)
                self._place(path, content)
                return
            except FileNotFoundError:
                raise
            except OSError:  # Windows without the privilege, and FAT, have no links
                content = Path(content.followed_from(path)).read_bytes()
        write_whole(path, content)

    def is_unchanged(self, name: str) -> bool:
        """Whether a file is as an earlier job left it."""
        entry = self._entries.get(name)
        if entry is None:
            return False
        if entry.sha256 == LINK:
            return os.path.islink(self._prefix + name)
        return entry.matches(self._prefix + name)

    def _is_target(self, name: str, link: Link | None) -> bool:
        """Whether a name leads to the link's file already. It has to stay, since the link may lead through it."""
        if link is None:
            return False
        path = self._prefix + name
        current = identity(path)
        return current is not None and current == identity(link.followed_from(path))

    def _is_copy(self, name: str, link: Link | None) -> bool:
        """Whether a file has what the link would lead to, as in a folder that came out of a zip file."""
        path = self._prefix + name
        if link is None or not os.path.isfile(path):
            return False
        target = link.followed_from(path)
        return self._is_target(name, link) or (os.path.isfile(target) and filecmp.cmp(path, target, shallow=False))

    @cached_property
    def _by_origin(self) -> dict[str, list[Entry]]:
        entries = defaultdict(list)
        for entry in self._entries.values():
            if entry.origins:
                entries[entry.origins[0]].append(entry)
        return entries
