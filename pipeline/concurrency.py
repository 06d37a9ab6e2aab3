"""Sharing work and resources among threads."""

import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, Generic, TypeVar

from pipeline.errors import OutOfMemoryError

log = logging.getLogger("pipeline")
Resource = TypeVar("Resource")
Value = TypeVar("Value")


def cores() -> int:
    """The number of processors that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def finished(value: Value) -> Future[Value]:
    """A future that has its result already."""
    future: Future[Value] = Future()
    future.set_result(value)
    return future


def in_groups(items: Iterable[Value], size: int) -> Iterator[list[Value]]:
    """Lists of `size` items, and one of the rest."""
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def look_ahead(futures: Iterable[Future[Value]], depth: int, keep_full: bool = False) -> Generator[Value, None, None]:
    """Yield the futures' results in order, while up to `depth` later ones are under way.

    `futures` should be lazy, so that taking a future is what starts its work. If it raises, the futures already taken
    yield their results first. Closing this generator cancels those that have not started.

    A result is yielded as soon as it is there, or with `keep_full` only once another future has taken its place.
    """
    pending: deque[Future[Value]] = deque()
    upcoming = iter(futures)
    try:
        while True:
            try:
                pending.append(next(upcoming))
            except StopIteration:
                break
            except Exception:
                while pending:
                    yield pending.popleft().result()
                raise
            while pending and (len(pending) > depth or (not keep_full and pending[0].done())):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


class LastingPool(ThreadPoolExecutor):
    """Does work on the caller's thread once the pool takes no more.

    Python shuts all pools down when the main thread ends, although the program's other threads go on.
    """

    def submit(self, work: Callable[..., Value], /, *arguments: Any, **keywords: Any) -> Future[Value]:
        try:
            return super().submit(work, *arguments, **keywords)
        except RuntimeError:
            future: Future[Value] = Future()
        try:
            future.set_result(work(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


class Budget:
    """Lets threads work at once only while their sizes add up to `total`. One alone may be larger."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._used = 0
        self._turn = threading.Lock()  # keeps small jobs from starving a large one
        self._freed = threading.Condition()

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        """Wait until `size` fits, and count it as used for the length of the block."""
        with self._turn, self._freed:
            self._freed.wait_for(lambda: not self._used or self._used + size <= self._total)
            self._used += size
        try:
            yield
        finally:
            with self._freed:
                self._used -= size
                self._freed.notify()


class ResourcePool(Generic[Resource]):
    """Lends up to `limit` costly objects, each to one thread at a time, the one used last first.

    The first is made at once, and the others when they are needed. If memory allows only fewer, those have to do.
    """

    def __init__(self, make: Callable[[], Resource], limit: int) -> None:
        self._make = make
        self._room = threading.Semaphore(limit - 1)
        self._idle: list[Resource] = []
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each idle object; quicker than a lock
        self._give_back(make())

    @contextmanager
    def lend(self) -> Iterator[Resource]:
        """Borrow an object for the length of the block, waiting for one if all are in use."""
        if not self._idle:
            self._add()
        self._tokens.get()
        resource = self._idle.pop()
        try:
            yield resource
        finally:
            self._give_back(resource)

    def fill(self) -> Iterator[Resource]:
        """Make all the objects now, and lend the idle ones in turn."""
        while self._add():
            pass
        with ExitStack() as lent:
            while True:
                try:
                    self._tokens.get_nowait()
                except queue.Empty:
                    return
                resource = self._idle.pop()
                lent.callback(self._give_back, resource)
                yield resource

    def _give_back(self, resource: Resource) -> None:
        self._idle.append(resource)
        self._tokens.put(None)

    def _add(self) -> bool:
        if not self._room.acquire(blocking=False):
            return False
        try:
            self._give_back(self._make())
        except OutOfMemoryError as error:
            log.debug("Running with less overlap: %s", error)
        return True
