"""Reading many files into one buffer.

A thread gives up the interpreter's lock for each system call, and waits longer to get it back than a cached file takes.
So on Linux a batch is read in one call, `io_submit`, and threads take turns at opening and closing.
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
from functools import partial
from typing import TypeVar

import numpy as np

from pipeline.images.decode import OPEN_FLAGS

AT_ONCE = 32  # open files for each thread
Item = TypeVar("Item")
_busy, _TURN = threading.Lock(), 0.005  # seconds
# The numbers of io_setup, io_submit and io_getevents, and the kernel's structures: see aio_abi.h.
_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}.get(platform.machine()) if sys.platform == "linux" else None
_REQUEST = np.dtype("u8,u4,u4,u2,i2,u4,u8,u8,i8,u8,u4,u4")
_TAG, _FILE, _ADDRESS, _SIZE = "f0", "f5", "f6", "f7"
_libc = ctypes.CDLL(None, use_errno=True) if _CALLS else None
_idle: "queue.SimpleQueue[int]" = queue.SimpleQueue()  # contexts; destroying one would take tens of milliseconds


def _in_turn(items: Iterable[Item]) -> Iterator[Item]:
    """For a quick system call on each. Calls that are slow wait for a disk or a network, and need no turn."""
    rest = iter(items)
    if _busy.acquire(timeout=10 * _TURN):
        try:
            end = time.perf_counter() + _TURN
            for item in rest:
                yield item
                if time.perf_counter() > end:
                    break
        finally:
            _busy.release()
    yield from rest


def sizes(files: Iterable[str | bytes]) -> list[int]:
    """Of paths or contents. 0 for a path to anything but an ordinary file."""

    def size(path: str) -> int:
        try:
            status = os.stat(path)  # noqa: PTH116, a Path costs more than the call
        except (OSError, ValueError):
            return 0
        return status.st_size if stat.S_ISREG(status.st_mode) else 0

    return [size(file) if isinstance(file, str) else len(file) for file in _in_turn(files)]


def gather(buffer: np.ndarray, jobs: Sequence[tuple[str | bytes, int, int]]) -> list[bool]:
    """Put each (path or content, start, size) into `buffer`. False where that many bytes could not be read."""
    whole, view = [True] * len(jobs), buffer.data.cast("B")
    for first in range(0, len(jobs), AT_ONCE):
        reads = []
        try:
            for index, (file, start, size) in enumerate(_in_turn(jobs[first : first + AT_ONCE]), first):
                try:
                    if isinstance(file, str):
                        reads.append((index, os.open(file, OPEN_FLAGS), start, size))
                    else:
                        view[start : start + size] = file
                except OSError:
                    whole[index] = False
            counts = _together(buffer, reads) if len(reads) > 1 else {}
            for index, descriptor, start, size in reads:
                if counts.get(index) != size:
                    whole[index] = False
                    with suppress(OSError), os.fdopen(descriptor, "rb", closefd=False) as reader:
                        whole[index] = reader.readinto(view[start : start + size]) == size
        finally:
            for _, descriptor, _, _ in _in_turn(reads):
                os.close(descriptor)
    return whole


def _together(buffer: np.ndarray, reads: list[tuple[int, int, int, int]]) -> dict[int, int]:
    """The bytes read for each (tag, descriptor, start, size) that the kernel took."""
    if _CALLS is None:
        return {}
    set_up, submit, collect = (partial(_system, number) for number in _CALLS)
    try:
        context = _idle.get_nowait()
    except queue.Empty:
        if set_up(AT_ONCE, ctypes.addressof(handle := ctypes.c_ulong())):
            return {}
        context = handle.value
    requests, events = np.zeros(len(reads), _REQUEST), np.zeros((len(reads), 4), np.int64)
    requests[_TAG], requests[_FILE], requests[_ADDRESS], requests[_SIZE] = zip(*reads, strict=True)
    requests[_ADDRESS] += np.uint64(buffer.ctypes.data)
    pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(reads))
    taken, done = submit(context, len(reads), pointers.ctypes.data), 0
    while done < taken:
        count = collect(context, taken - done, taken - done, events[done:].ctypes.data, 0)
        if count < 0 and ctypes.get_errno() != errno.EINTR:
            raise OSError(ctypes.get_errno(), "cannot wait for files that are being read")
        done += max(count, 0)
    _idle.put(context)
    return dict(events[:done, ::2].tolist())  # an event is: tag, request, result, unused


def _system(number: int, *arguments: int) -> int:
    assert _libc
    return int(_libc.syscall(number, *map(ctypes.c_long, arguments)))
