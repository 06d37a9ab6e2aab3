"""Sharing a few costly tools among threads."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

from pipeline.errors import PipelineError

log = logging.getLogger("pipeline")
Tool = TypeVar("Tool")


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
