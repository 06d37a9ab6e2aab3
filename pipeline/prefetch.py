"""Reading an iterator on a thread of its own, so that other work need not wait while it blocks."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Keeps up to `limit` items of an iterator ready.

    It also pauses while the items that it has read and that have not been released hold `max_bytes` or more, by
    `size_of`. `changed` is notified when the first item is ready, when `limit` are, on each release, and when the
    iterator has ended. `setting` is entered on the reading thread.
    """

    thread_name = "stream-inputs"  # not named as our own threads are, since it runs the caller's code
    # For an iterator that is just making an item; one that waits for its source is left behind.
    join_seconds: float | None = 0.5

    def __init__(
        self,
        items: Iterator[Item],
        limit: int,
        max_bytes: int,
        size_of: Callable[[Item], int],
        setting: AbstractContextManager[None],
    ) -> None:
        self.ready: deque[Item] = deque()
        self.ended = False
        self.was_full = False  # reading has had to pause
        self.error: BaseException | None = None  # what the iterator raised
        lock = threading.RLock()
        self.changed = threading.Condition(lock)
        self._room_made = threading.Condition(lock)
        self._limit = limit
        self._max_bytes = max_bytes
        self._size_of = size_of
        self._held_bytes = 0
        self._stopping = False
        self._thread = threading.Thread(target=self._read, args=(items, setting), name=self.thread_name, daemon=True)
        self._thread.start()

    def take_while(self, fits: Callable[[Item], bool], most: int) -> list[Item]:
        """Up to `most` ready items from the front, as long as they fit. Does not wait."""
        taken: list[Item] = []
        with self.changed:
            while self.ready and len(taken) < most and fits(self.ready[0]):
                taken.append(self.ready.popleft())
            self._room_made.notify()
        return taken

    def release(self, size: int) -> None:
        """Note that taken items of this many bytes are done with."""
        with self.changed:
            self._held_bytes -= size
            if size:
                self._room_made.notify()
            self.changed.notify_all()

    def stop(self) -> None:
        """Take no more from the iterator. An item that it is just making still becomes ready."""
        with self.changed:
            self._stopping = True
            self._room_made.notify()

    def close(self) -> None:
        """Stop, and wait for the reading thread."""
        self.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join(self.join_seconds)

    def _read(self, items: Iterator[Item], setting: AbstractContextManager[None]) -> None:
        try:
            with setting:
                for item in items:
                    with self.changed:
                        self.ready.append(item)
                        self._held_bytes += self._size_of(item)
                        if len(self.ready) in (1, self._limit):
                            self.changed.notify_all()
                        while self._is_full() and not self._stopping:
                            self.was_full = True
                            self._room_made.wait()
                        if self._stopping:
                            return
        except BaseException as error:
            self.error = error
        finally:
            with self.changed:
                self.ended = True
                self.changed.notify_all()

    def _is_full(self) -> bool:
        return len(self.ready) >= self._limit or self._held_bytes >= self._max_bytes
