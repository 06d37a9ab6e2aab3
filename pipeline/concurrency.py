"""Sharing a few costly tools among threads."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

from pipeline.errors import PipelineError

log = logging.getLogger("pipeline")
Tool = TypeVar("Tool")


def cores() -> int:
    """The processors that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Budget:
    """Lets threads work at once only while their sizes add up to `total`. One alone may be larger."""

    def __init__(self, total: int) -> None:
        self._total, self._used = total, 0
        self._turn, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        with self._turn, self._freed:  # the turn keeps small jobs from starving a large one
            self._freed.wait_for(lambda: not self._used or self._used + size <= self._total)
            self._used += size
        try:
            yield
        finally:
            with self._freed:
                self._used -= size
                self._freed.notify()


class Rack(Generic[Tool]):
    """Lends up to `limit` tools, made when they are first needed. If memory allows only fewer, those have to do."""

    def __init__(self, make: Callable[[], Tool], limit: int) -> None:
        self._make, self._room = make, threading.Semaphore(limit - 1)
        self._idle: queue.LifoQueue[Tool] = queue.LifoQueue()
        self._idle.put(make())

    def fill(self) -> Iterator[Tool]:
        """Make all the tools now, and lend the idle ones in turn."""
        while self._add():
            pass
        with ExitStack() as lent:
            while not self._idle.empty():
                yield lent.enter_context(self.lend())

    def _add(self) -> bool:
        if not self._room.acquire(blocking=False):
            return False
        try:
            self._idle.put(self._make())
        except PipelineError as error:
            log.debug("Running with less overlap: %s", error)
        return True

    @contextmanager
    def lend(self) -> Iterator[Tool]:
        if self._idle.empty():
            self._add()
        tool = self._idle.get()
        try:
            yield tool
        finally:
            self._idle.put(tool)
