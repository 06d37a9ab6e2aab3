"""Results that wait for their turn, on disk."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import IO

from pipeline.results import Result

BLOCK = 64  # results pickled together, which stores the class names once for them all


class Spool:
    """A first-in, first-out queue in a temporary file.

    The file has no name, so nobody else can write what is unpickled, and it never lingers.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._blocks = 0
        self._recent: list[Result] = []

    def add(self, result: Result) -> None:
        self._recent.append(result)
        if len(self._recent) == BLOCK:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            pickle.dump(self._recent, self._file, protocol=4)  # 5 takes longer over small arrays
            self._blocks += 1
            self._recent = []

    def drain(self) -> Iterator[Result]:
        """Everything added so far. Nothing may be added afterwards."""
        if self._file is not None:
            self._file.seek(0)
            for _ in range(self._blocks):
                yield from pickle.load(self._file)
        yield from self._recent
        self.close()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
        self._recent = []
