"""Video files: several decode at once and share batches, and their results come out file after file."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import ImageError
from pipeline.images.pictures import Frame
from pipeline.results import Detections, Failure, Result
from pipeline.video.rounds import RoundTracker
from pipeline.video.spool import Spool

BATCH_BYTES = 128 << 20  # a batch of large frames ends early, so that those in flight stay within a gigabyte
MAX_LEAD = 64  # files begun since the oldest one that is still decoding; each may hold a temporary file open
CHUNKS_AHEAD = 4  # for each decoder
MAX_UNTRACKED = 64  # frames of a later file that wait to be tracked in one round with those of others
CLOSE_TIMEOUT = 5.0  # seconds; only a read that hangs, as on a lost network drive, takes so long

# Gives a file's frames a few at a time until the event is set, and raises ImageError if the file is faulty.
ReadFile = Callable[[str, Event], Generator[list[Frame], None, None]]


@dataclass(eq=False)
class _File:
    index: int
    sequence: Any  # as the tracker knows it
    untracked: deque[Detections] = field(default_factory=deque)
    free_chunks: Semaphore = field(default_factory=lambda: Semaphore(CHUNKS_AHEAD))
    spool: Spool = field(default_factory=Spool)
    finished: bool = False  # all its results have come back


class _Sent(NamedTuple):
    """An item that went into a batch, or the end of a file."""

    file: _File
    is_end: bool


def _size_in_bytes(item: Frame | Failure) -> int:
    if isinstance(item, Failure):
        return 0
    if isinstance(item.pixels, np.ndarray):
        return item.pixels.nbytes
    return item.pixels.row_stride * item.pixels.height * 3 // 2


class Recordings:
    """The feed for files. `batches` and `in_order` may run in different threads."""

    live = False

    def __init__(self, paths: Iterable[str], read: ReadFile, at_once: int, tracker: RoundTracker | None) -> None:
        self._paths = iter(paths)
        self._read = read
        self._at_once = at_once
        self._tracker = tracker
        self._stop = Event()
        self._begun = 0
        self._decoding: dict[_File, Thread] = {}
        # From the decoders: a chunk of a file, None at its end, or an unexpected error. `close` sends no file.
        self._decoded: SimpleQueue[tuple[_File | None, Sequence[Frame | Failure] | BaseException | None]]
        self._decoded = SimpleQueue()
        self._unreported: deque[_File] = deque()
        self._sent: deque[_Sent] = deque()

    def _decode(self, file: _File, path: str) -> None:
        try:
            with closing(self._read(path, self._stop)) as chunks:
                for chunk in chunks:
                    file.free_chunks.acquire()
                    if self._stop.is_set():
                        break
                    self._decoded.put((file, chunk))
        except ImageError as error:
            self._decoded.put((file, [Failure(path, str(error))]))
        except BaseException as error:
            self._decoded.put((file, error))
        self._decoded.put((file, None))

    def _begin_more(self) -> None:
        oldest = next((file.index for file in self._decoding), self._begun)
        count = min(self._at_once - len(self._decoding), oldest + MAX_LEAD - self._begun)
        for path in islice(self._paths, count):
            file = _File(self._begun, self._tracker.start_file() if self._tracker else None)
            self._begun += 1
            self._unreported.append(file)
            thread = Thread(target=self._decode, args=(file, path), name="pipeline-video", daemon=True)
            thread.start()
            self._decoding[file] = thread

    def batches(self, size: int) -> Iterator[list[Frame | Failure]]:
        batch: list[Frame | Failure] = []
        batch_bytes = 0
        self._begin_more()
        while self._decoding:
            file, chunk = self._decoded.get()
            if file is None or self._stop.is_set():
                return
            if isinstance(chunk, BaseException):
                raise chunk
            if chunk is None:
                self._decoding.pop(file).join()
                self._sent.append(_Sent(file, is_end=True))
                self._begin_more()
                continue
            file.free_chunks.release()
            item_bytes = _size_in_bytes(chunk[0])
            sent = _Sent(file, is_end=False)
            for item in chunk:
                self._sent.append(sent)
                batch.append(item)
                batch_bytes += item_bytes
                if len(batch) == size or batch_bytes >= BATCH_BYTES:
                    yield batch
                    batch = []
                    batch_bytes = 0
        if batch:
            yield batch

    def in_order(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            sent = self._sent.popleft()
            while sent.is_end:
                yield from self._finish(sent.file)
                sent = self._sent.popleft()
            file = sent.file
            if self._tracker and isinstance(result, Detections):
                file.untracked.append(result)
                yield from self._track(file, leave=0 if file is self._unreported[0] else MAX_UNTRACKED)
            else:
                yield from self._track(file)
                yield from self._report(file, result)
        while self._sent:
            yield from self._finish(self._sent.popleft().file)

    def _track(self, file: _File, leave: int = 0) -> Iterator[Result]:
        """Track all but `leave` of a file's frames, each in a round with the next frame of every other file."""
        while self._tracker and len(file.untracked) > leave:
            files = [other for other in self._unreported if other.untracked]
            frames = [other.untracked.popleft() for other in files]
            tracked = self._tracker.track(frames, [other.sequence for other in files])
            for other, found in zip(files, tracked, strict=True):
                yield from self._report(other, found)

    def _report(self, file: _File, result: Result) -> Iterator[Result]:
        """Yield a result if it is its file's turn, or else keep it until then."""
        if file is self._unreported[0]:
            yield result
        else:
            file.spool.add(result)

    def _finish(self, file: _File) -> Iterator[Result]:
        """Note that a file has all its results, and yield those of later files whose turn has now come."""
        yield from self._track(file)
        file.finished = True
        while self._unreported and self._unreported[0].finished:
            self._unreported.popleft()
            if self._unreported:
                yield from self._unreported[0].spool.drain()

    def close(self) -> None:
        self._stop.set()
        self._decoded.put((None, None))
        for file, thread in list(self._decoding.items()):
            file.free_chunks.release()
            thread.join(CLOSE_TIMEOUT)
        for file in list(self._unreported):
            file.spool.close()
