"""Whether this machine has NVIDIA GPUs, asked of the driver itself so that no GPU package is needed to tell."""

import ctypes
import sys
from functools import cache


@cache
def gpu_count() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
