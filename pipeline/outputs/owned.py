"""The rule of `ownership` for folders of labels and drawings, which may hold 100,000 files.

The manifest also says which input each file was made from, so that the output of day1/a.jpg is not lost to day2/a.jpg.
"""

# ruff: noqa: PTH100, PTH103, PTH105, PTH108, PTH110, PTH112, PTH118, PTH120, PTH202, PTH208
# Paths stay strings: pathlib would take longer than the file system does.

import hashlib
import os
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pipeline.errors import PipelineError, option
from pipeline.files import identity, sha256
from pipeline.outputs.folders import InputNames, source_of
from pipeline.ownership import Entry, ManifestWriter, read_manifest, refusal
from pipeline.results import Detections, Result
from pipeline.video import is_live, is_video


class OutputFolder:
    """A folder with a file for each input. Nothing in it changes before `open`."""

    def __init__(self, path: Path, inputs: InputNames, overwrite: bool) -> None:
        if path.exists() and not path.is_dir():
            raise PipelineError(f"{path} is a file, and a folder is needed there. Name another.")
        self.path = path
        self._prefix = os.path.join(path, "")
        self._inputs = inputs
        self._overwrite = overwrite
        self._entries = read_manifest(path)  # as the job found them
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
        if os.path.isdir(path):
            raise PipelineError(f"{path} is a folder, and a file is to be written there. Write to another place.")
        if identity(path) in self._input_identities:
            raise PipelineError(f"writing to {self.path} would overwrite the input {path}. Name another folder.")
        if self._overwrite:
            return True
        entry = self._entries.get(name)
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
            relative = os.path.relpath(absolute, self.path)
            self._input_folders[folder] = os.path.join(absolute, ""), os.path.join(relative, "")
        absolute, relative = self._input_folders[folder]
        return absolute + name, relative + name

    @property
    def _log(self) -> ManifestWriter:
        assert self._manifest is not None, "the folder is not open"
        return self._manifest


class LabelFolder(OutputFolder):
    """Each label is listed with its hash before it appears, so even `kill -9` leaves none that we cannot tell."""

    def __init__(self, path: Path, inputs: InputNames, overwrite: bool) -> None:
        super().__init__(path, inputs, overwrite)
        self._earlier: dict[str, list[str]] = {}  # by source: labels that go once it has a new result
        self._unproven: set[str] = set()  # of a resumed job that kept no hashes: ours if they come out the same again
        self._draft_name = f".{os.getpid()}.part"

    def check_labels(self, names: dict[str, str], inputs: Iterable[str], resumed: bool) -> None:
        """Find the labels that those of `inputs` will replace, and refuse the job if one of them has to stay.

        `names` gives, by source, the label of an image or the folder for a video's labels.
        """
        if not self.path.exists():
            return
        by_origin = defaultdict(list)
        for entry in self._entries.values():
            if entry.origins and entry.name.endswith(".txt"):
                by_origin[entry.origins[0]].append(entry)
        for source in map(source_of, inputs):
            name = names[source]
            labels = self._frame_labels(name) if is_video(source) else [name]
            listed = self._entries.get(name)
            if resumed and listed and listed.sha256 is None and not self._overwrite:
                unproven = {label for label in labels if label == name or label not in self._entries}
                self._unproven |= unproven
                labels = [label for label in labels if label not in unproven]
            earlier = {label for label in labels if self.check(label, source)}
            # An input's label has another name once a namesake joins it, or the job starts from another folder.
            for entry in by_origin.get(self._origins(source)[0], ()):
                if entry.name not in earlier and entry.matches(self._prefix + entry.name):
                    earlier.add(entry.name)
            if earlier:
                self._earlier[source] = sorted(earlier)
        # The new label of one input must not go as the old label of another.
        owners = {name: source for source, name in names.items()}
        for source, labels in self._earlier.items():
            labels[:] = [label for label in labels if owners.get(label, source) == source]

    def label_that_stays(self) -> str | None:
        """One of our earlier labels that this job does not replace, if there is any."""
        replaced = {name for names in self._earlier.values() for name in names}
        for entry in self._entries.values():
            is_label = entry.origins and entry.name.endswith(".txt")
            if is_label and entry.name not in replaced and os.path.exists(self._prefix + entry.name):
                return entry.name
        return None

    def write_label(self, name: str, data: bytes, source: str) -> None:
        """Write a label. The first one of an input takes the place of all its earlier ones."""
        for earlier in self._earlier.pop(source, ()):
            self.remove(earlier)
            if earlier != name:
                self._log.forget([earlier])
        if name in self._unproven:
            path = self.path / name
            if path.exists() and path.read_bytes() != data:
                raise refusal(path, Entry(name))
        self.write(name, data, self._origins(source))

    def write(self, name: str, data: bytes, origins: tuple[str, ...] = ()) -> None:
        """Write a small file, which appears whole or not at all."""
        self._log.add([Entry(name, len(data), hashlib.sha256(data).hexdigest(), origins)])
        path = self._prefix + name
        draft = path[: path.rfind(os.sep) + 1] + self._draft_name
        try:
            try:
                _write_file(draft, data)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                _write_file(draft, data)
            os.replace(draft, path)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(draft)
            if isinstance(error, OSError):
                error.filename = path
            raise

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._prefix + name)

    def _frame_labels(self, name: str) -> list[str]:
        """The labels in the folder of a video's frames."""
        folder = self._prefix + name
        if not os.path.lexists(folder):
            return []
        if not os.path.isdir(folder):
            raise PipelineError(f"{folder} is a file, and a video's labels need a folder there. Name another place.")
        labels = (label for label in os.listdir(folder) if label.endswith(".txt") and label[:-4].isdecimal())
        return [f"{name}/{label}" for label in sorted(labels)]


def _write_file(path: str, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


class DrawingFolder(OutputFolder):
    """Drawings are made on other threads, so each is listed by name before the job, and gains its hash afterwards.

    A name alone is enough to replace a drawing: a job that was killed has left no more for its last few.
    """

    def __init__(self, path: Path, inputs: InputNames, overwrite: bool) -> None:
        super().__init__(path, inputs, overwrite)
        self._pending: dict[str, str] = {}  # by source: the drawings that have no hash yet
        self._identities: dict[str, tuple[int, int] | None] = {}  # by name: the files that were there before the job

    def check_drawings(self, names: dict[str, str], inputs: Iterable[str]) -> None:
        """Refuse the job if the drawing of one of `inputs` would replace a file that has to stay."""
        self._pending = {source: names[source] for source in map(source_of, inputs)}
        if not self.path.exists():
            return
        for source, name in self._pending.items():
            if self.check(name, source, needs_hash=False):
                self._identities[name] = identity(self._prefix + name)

    def open(self) -> None:
        super().open()
        self._log.add(Entry(name, origins=self._origins(source)) for source, name in self._pending.items())

    def follow(self, results: Iterable[Result]) -> Generator[Result, None, None]:
        """Pass on results that have been drawn, and note each picture's hash. Videos get theirs on `close`."""
        for result in results:
            if isinstance(result, Detections) and result.frame is None and result.source in self._pending:
                self._note(result.source, self._pending.pop(result.source))
            yield result

    def close(self) -> None:
        """Note what became of the remaining drawings."""
        if self._manifest is None:
            return
        with self._manifest:
            never_ours = []
            for source, name in self._pending.items():
                current = identity(self._prefix + name)
                if current is not None and current != self._identities.get(name):
                    self._note(source, name)
                elif current is not None and name in self._entries:
                    self._log.add([self._entries[name]])
                else:
                    never_ours.append(name)
            self._log.forget(never_ours)

    def _note(self, source: str, name: str) -> None:
        path = self._prefix + name
        with suppress(FileNotFoundError):  # somebody has moved it already
            self._log.add([Entry(name, os.path.getsize(path), sha256(path), self._origins(source))])
