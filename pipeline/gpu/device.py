"""NVIDIA's driver itself, for what must not wait for a GPU package: telling whether there are GPUs, and waking one."""

import ctypes
import threading
from functools import cache

from pipeline.environment import DRIVER_LIBRARY, driver_cuda
from pipeline.errors import PipelineError

_COMPUTE_CAPABILITY = (75, 76)  # the driver's numbers for the attributes with its major and minor part


@cache
def gpu_count() -> int:
    """The number of NVIDIA GPUs; 0 without a driver."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def compute_capability(ordinal: int) -> str:
    """The compute capability, such as "8.6", of a GPU that `gpu_count` has counted."""
    driver = ctypes.CDLL(DRIVER_LIBRARY)
    device = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    parts = []
    for attribute in _COMPUTE_CAPABILITY:
        part = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
        parts.append(str(part.value))
    return ".".join(parts)


def check_driver() -> None:
    """Raise a `PipelineError` if there is a driver, and it is too old for every GPU extra."""
    cuda = driver_cuda()
    if cuda is not None and cuda < 12:
        raise PipelineError(
            f"NVIDIA's driver here is for CUDA {cuda}, and engines need CUDA 12 or later. "
            "Install driver 525 or later. On the CPU, use the ONNX file."
        )


@cache
def wake(ordinal: int) -> None:
    """Start making a GPU's primary context, which takes as long as all imports. `Gpu` reports what goes wrong."""

    def retain() -> None:
        if 0 <= ordinal < gpu_count():
            driver = ctypes.CDLL(DRIVER_LIBRARY)
            device = ctypes.c_int()
            if not driver.cuDeviceGet(ctypes.byref(device), ordinal):
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)

    threading.Thread(target=retain, name="pipeline-wake").start()
