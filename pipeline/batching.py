"""The one queue that every caller feeds, and the threads that take batches from it.

Nothing waits for a batch to fill while the hardware is idle. Requests share batches because they pile up behind the
batches that are running.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.errors import InternalError, OutOfMemoryError, PipelineError, QueueFullError

Work = TypeVar("Work")

# A batch that is not full starts only when no other is running, or after it has waited this long. Starting it sooner
# makes all batches smaller, and costs more than the overlap gains.
MAX_WAIT_SECONDS = 0.02
# Callers whose batch has ended are woken this many at a time. A whole batch of them would queue for the GIL, and the
# threads that run batches would wait behind them after every step.
WOKEN_AT_ONCE = 2
# No more full-size copies of arrays are taken in while this much of them has yet to be run. Room for a number of
# images is no bound on its own, since one picture may take 750 MB.
MAX_COPIED_BYTES = 1_500_000_000


class QueueStats(NamedTuple):
    waiting: int  # images that no batch has taken yet
    capacity: int  # the most that may be waiting
    batches: int  # run so far
    images: int  # in those batches


class _BlockedCaller:
    """A thread that waits for its result. Once woken, it wakes the next of its batch."""

    def __init__(self) -> None:
        self.result: Any = None
        self.others: deque[_BlockedCaller] = deque()  # of its batch, that have their results and are still asleep
        self._has_left = False
        self._sleep = threading.Lock()
        self._sleep.acquire()

    def wait(self) -> Any:
        try:
            self._sleep.acquire()
        finally:
            self._has_left = True  # also by an interrupt, which must not leave the others asleep
            self.wake_one(self.others)
        return self.result

    @staticmethod
    def wake_one(callers: "deque[_BlockedCaller]") -> None:
        with suppress(IndexError):
            caller = callers.popleft()
            while caller._has_left:
                caller = callers.popleft()
            caller._sleep.release()


@dataclass(slots=True)
class _Waiting(Generic[Work]):
    work: Work
    size: int
    receiver: Future | _BlockedCaller
    arrival: float
    copied_bytes: int


class BatchQueue(Generic[Work]):
    """Runs pieces of work in batches, first come first served. A piece is never split.

    Args:
        run_batch: takes pieces of work, and whether nothing else is running or waiting. Gives each piece's result, or
            an exception to raise in its place.
        full: the images from which a batch runs at its best rate.
        most: the images that a batch may hold.
        workers: batches that may run side by side.
    """

    def __init__(
        self, run_batch: Callable[[list[Work], bool], list[Any]], *, full: int, most: int, workers: int
    ) -> None:
        self.capacity = max(2 * most * workers, 64)  # waiting images, beyond which `submit` blocks
        self._run_batch = run_batch
        self._full = full
        self._most = most
        self._worker_count = workers
        self._workers: list[threading.Thread] = []
        self._waiting: deque[_Waiting[Work]] = deque()
        self._waiting_images = 0
        self._copied_bytes = 0  # of the pieces that are waiting or running
        self._running = 0  # batches
        self._batches_run = 0
        self._images_run = 0
        self._closed = False
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._work_arrived = threading.Condition(self._lock)
        self._room_made = threading.Condition(self._lock)
        self._went_idle = threading.Condition(self._lock)

    def submit(self, work: Work, size: int, block: bool = True, copied_bytes: int = 0) -> Future:
        """Queue a piece of work of `size` images. If the queue is full, wait, or without `block` raise.

        `copied_bytes` is the memory that only this piece keeps alive.
        """
        self.check_open()
        future: Future = Future()
        with self._lock:
            self._append(work, size, future, block, copied_bytes)
        return future

    def call(self, work: Work, size: int) -> Any:
        """Do a piece of work and return its result. If the queue is idle it runs on this thread, which is quickest."""
        self.check_open()
        caller = None
        with self._lock:
            self.check_open()
            alone = not self._running and not self._waiting
            if alone or self._on_worker():
                self._running += 1
            else:
                caller = _BlockedCaller()
                self._append(work, size, caller, block=True, copied_bytes=0)
        result = caller.wait() if caller else self._run([work], size, alone)[0]
        if isinstance(result, BaseException):
            raise result
        return result

    def stats(self) -> QueueStats:
        return QueueStats(self._waiting_images, self.capacity, self._batches_run, self._images_run)

    def check_open(self) -> None:
        """Raise `PipelineError` if the queue takes no more work."""
        self.check_process()
        if self._closed:
            raise PipelineError("this Detector is closed")

    def check_process(self) -> None:
        """Raise `PipelineError` in a forked child, which has none of the threads that would do the work."""
        if self.is_inherited:
            raise PipelineError(
                "this Detector was opened before the process forked, and works only in the parent. Open one in each "
                'process, started with multiprocessing.get_context("spawn"), or share this one among threads.'
            )

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy of the queue."""
        return os.getpid() != self._process

    def close(self) -> None:
        """Take no more work, and wait until all that was taken has its result."""
        if self.is_inherited:
            return
        with self._lock:
            self._closed = True
            self._work_arrived.notify_all()
            self._room_made.notify_all()
        if self._on_worker():
            while batch := self._next_batch():  # the other workers may all be waiting here too
                self._deliver(*batch)
        else:
            for worker in self._workers:
                worker.join()
        with self._lock:
            self._went_idle.wait_for(lambda: not self._running)

    def _append(self, work: Work, size: int, receiver: Future | _BlockedCaller, block: bool, copied_bytes: int) -> None:
        """Queue a piece of work. Needs the lock."""
        # A worker, here through a future's callback, must not wait for the room that only workers make.
        while (crowding := self._crowding(size, copied_bytes)) and not self._closed and not self._on_worker():
            if not block:
                raise QueueFullError(f"{crowding} are waiting already. Try again shortly.")
            self._room_made.wait()
        self.check_open()
        if not self._workers:
            self._start_workers()
        before = self._waiting_images
        self._waiting.append(_Waiting(work, size, receiver, time.monotonic(), copied_bytes))
        self._waiting_images += size
        self._copied_bytes += copied_bytes
        if before == 0 or before < self._full <= self._waiting_images:
            self._work_arrived.notify()

    def _crowding(self, size: int, copied_bytes: int) -> str | None:
        """What leaves no room for a piece, in words. None if it fits."""
        if self._waiting_images + size > self.capacity:
            return f"{self._waiting_images} images"
        if copied_bytes and self._copied_bytes >= MAX_COPIED_BYTES:
            return f"{self._copied_bytes / 1e9:.1f} GB of pixels"
        return None

    def _on_worker(self) -> bool:
        return threading.current_thread() in self._workers

    def _start_workers(self) -> None:
        for _ in range(self._worker_count):
            worker = threading.Thread(target=self._work, name="pipeline-batch", daemon=True)
            worker.start()
            self._workers.append(worker)

    def _work(self) -> None:
        while batch := self._next_batch():
            self._deliver(*batch)
            del batch  # an idle worker must keep nothing alive

    def _next_batch(self) -> tuple[list[_Waiting[Work]], bool] | None:
        """Wait until a batch should start, and count it as running. None once the queue is closed and empty."""
        with self._lock:
            while True:
                if not self._waiting:
                    if self._closed:
                        return None
                    self._work_arrived.wait()
                    continue
                delay = self._delay()
                if delay > 0:
                    self._work_arrived.wait(delay)
                    continue
                batch = self._take()
                if batch:
                    alone = not self._running and not self._waiting
                    self._running += 1
                    return batch, alone

    def _delay(self) -> float:
        """The seconds for which what is waiting may wait for company."""
        if self._waiting_images >= self._full or not self._running or self._closed:
            return 0
        return self._waiting[0].arrival + MAX_WAIT_SECONDS - time.monotonic()

    def _take(self) -> list[_Waiting[Work]]:
        batch: list[_Waiting[Work]] = []
        images = 0
        while self._waiting and (not batch or images + self._waiting[0].size <= self._most):
            piece = self._waiting.popleft()
            self._waiting_images -= piece.size
            if isinstance(piece.receiver, _BlockedCaller) or piece.receiver.set_running_or_notify_cancel():
                batch.append(piece)
                images += piece.size
            else:
                self._copied_bytes -= piece.copied_bytes
        self._room_made.notify_all()
        if self._waiting:
            self._work_arrived.notify()
        return batch

    def _deliver(self, batch: list[_Waiting[Work]], alone: bool) -> None:
        results = self._run([piece.work for piece in batch], sum(piece.size for piece in batch), alone)
        if self._copied_bytes:
            with self._lock:
                self._copied_bytes -= sum(piece.copied_bytes for piece in batch)
                self._room_made.notify_all()
        callers: deque[_BlockedCaller] = deque()
        futures = []
        for piece, result in zip(batch, results, strict=True):
            if isinstance(piece.receiver, _BlockedCaller):
                piece.receiver.result = result
                piece.receiver.others = callers
                callers.append(piece.receiver)
            else:
                futures.append((piece.receiver, result))
        for _ in range(WOKEN_AT_ONCE):
            _BlockedCaller.wake_one(callers)
        for future, result in futures:  # last, since their callbacks may take any time
            if isinstance(result, BaseException):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _run(self, work: list[Work], images: int, alone: bool) -> list[Any]:
        """Run a batch that was counted as running. It stops counting before anyone hears of its end."""
        try:
            return self._run_batch(work, alone)
        except Exception as error:
            return [_as_pipeline_error(error)] * len(work)
        finally:
            with self._lock:
                self._running -= 1
                self._batches_run += 1
                self._images_run += images
                if self._waiting:
                    self._work_arrived.notify()
                if self._closed:
                    self._went_idle.notify_all()


def _as_pipeline_error(error: Exception) -> PipelineError:
    if isinstance(error, PipelineError):
        return error
    converted: PipelineError
    if isinstance(error, MemoryError):
        converted = OutOfMemoryError("out of memory. Free some, or use a smaller batch or image size.")
    else:
        converted = InternalError(f"detection failed unexpectedly ({type(error).__name__}: {error})")
    converted.__cause__ = error
    return converted
