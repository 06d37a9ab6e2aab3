"""A GPU and its streams, on the CUDA driver's API.

All work happens in a device's primary context. It is pushed for the duration of a call and popped again, so that a
program's own context (PyCUDA makes one) stays current. Each resource frees itself when its last reference goes.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from pipeline.environment import DRIVER_LIBRARY
from pipeline.errors import InternalError, OutOfMemoryError, PipelineError, command, require
from pipeline.gpu.device import gpu_count

driver: Any = require("cuda.bindings.driver", "gpu")


def out_of_memory() -> OutOfMemoryError:
    """The error for a full GPU, whichever library noticed."""
    smaller = command("build", "--batch", 8)
    return OutOfMemoryError(f"the GPU is out of memory. Free some, or build for smaller batches: {smaller}")


def call(function: Callable[..., tuple], *arguments: Any) -> Any:
    """Call a driver function, check its status, and return what follows the status."""
    status, *values = function(*arguments)
    if status:
        raise _error(function.__name__, status)
    return values[0] if len(values) == 1 else values


def quick_call(name: str, *arguments: Any) -> None:
    """Call a driver function that takes handles or numbers and returns at once, without releasing the GIL.

    The bindings release it for every call, and a busy interpreter takes far longer to give it back than these take.
    """
    status = _quick_function(name, len(arguments))(*map(int, arguments))
    if status:
        raise _error(name, driver.CUresult(status))


@cache
def _quick_function(name: str, arguments: int) -> Callable[..., int]:
    function = getattr(ctypes.PyDLL(DRIVER_LIBRARY), name)
    function.argtypes = [ctypes.c_uint64] * arguments
    return function


def _error(function: str, status: Any) -> PipelineError:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return out_of_memory()
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        return PipelineError(
            "CUDA does not work in a process that was forked after its parent had used the GPU. "
            'Start the process with multiprocessing.get_context("spawn").'
        )
    return InternalError(f"{function} failed: {status.name}")


class Gpu:
    """One device, and its primary context."""

    def __init__(self, ordinal: int = 0) -> None:
        if not 0 <= ordinal < gpu_count():
            raise PipelineError(f"there is no GPU {ordinal}: this machine has {gpu_count()}, numbered from 0")
        self.ordinal = ordinal
        device = call(driver.cuDeviceGet, ordinal)
        self.name: str = call(driver.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
        attributes = driver.CUdevice_attribute
        major = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.compute_capability = f"{major}.{minor}"
        # Never released: TensorRT keeps state in the context for the life of the process.
        self.context = call(driver.cuDevicePrimaryCtxRetain, device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU's context the calling thread's for the length of the block."""
        quick_call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            _quick_function("cuCtxPopCurrent_v2", 1)(0)

    def on_release(self, owner: object, destroy: Callable[..., Any], *arguments: Any) -> None:
        """Call `destroy` in this context when `owner` is collected."""

        def release() -> None:
            with suppress(PipelineError), self.current():
                destroy(*arguments)

        finalizer = weakref.finalize(owner, release)
        finalizer.atexit = False  # at exit the driver frees everything, and other threads may still run

    def stream(self, urgent: bool = False) -> "Stream":
        return Stream(self, urgent)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        with self.current():
            return tuple(call(driver.cuMemGetInfo))


class Stream:
    """A stream that does not wait for the default one. An urgent stream's kernels cut in ahead of an engine's."""

    def __init__(self, gpu: Gpu, urgent: bool = False) -> None:
        self._gpu = gpu
        non_blocking = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        event_flags = driver.CUevent_flags
        sleeping = event_flags.CU_EVENT_BLOCKING_SYNC.value | event_flags.CU_EVENT_DISABLE_TIMING.value
        with gpu.current():
            self.handle = call(driver.cuStreamCreateWithPriority, non_blocking, -1 if urgent else 0)
            self._done = call(driver.cuEventCreate, sleeping)
        gpu.on_release(self, driver.cuStreamDestroy, self.handle)
        gpu.on_release(self, driver.cuEventDestroy, self._done)

    def synchronize(self, spin: bool = True) -> None:
        """Wait for the stream. Spinning returns sooner; sleeping leaves the core to other threads."""
        if spin:
            call(driver.cuStreamSynchronize, self.handle)
        else:
            quick_call("cuEventRecord", self._done, self.handle)
            call(driver.cuEventSynchronize, self._done)

    def wait_for(self, other: "Stream") -> None:
        """Hold back this stream's next work, but not the host, until `other` has done all that it has now."""
        quick_call("cuEventRecord", other._done, other.handle)
        quick_call("cuStreamWaitEvent", self.handle, other._done, 0)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """Record what `enqueue` puts on this stream as a CUDA graph, without running it.

        Returns a function that replays the graph, or None if the work cannot be recorded. `enqueue` must have run
        once before, so that it has nothing left to set up.
        """
        call(driver.cuStreamBeginCapture, self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            try:
                enqueue()
            finally:
                graph = call(driver.cuStreamEndCapture, self.handle)
            executable = call(driver.cuGraphInstantiate, graph, 0)
        except PipelineError:
            return None
        call(driver.cuGraphDestroy, graph)

        def replay() -> None:
            quick_call("cuGraphLaunch", executable, self.handle)

        self._gpu.on_release(replay, driver.cuGraphExecDestroy, executable)
        return replay


class LaunchQueue:
    """Makes the GPU run launches on different streams one after the other.

    Batches that run side by side end together, and the GPU then idles while the host unpacks them all.
    """

    def __init__(self, gpu: Gpu) -> None:
        with gpu.current():
            self._last = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        gpu.on_release(self, driver.cuEventDestroy, self._last)
        self._lock = threading.Lock()

    def append(self, stream: Stream, launch: Callable[[], None]) -> None:
        """Call `launch` now. What it puts on `stream` starts when the launch before it has ended."""
        with self._lock:
            quick_call("cuStreamWaitEvent", stream.handle, self._last, 0)
            launch()
            quick_call("cuEventRecord", self._last, stream.handle)
