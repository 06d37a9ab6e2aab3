"""The CUDA driver calls that the runtime needs, with one status check.

All work happens in a device's primary context, which is pushed for the duration of a call and popped again, so a
program's own context (PyCUDA makes one) stays current. Each resource frees itself when its last reference goes.
"""

import ctypes
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import Any, TypeVar

import numpy as np

from pipeline.errors import InternalError, OutOfMemoryError, PipelineError, require
from pipeline.files import cache_dir, write_atomic
from pipeline.gpu.device import gpu_count

driver: Any = require("cuda.bindings.driver", "gpu")

OUT_OF_MEMORY = "the GPU is out of memory. Free some, or build the engine with a smaller --batch."


def call(function: Callable[..., tuple], *arguments: Any) -> Any:
    """Call a driver function and return what follows its status."""
    status, *values = function(*arguments)
    if status:
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(OUT_OF_MEMORY)
        raise InternalError(f"{function.__name__} failed: {status.name}")
    return values[0] if len(values) == 1 else values


class Gpu:
    def __init__(self, ordinal: int = 0) -> None:
        if not 0 <= ordinal < gpu_count():
            raise PipelineError(f"there is no GPU {ordinal}: this machine has {gpu_count()}, numbered from 0")
        self.ordinal = ordinal
        device = call(driver.cuDeviceGet, ordinal)
        self.name: str = call(driver.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
        kinds = driver.CUdevice_attribute
        major = call(driver.cuDeviceGetAttribute, kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call(driver.cuDeviceGetAttribute, kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.compute_capability = f"{major}.{minor}"
        # Never released: TensorRT keeps state in the context for the life of the process.
        self.context = call(driver.cuDevicePrimaryCtxRetain, device)

    @contextmanager
    def current(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def own(self, owner: object, destroy: Callable[..., Any], *arguments: Any) -> None:
        """Call `destroy` in this context when `owner` is collected."""

        def finish() -> None:
            with suppress(PipelineError), self.current():
                destroy(*arguments)

        weakref.finalize(owner, finish).atexit = False  # at exit the driver frees all, and other threads may still run

    def allocate(self, size: int) -> "Buffer":
        return Buffer(self, size)

    def stream(self, urgent: bool = False) -> "Stream":
        return Stream(self, urgent)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        with self.current():
            return tuple(call(driver.cuMemGetInfo))


class Buffer:
    """Device memory."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size = size
        with gpu.current():
            self.pointer = int(call(driver.cuMemAlloc, max(size, 1)))
        gpu.own(self, driver.cuMemFree, self.pointer)

    def fill(self, stream: "Stream", array: np.ndarray) -> None:
        """Start to copy a contiguous array in. It must last until the stream has done so."""
        call(driver.cuMemcpyHtoDAsync, self.pointer, array.ctypes.data, array.nbytes, stream.handle)


class Mirror(Buffer):
    """Device memory with a pinned twin, `host`, at `address`. Views of the twin must not outlive this object."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        super().__init__(gpu, size)
        with gpu.current():
            self.address = int(call(driver.cuMemHostAlloc, max(size, 1), 0))
        gpu.own(self, driver.cuMemFreeHost, self.address)
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))

    def upload(self, stream: "Stream", size: int, start: int = 0) -> None:
        call(driver.cuMemcpyHtoDAsync, self.pointer + start, self.address + start, size, stream.handle)

    def download(self, stream: "Stream", size: int) -> None:
        call(driver.cuMemcpyDtoHAsync, self.address, self.pointer, size, stream.handle)


Memory = TypeVar("Memory", bound=Buffer)


def grown(gpu: Gpu, buffer: Memory | None, size: int, kind: type[Memory]) -> Memory:
    """`buffer` if it holds `size` bytes, else a new one with room to spare."""
    return buffer if buffer and buffer.size >= size else kind(gpu, size + size // 4)


class Stream:
    """A stream that does not wait for the default one. An urgent stream's kernels cut in ahead of an engine's."""

    def __init__(self, gpu: Gpu, urgent: bool = False) -> None:
        self._gpu = gpu
        with gpu.current():
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self.handle = call(driver.cuStreamCreateWithPriority, flags, -1 if urgent else 0)
            events = driver.CUevent_flags
            flags = events.CU_EVENT_BLOCKING_SYNC.value | events.CU_EVENT_DISABLE_TIMING.value
            self._done = call(driver.cuEventCreate, flags)
        gpu.own(self, driver.cuStreamDestroy, self.handle)
        gpu.own(self, driver.cuEventDestroy, self._done)

    def synchronize(self, spin: bool = True) -> None:
        """Wait for the stream. Spinning returns sooner; sleeping leaves the core to other threads."""
        if spin:
            call(driver.cuStreamSynchronize, self.handle)
        else:
            call(driver.cuEventRecord, self._done, self.handle)
            call(driver.cuEventSynchronize, self._done)

    def wait_for(self, other: "Stream") -> None:
        """Hold back this stream's next work, but not the host, until `other` has done all that it has now."""
        call(driver.cuEventRecord, other._done, other.handle)
        call(driver.cuStreamWaitEvent, self.handle, other._done, 0)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on this stream as a CUDA graph, and return a function that replays it."""
        call(driver.cuStreamBeginCapture, self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueue()
        finally:
            graph = call(driver.cuStreamEndCapture, self.handle)
        executable = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)

        def replay() -> None:
            call(driver.cuGraphLaunch, executable, self.handle)

        self._gpu.own(replay, driver.cuGraphExecDestroy, executable)
        return replay


class Line:
    """Runs the work of several streams one piece after the other."""

    def __init__(self, gpu: Gpu) -> None:
        with gpu.current():
            self._last = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        gpu.own(self, driver.cuEventDestroy, self._last)
        self._lock = threading.Lock()

    def join(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        with self._lock:
            call(driver.cuStreamWaitEvent, stream.handle, self._last, 0)
            enqueue()
            call(driver.cuEventRecord, self._last, stream.handle)


def compile_kernel(name: str, compute_capability: str) -> bytes:
    """Machine code for kernels/NAME.cu. It is cached, because loading NVRTC takes longer than loading an engine."""
    source = (resources.files(__package__) / "kernels" / f"{name}.cu").read_text()
    arch = "sm_" + compute_capability.replace(".", "")
    path = cache_dir() / "kernels" / f"{name}-{arch}-{hashlib.sha256(source.encode()).hexdigest()[:16]}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    core = require("cuda.core", "gpu")
    # Without fused multiply-adds, an IoU at the threshold falls on the same side as on the CPU.
    options = core.ProgramOptions(arch=arch, std="c++17", fma=False)
    code = bytes(core.Program(source, code_type="c++", options=options).compile("cubin").code)
    with suppress(OSError):  # a read-only home costs only time
        write_atomic(path, code)
    return code


class Kernel:
    """The function NAME in kernels/NAME.cu. `signature` has a letter per parameter: pointer, int or float."""

    def __init__(self, gpu: Gpu, name: str, signature: str) -> None:
        self._types = tuple({"p": ctypes.c_void_p, "i": ctypes.c_int, "f": ctypes.c_float}[c] for c in signature)
        with gpu.current():
            module = call(driver.cuModuleLoadData, compile_kernel(name, gpu.compute_capability))
            self._function = call(driver.cuModuleGetFunction, module, name.encode())
        gpu.own(self, driver.cuModuleUnload, module)

    def launch(self, stream: Stream, grid: tuple[int, int], threads: int, *arguments: float) -> None:
        shape = (*grid, 1, threads, 1, 1)
        values = tuple(float(v) if t is ctypes.c_float else int(v) for v, t in zip(arguments, self._types, strict=True))
        call(driver.cuLaunchKernel, self._function, *shape, 0, stream.handle, (values, self._types), 0)
