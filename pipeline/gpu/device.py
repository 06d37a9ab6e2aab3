"""NVIDIA's driver itself, for what must not wait for a GPU package: telling whether there are GPUs, and waking one."""

import ctypes
import sys
import threading
from functools import cache

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@cache
def gpu_count() -> int:
    """The number of NVIDIA GPUs; 0 without a driver."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


@cache
def wake(ordinal: int) -> None:
    """Start making a GPU's primary context, which takes as long as all imports. `Gpu` reports what goes wrong."""

    def retain() -> None:
        if 0 <= ordinal < gpu_count():
            driver = ctypes.CDLL(_DRIVER)
            device = ctypes.c_int()
            if not driver.cuDeviceGet(ctypes.byref(device), ordinal):
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)

    threading.Thread(target=retain, name="pipeline-wake").start()
