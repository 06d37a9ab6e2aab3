"""Compiling the kernels with NVRTC, and launching them."""

import ctypes
import hashlib
from contextlib import suppress
from importlib import resources

from pipeline.environment import driver_cuda
from pipeline.files import cache_dir, write_atomic
from pipeline.gpu.cuda import Gpu, Stream, call, driver
from pipeline.gpu.kernels.nvrtc import compile_cubin

_PARAMETER_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "f": ctypes.c_float}


def compile_kernel(name: str, compute_capability: str) -> bytes:
    """Machine code for NAME.cu. It is cached, because loading NVRTC takes longer than loading an engine."""
    source = (resources.files("pipeline.gpu.kernels") / f"{name}.cu").read_text(encoding="utf-8")
    architecture = "sm_" + compute_capability.replace(".", "")
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    cuda = driver_cuda()
    if float(compute_capability) < 7.5:
        cuda = 12  # the last for GPUs before Turing
    path = cache_dir() / "kernels" / f"{name}-{architecture}-cuda{cuda}-{digest}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    # Without fused multiply-adds, an IoU at the threshold falls on the same side as on the CPU.
    code = compile_cubin(source, [f"-arch={architecture}", "--std=c++17", "--fmad=false"], cuda)
    with suppress(OSError):  # a read-only home costs only time
        write_atomic(path, code)
    return code


class Kernel:
    """The function NAME in NAME.cu. `signature` has a letter for each parameter: pointer, int or float."""

    def __init__(self, gpu: Gpu, name: str, signature: str) -> None:
        self._types = tuple(_PARAMETER_TYPES[letter] for letter in signature)
        with gpu.current():
            module = call(driver.cuModuleLoadData, compile_kernel(name, gpu.compute_capability))
            self._function = call(driver.cuModuleGetFunction, module, name.encode())
        gpu.on_release(self, driver.cuModuleUnload, module)

    def launch(self, stream: Stream, grid: tuple[int, int], threads: int, *arguments: float) -> None:
        """Start a two-dimensional grid of blocks, each of `threads` threads in a row."""
        values = tuple(
            float(value) if kind is ctypes.c_float else int(value)
            for value, kind in zip(arguments, self._types, strict=True)
        )
        dimensions = (*grid, 1, threads, 1, 1)
        call(driver.cuLaunchKernel, self._function, *dimensions, 0, stream.handle, (values, self._types), 0)
