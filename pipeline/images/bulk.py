"""Reading many files into one buffer.

A thread releases the GIL for each system call, and waits longer to get it back than a cached file takes to read. So on
Linux a file costs only one release, for opening it, at which threads take turns. Its size is asked for with the GIL
held, and a batch is read in one call, `io_submit`, and mostly closed in one. docs/performance.md gives the gains.
"""

import ctypes
import errno
import os
import platform
import queue
import stat
import struct
import sys
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.images.decode import OPEN_FLAGS

AT_ONCE = 32  # open files for each thread
_OPENCV_ROW = (1 << 31) - 1  # bytes
_TURN_SECONDS = 0.005
_turn = threading.Lock()

Span = tuple[int, int]  # a start and a size in the buffer
_Source = int | bytes  # a descriptor, or the content itself


class _SystemCalls(NamedTuple):
    io_setup: int
    io_submit: int
    io_getevents: int
    statx: int


_CALLS_BY_MACHINE = {"x86_64": _SystemCalls(206, 209, 208, 332), "aarch64": _SystemCalls(0, 2, 4, 291)}
_CALLS = _CALLS_BY_MACHINE.get(platform.machine()) if sys.platform == "linux" else None
_libc = ctypes.CDLL(None, use_errno=True) if _CALLS else None
_libc_with_gil = ctypes.PyDLL(None) if _CALLS else None  # only for calls that never wait
_idle_contexts: "queue.SimpleQueue[int]" = queue.SimpleQueue()  # destroying one would take tens of milliseconds

# The fields that we use of the kernel's structures: see aio_abi.h and stat.h.
_REQUEST = struct.Struct("Q12xIQQ24x")  # `iocb`: tag, descriptor, address and size. Zeros in the rest make it a read
_EVENT = struct.Struct("q8xq8x")  # `io_event`: tag and result
_STATUS = struct.Struct("28xH10xQ208x")  # `statx`: mode and size
_OF_DESCRIPTOR_FROM_MEMORY = 0x1000 | 0x4000  # AT_EMPTY_PATH, and AT_STATX_DONT_SYNC, with which no server is asked
_TYPE_AND_SIZE = 0x1 | 0x200


def concatenate(arrays: Sequence[np.ndarray], buffer: np.ndarray) -> None:
    """Copy uint8 arrays end to end to the start of `buffer`."""
    import cv2  # it copies many arrays in one call, without the GIL

    per_call = max(1, _OPENCV_ROW // max(values.size for values in arrays))
    start = 0
    for first in range(0, len(arrays), per_call):
        rows = [values.reshape(1, -1) for values in arrays[first : first + per_call]]
        end = start + sum(row.size for row in rows)
        cv2.hconcat(rows, buffer[None, start:end])
        start = end


def gather(files: Sequence[str | bytes], limit: int, reserve: Callable[[int], np.ndarray]) -> list[Span]:
    """Put the first of these paths or contents end to end into a buffer, as many as fit into `limit` bytes.

    Args:
        reserve: gives the buffer, with room for at least so many bytes and with all that it held before.

    Returns:
        Where each of them lies. The size is 0 for one that is over the limit by itself, is no ordinary file, or was not
        read in full.
    """
    spans: list[Span] = []
    end = 0
    for first in range(0, len(files), AT_ONCE):
        with _opened(files[first : first + AT_ONCE]) as sources:
            planned = []
            for size in _sizes(sources):
                if size > limit:
                    size = 0
                elif end + size > limit:
                    break
                planned.append((end, size))
                end += size
            spans += _read(reserve(end), sources, planned)
        if len(planned) < len(sources):
            break
    return spans


@contextmanager
def _opened(files: Sequence[str | bytes]) -> Iterator[list[_Source]]:
    """The files with a descriptor in place of each path. One that cannot be opened counts as empty."""
    sources: list[_Source] = []
    try:
        for file in _in_turn(files):
            try:
                sources.append(os.open(file, OPEN_FLAGS) if isinstance(file, str) else file)
            except (OSError, ValueError):
                sources.append(b"")
        yield sources
    finally:
        _close({source for source in sources if isinstance(source, int)})


def _in_turn(files: Iterable[str | bytes]) -> Iterator[str | bytes]:
    """Yield files to be opened, while no other thread opens its own.

    The turn ends early if the calls are slow: those wait for a disk or a network, and gain from running side by side.
    """
    remaining = iter(files)
    if _turn.acquire(timeout=10 * _TURN_SECONDS):
        try:
            deadline = time.perf_counter() + _TURN_SECONDS
            for file in remaining:
                yield file
                if time.perf_counter() > deadline:
                    break
        finally:
            _turn.release()
    yield from remaining


def _close(descriptors: set[int]) -> None:
    """Close each run of consecutive descriptors in one call. Files that were opened in one turn make few runs."""
    for first in descriptors:
        if first - 1 not in descriptors:
            end = first + 1
            while end in descriptors:
                end += 1
            os.closerange(first, end)


def _sizes(sources: Iterable[_Source]) -> Iterator[int]:
    """The size of each. 0 for anything but a content or an ordinary file."""
    status = ctypes.create_string_buffer(_STATUS.size)
    statx = partial(_libc_with_gil.syscall, _CALLS.statx) if _libc_with_gil and _CALLS else None
    for source in sources:
        if isinstance(source, bytes):
            yield len(source)
            continue
        if statx and statx(source, b"", _OF_DESCRIPTOR_FROM_MEMORY, _TYPE_AND_SIZE, status) == 0:
            mode, size = _STATUS.unpack(status)
        else:
            mode, size = _mode_and_size(source)
        yield size if stat.S_ISREG(mode) else 0


def _mode_and_size(descriptor: int) -> tuple[int, int]:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return 0, 0
    return status.st_mode, status.st_size


def _read(buffer: np.ndarray, sources: Sequence[_Source], spans: list[Span]) -> list[Span]:
    """Fill consecutive spans from the first sources. Returns them, with a size of 0 where that has failed."""
    wanted = [(tag, sources[tag], start, size) for tag, (start, size) in enumerate(spans) if size]
    contents = [np.frombuffer(source, np.uint8) for _, source, _, _ in wanted if isinstance(source, bytes)]
    if len(contents) == len(wanted) > 1:
        first_start, _ = spans[0]
        concatenate(contents, buffer[first_start:])
        return spans
    files = [read for read in wanted if isinstance(read[1], int)] if contents else wanted
    counts = _read_together(buffer, files) if len(files) > 1 else {}
    filled = spans.copy()
    for tag, source, start, size in wanted:
        if counts.get(tag) != size and not _read_alone(source, buffer.data.cast("B")[start : start + size]):
            filled[tag] = (start, 0)
    return filled


def _read_alone(source: _Source, target: memoryview) -> bool:
    if isinstance(source, bytes):
        target[:] = source
        return True
    with suppress(OSError), os.fdopen(source, "rb", closefd=False) as reader:
        return reader.readinto(target) == len(target)
    return False


def _read_together(buffer: np.ndarray, reads: Sequence[tuple[int, _Source, int, int]]) -> dict[int, int]:
    """Give each (tag, descriptor, start, size) to the kernel. Returns the bytes read, by tag, for those it took."""
    if _CALLS is None:
        return {}
    try:
        context = _idle_contexts.get_nowait()
    except queue.Empty:
        handle = ctypes.c_ulong()
        if _system_call(_CALLS.io_setup, AT_ONCE, ctypes.addressof(handle)):
            return {}
        context = handle.value
    base = buffer.ctypes.data
    packed = [_REQUEST.pack(tag, descriptor, base + start, size) for tag, descriptor, start, size in reads]
    requests = array("B", b"".join(packed))
    pointers = array("Q", range(_address(requests), _address(requests) + len(requests), _REQUEST.size))
    left = _system_call(_CALLS.io_submit, context, len(reads), _address(pointers))

    counts: dict[int, int] = {}
    events = array("B", bytes(len(reads) * _EVENT.size))
    while left > 0:
        count = _system_call(_CALLS.io_getevents, context, left, left, _address(events), 0)
        if count >= 0:
            counts.update(_EVENT.iter_unpack(events[: count * _EVENT.size]))
            left -= count
        elif ctypes.get_errno() != errno.EINTR:
            raise OSError(ctypes.get_errno(), "cannot wait for files that are being read")
    _idle_contexts.put(context)
    return counts


def _address(memory: array) -> int:
    return memory.buffer_info()[0]


def _system_call(number: int, *arguments: int) -> int:
    assert _libc
    return int(_libc.syscall(number, *map(ctypes.c_long, arguments)))
