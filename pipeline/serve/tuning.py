"""Settings for a process that does nothing but serve."""

import ctypes
import gc
import platform
import sys
from contextlib import suppress

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_REUSED_BLOCK_BYTES = 16 << 20
_KEPT_FREE_BYTES = 128 << 20
_OPEN_FILES = 65_536
_YOUNG_OBJECTS = 20_000


def tune_process() -> None:
    """Set the allocator, the garbage collector and the limit on connections. Call it once the model is loaded."""
    _reuse_freed_memory()
    _allow_many_connections()
    # A full collection would walk all that was imported, while every request waits.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def _reuse_freed_memory() -> None:
    """By default glibc hands each body's pages back to the kernel. Faulting them in again costs more than HTTP does."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BLOCK_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files would turn clients away without an answer."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError):  # macOS has a lower ceiling than it states
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
