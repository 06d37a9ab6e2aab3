"""Video files: several decode at once and share batches, and their results come out file after file."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from threading import Semaphore, Thread

import numpy as np

from pipeline.images.pictures import Frame
from pipeline.results import Failure, Result
from pipeline.video.reader import Reader
from pipeline.video.spool import Spool

BATCH_BYTES = 128 << 20  # a batch of large frames ends early, so that those in flight stay within a gigabyte
MAX_LEAD = 64  # files begun since the oldest one that is still decoding; each may hold a temporary file open
CHUNKS_AHEAD = 4  # for each decoder


@dataclass(eq=False)
class _File:
    index: int
    room: Semaphore = field(default_factory=lambda: Semaphore(CHUNKS_AHEAD))
    spool: Spool = field(default_factory=Spool)
    finished: bool = False  # all its results have come back


def _bytes(item: Frame | Failure) -> int:
    if isinstance(item, Failure):
        return 0
    pixels = item.pixels
    return pixels.nbytes if isinstance(pixels, np.ndarray) else pixels.row_stride * pixels.height * 3 // 2


class Recordings:
    """`batches` feeds the detector, and `in_order` sorts what it gives back. They may run in different threads."""

    live = False

    def __init__(self, sources: Iterable[str], reader: Reader, at_once: int) -> None:
        self._sources, self._reader, self._at_once = iter(sources), reader, at_once
        self._begun = 0
        self._decoding: dict[_File, Thread] = {}
        self._decoded: SimpleQueue = SimpleQueue()  # (file, a chunk | None at its end | an exception)
        self._unreported: deque[_File] = deque()
        self._sent: deque[tuple[_File, bool]] = deque()  # each item's file; with True, the end of that file

    def _decode(self, file: _File, source: str) -> None:
        try:
            with closing(self._reader.read(source)) as chunks:
                for chunk in chunks:
                    file.room.acquire()
                    if self._reader.stop.is_set():
                        break
                    self._decoded.put((file, chunk))
            self._decoded.put((file, None))
        except BaseException as error:
            self._decoded.put((file, error))

    def _begin_more(self) -> None:
        oldest = next((file.index for file in self._decoding), self._begun)
        room = min(self._at_once - len(self._decoding), oldest + MAX_LEAD - self._begun)
        for source in islice(self._sources, room):
            file = _File(self._begun)
            self._begun += 1
            self._unreported.append(file)
            thread = Thread(target=self._decode, args=(file, source), name="pipeline-video", daemon=True)
            thread.start()
            self._decoding[file] = thread

    def batches(self, size: int) -> Iterator[list[Frame | Failure]]:
        batch: list[Frame | Failure] = []
        weight = 0
        self._begin_more()
        while self._decoding:
            file, chunk = self._decoded.get()
            if self._reader.stop.is_set():
                return
            if isinstance(chunk, BaseException):
                raise chunk
            if chunk is None:
                self._decoding.pop(file).join()
                self._sent.append((file, True))
                self._begin_more()
                continue
            file.room.release()
            each = _bytes(chunk[0])
            for item in chunk:
                self._sent.append((file, False))
                batch.append(item)
                weight += each
                if len(batch) == size or weight >= BATCH_BYTES:
                    yield batch
                    batch, weight = [], 0
        if batch:
            yield batch

    def in_order(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            file, ended = self._sent.popleft()
            while ended:
                yield from self._finish(file)
                file, ended = self._sent.popleft()
            if file is self._unreported[0]:
                yield result
            else:
                file.spool.add(result)
        while self._sent:
            yield from self._finish(self._sent.popleft()[0])

    def _finish(self, file: _File) -> Iterator[Result]:
        file.finished = True
        while self._unreported and self._unreported[0].finished:
            self._unreported.popleft()
            if self._unreported:
                yield from self._unreported[0].spool.drain()

    def close(self) -> None:
        self._reader.stop.set()
        for file, thread in list(self._decoding.items()):
            file.room.release()
            thread.join(5)  # only a read that hangs, as from a silent pipe, takes so long
        for file in self._unreported:
            file.spool.close()
