"""Device memory, and pinned host memory."""

import ctypes
import math
import queue
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from pipeline.gpu.cuda import Gpu, Stream, call, driver, quick_call

_ALIGNMENT = 256  # bytes; what TensorRT asks of a tensor's address


class Buffer:
    """`size` bytes of device memory at `pointer`."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size = size
        with gpu.current():
            self.pointer = int(call(driver.cuMemAlloc, max(size, 1)))
        gpu.on_release(self, driver.cuMemFree, self.pointer)

    def fill(self, stream: Stream, array: np.ndarray) -> None:
        """Start to copy a contiguous array in. It must last until the stream has done so."""
        call(driver.cuMemcpyHtoDAsync, self.pointer, array.ctypes.data, array.nbytes, stream.handle)


class PinnedBuffer(Buffer):
    """Device memory, and as much pinned host memory to copy from and to: `host`, at `host_pointer`.

    Views of `host` must not outlive this object.
    """

    def __init__(self, gpu: Gpu, size: int) -> None:
        super().__init__(gpu, size)
        with gpu.current():
            self.host_pointer = int(call(driver.cuMemHostAlloc, max(size, 1), 0))
        gpu.on_release(self, driver.cuMemFreeHost, self.host_pointer)
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.host_pointer))

    def upload(self, stream: Stream, size: int, start: int = 0) -> None:
        quick_call("cuMemcpyHtoDAsync_v2", self.pointer + start, self.host_pointer + start, size, stream.handle)

    def download(self, stream: Stream, size: int) -> None:
        quick_call("cuMemcpyDtoHAsync_v2", self.host_pointer, self.pointer, size, stream.handle)


AnyBuffer = TypeVar("AnyBuffer", bound=Buffer)


def at_least(gpu: Gpu, buffer: AnyBuffer | None, size: int, kind: type[AnyBuffer]) -> AnyBuffer:
    """`buffer` if it holds `size` bytes, else a new one with room to spare."""
    if buffer is not None and buffer.size >= size:
        return buffer
    return kind(gpu, size + size // 4)


class ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike


class PackedArrays:
    """Several arrays in one pinned buffer, so that one copy moves them all.

    `host` has the arrays, and `pointers` their addresses on the device. They take over the memory of `reuse` if that
    is large enough.
    """

    def __init__(self, gpu: Gpu, layouts: Sequence[ArrayLayout], reuse: "PackedArrays | None" = None) -> None:
        starts = []
        self._size = 0
        for layout in layouts:
            starts.append(self._size)
            size = math.prod(layout.shape) * np.dtype(layout.dtype).itemsize
            self._size += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        self._buffer: PinnedBuffer = at_least(gpu, reuse._buffer if reuse else None, self._size, PinnedBuffer)
        self.pointers = [self._buffer.pointer + start for start in starts]
        self.host: list[np.ndarray] = [
            np.ndarray(layout.shape, layout.dtype, self._buffer.host, start)
            for layout, start in zip(layouts, starts, strict=True)
        ]

    def upload(self, stream: Stream) -> None:
        self._buffer.upload(stream, self._size)

    def download(self, stream: Stream) -> None:
        self._buffer.download(stream, self._size)


class Lease:
    """Device memory at `pointer` that goes back to its `BufferPool` with the last reference to this object."""

    def __init__(self, buffer: Buffer, free: "queue.SimpleQueue[Buffer]") -> None:
        self._buffer = buffer
        self._free = free
        self.pointer = buffer.pointer

    def __del__(self) -> None:
        self._free.put(self._buffer)


class BufferPool:
    """Recycles short-lived buffers, since freeing one stalls the whole device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._free_by_size: dict[int, queue.SimpleQueue[Buffer]] = defaultdict(queue.SimpleQueue)
        # Lent ones too. If only a lease in a reference cycle held a buffer, the garbage collector would free its memory
        # first, and then let the lease give it back.
        self._buffers: list[Buffer] = []

    @staticmethod
    def lent_size(size: int) -> int:
        """The bytes that are taken when `size` are asked for: the next power of two."""
        return 1 << (size - 1).bit_length()

    def borrow(self, size: int) -> Lease:
        """At least `size` bytes."""
        lent_size = self.lent_size(size)
        free = self._free_by_size[lent_size]
        try:
            return Lease(free.get_nowait(), free)
        except queue.Empty:
            buffer = Buffer(self._gpu, lent_size)
            self._buffers.append(buffer)
            return Lease(buffer, free)
