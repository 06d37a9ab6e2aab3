"""Which files in a folder of drawings a job may replace, and noting those that it has drawn."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipeline.files import identity, sha256
from pipeline.outputs.folders import InputNames, source_of
from pipeline.outputs.owned import OutputFolder
from pipeline.ownership import Entry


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

    def note_picture(self, source: str, content: bytes) -> None:
        """Note the hash of a picture that has been saved. Any thread may call this. Videos get theirs on `close`."""
        name = self._pending.get(source)
        if name is not None:
            self._log.add([Entry.for_content(name, content, self._origins(source))])
            self._pending.pop(source, None)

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
            self._log.add([Entry(name, os.path.getsize(path), sha256(path), self._origins(source))])  # noqa: PTH202
