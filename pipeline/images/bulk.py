"""Reading many files into one buffer.

A thread releases the GIL for each system call, and waits longer to get it back than a cached file takes to read. So on
Linux a batch is read in one call, `io_submit`, and threads take turns at opening and closing. docs/performance.md
gives what each gains.
"""

import ctypes
import errno
import os
import platform
import queue
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from pipeline.images.decode import OPEN_FLAGS

AT_ONCE = 32  # open files for each thread
Item = TypeVar("Item")
_OPENCV_ROW = (1 << 31) - 1  # bytes
_TURN_SECONDS = 0.005
_turn = threading.Lock()


class Read(NamedTuple):
    file: str | bytes  # a path, or the content itself
    start: int  # in the buffer
    size: int


class _SystemCalls(NamedTuple):
    io_setup: int
    io_submit: int
    io_getevents: int


_CALLS = None
if sys.platform == "linux":
    _CALLS = {"x86_64": _SystemCalls(206, 209, 208), "aarch64": _SystemCalls(0, 2, 4)}.get(platform.machine())
_libc = ctypes.CDLL(None, use_errno=True) if _CALLS else None
_idle_contexts: "queue.SimpleQueue[int]" = queue.SimpleQueue()  # destroying one would take tens of milliseconds

# The fields that we use of the kernel's `iocb` and `io_event`: see aio_abi.h. An `iocb` of zeros is a read.
_REQUEST = np.dtype(
    {
        "names": ["tag", "descriptor", "address", "size"],
        "formats": ["u8", "u4", "u8", "u8"],
        "offsets": [0, 20, 24, 32],
        "itemsize": 64,
    }
)
_EVENT = np.dtype({"names": ["tag", "result"], "formats": ["i8", "i8"], "offsets": [0, 16], "itemsize": 32})


def sizes(files: Iterable[str | bytes]) -> list[int]:
    """The sizes of paths or contents. 0 for a path to anything but an ordinary file."""

    def size(path: str) -> int:
        try:
            status = os.stat(path)  # noqa: PTH116, a Path costs more than the call
        except (OSError, ValueError):
            return 0
        return status.st_size if stat.S_ISREG(status.st_mode) else 0

    return [size(file) if isinstance(file, str) else len(file) for file in _in_turn(files)]


def concatenate(arrays: Sequence[np.ndarray], buffer: np.ndarray) -> None:
    """Copy uint8 arrays end to end to the start of `buffer`."""
    import cv2  # it copies many arrays in one call, without the GIL

    per_call = max(1, _OPENCV_ROW // max(array.size for array in arrays))
    start = 0
    for first in range(0, len(arrays), per_call):
        rows = [array.reshape(1, -1) for array in arrays[first : first + per_call]]
        end = start + sum(row.size for row in rows)
        cv2.hconcat(rows, buffer[None, start:end])
        start = end


def gather(buffer: np.ndarray, reads: Sequence[Read]) -> list[bool]:
    """Put files, which follow each other from its start, into `buffer`. False for each that was not read in full."""
    contents = [np.frombuffer(read.file, np.uint8) for read in reads if isinstance(read.file, bytes)]
    if len(contents) == len(reads) > 1:
        concatenate(contents, buffer)
        return [True] * len(reads)
    were_read = []
    for first in range(0, len(reads), AT_ONCE):
        were_read += _gather_at_once(buffer, reads[first : first + AT_ONCE])
    return were_read


def _gather_at_once(buffer: np.ndarray, reads: Sequence[Read]) -> list[bool]:
    memory = buffer.data.cast("B")
    were_read = [False] * len(reads)
    opened = []
    try:
        for index, (file, start, size) in enumerate(_in_turn(reads)):
            if isinstance(file, bytes):
                memory[start : start + size] = file
                were_read[index] = True
                continue
            try:
                opened.append((index, os.open(file, OPEN_FLAGS), start, size))
            except OSError:
                continue
        counts = _read_together(buffer, opened) if len(opened) > 1 else {}
        for index, descriptor, start, size in opened:
            if counts.get(index) == size:
                were_read[index] = True
                continue
            with suppress(OSError), os.fdopen(descriptor, "rb", closefd=False) as reader:
                were_read[index] = reader.readinto(memory[start : start + size]) == size
    finally:
        for _, descriptor, _, _ in _in_turn(opened):
            os.close(descriptor)
    return were_read


def _in_turn(items: Iterable[Item]) -> Iterator[Item]:
    """Yield items for a quick system call on each, while no other thread makes its own.

    The turn ends early if the calls are slow: those wait for a disk or a network, and gain from running side by side.
    """
    remaining = iter(items)
    if _turn.acquire(timeout=10 * _TURN_SECONDS):
        try:
            deadline = time.perf_counter() + _TURN_SECONDS
            for item in remaining:
                yield item
                if time.perf_counter() > deadline:
                    break
        finally:
            _turn.release()
    yield from remaining


def _read_together(buffer: np.ndarray, reads: list[tuple[int, int, int, int]]) -> dict[int, int]:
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
    requests = np.zeros(len(reads), _REQUEST)
    requests["tag"], requests["descriptor"], requests["address"], requests["size"] = zip(*reads, strict=True)
    requests["address"] += np.uint64(buffer.ctypes.data)
    pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(reads))
    taken = _system_call(_CALLS.io_submit, context, len(reads), pointers.ctypes.data)

    events = np.zeros(len(reads), _EVENT)
    done = 0
    while done < taken:
        count = _system_call(_CALLS.io_getevents, context, taken - done, taken - done, events[done:].ctypes.data, 0)
        if count < 0 and ctypes.get_errno() != errno.EINTR:
            raise OSError(ctypes.get_errno(), "cannot wait for files that are being read")
        done += max(count, 0)
    _idle_contexts.put(context)
    return dict(events[:done].tolist())


def _system_call(number: int, *arguments: int) -> int:
    assert _libc
    return int(_libc.syscall(number, *map(ctypes.c_long, arguments)))
