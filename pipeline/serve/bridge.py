"""Waiting on an event loop for the detector's futures."""

import asyncio
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

Value = TypeVar("Value")


class FutureBridge:
    """Like `asyncio.wrap_future`, but the futures of one batch wake the loop once, not once each."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._finished: deque[tuple[asyncio.Future, Future]] = deque()
        self._wake_up_is_due = False

    def wrap(self, future: Future[Value]) -> asyncio.Future[Value]:
        """A future of the loop with the same outcome. Call this on the loop's thread."""
        waiter = self.loop.create_future()
        future.add_done_callback(partial(self._on_finished, waiter))
        return waiter

    def _on_finished(self, waiter: asyncio.Future, future: Future) -> None:
        """Runs on a batch's thread."""
        self._finished.append((waiter, future))
        if not self._wake_up_is_due:
            self._wake_up_is_due = True
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._wake_up_is_due = False  # first, so that a future that finishes from now on is not missed
        while self._finished:
            waiter, future = self._finished.popleft()
            if waiter.cancelled():
                continue
            error = future.exception()
            if error is None:
                waiter.set_result(future.result())
            else:
                waiter.set_exception(error)
