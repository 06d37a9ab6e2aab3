"""Device memory."""

import queue
from collections import defaultdict

from pipeline.gpu.cuda import Buffer, Gpu


class Lease:
    """Device memory that goes back to its `BufferPool` with the last reference to this object."""

    def __init__(self, buffer: Buffer, shelf: "queue.SimpleQueue[Buffer]") -> None:
        self._buffer, self._shelf, self.pointer = buffer, shelf, buffer.pointer

    def __del__(self) -> None:
        self._shelf.put(self._buffer)


class BufferPool:
    """Recycles short-lived buffers, since freeing one stalls the whole device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._shelves: dict[int, queue.SimpleQueue[Buffer]] = defaultdict(queue.SimpleQueue)

    def borrow(self, size: int) -> Lease:
        size = 1 << (size - 1).bit_length()
        shelf = self._shelves[size]
        try:
            return Lease(shelf.get_nowait(), shelf)
        except queue.Empty:
            return Lease(Buffer(self._gpu, size), shelf)
