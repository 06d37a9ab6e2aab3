"""A limit on the time of a block of asynchronous code."""

import asyncio
import sys
from types import TracebackType


class Deadline:
    """Leaves its `with` block quietly once the seconds have passed.

    `asyncio.timeout` needs Python 3.11, and anyio's scopes take several times as long, on every request.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._has_passed = False

    def __enter__(self) -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task(loop)
        assert task is not None
        self._task = task
        # Most blocks end without waiting, and a timer costs them more than this does.
        self._timer: asyncio.Handle = loop.call_soon(self._start_timer, loop)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> bool:
        self._timer.cancel()
        if not self._has_passed:
            return False
        if sys.version_info >= (3, 11) and self._task.uncancel():
            return False  # somebody else has cancelled the task too
        return kind is asyncio.CancelledError

    def _start_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timer = loop.call_later(self._seconds, self._cancel)

    def _cancel(self) -> None:
        self._has_passed = True
        self._task.cancel()
