"""A thread pool that can be used for as long as the program runs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Value = TypeVar("Value")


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
