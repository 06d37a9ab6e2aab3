"""Living in one process with torch, CuPy and other users of CUDA. None of them is imported here."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

_CUDA_LIBRARIES = ("cupy", "pycuda", "numba.cuda", "jax", "tensorflow", "paddle", "warp", "nvidia.dali")


def _torch_uses_cuda() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)  # absent while torch loads
    return is_initialized is not None and is_initialized()


def may_capture_graph() -> bool:
    """Whether a CUDA graph can be recorded now without harm to the rest of the program.

    While any stream is being captured, CUDA fails every thread's wait for the whole device, such as
    `torch.cuda.synchronize()`. So beside another CUDA library, only the program's sole thread may capture.
    """
    if not _torch_uses_cuda() and not any(name in sys.modules for name in _CUDA_LIBRARIES):
        return True
    program_threads = [thread for thread in threading.enumerate() if not thread.name.startswith("pipeline")]
    return program_threads == [threading.current_thread()]


def caller_state() -> AbstractContextManager[None]:
    """The calling thread's CUDA context, current streams and torch modes, to be entered on another thread."""
    settings: list[Callable[[], AbstractContextManager]] = []
    pycuda: Any = sys.modules.get("pycuda.driver")
    torch: Any = sys.modules.get("torch")
    cupy: Any = sys.modules.get("cupy")
    if pycuda and pycuda.Context.get_current():
        settings.append(partial(_pushed, pycuda.Context.get_current()))
    if torch:
        settings.append(partial(torch.inference_mode, torch.is_inference_mode_enabled()))
        settings.append(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
    if _torch_uses_cuda():
        settings.append(partial(torch.cuda.device, torch.cuda.current_device()))
        settings.append(partial(torch.cuda.stream, torch.cuda.current_stream()))
    if cupy and cupy.cuda.is_available():
        cupy_stream = cupy.cuda.get_current_stream()
        settings.append(partial(cupy.cuda.Device, cupy.cuda.Device().id))
        settings.append(lambda: cupy_stream)
    return _entered(settings)


@contextmanager
def _entered(settings: list[Callable[[], AbstractContextManager]]) -> Iterator[None]:
    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(setting())
        yield


@contextmanager
def _pushed(context: Any) -> Iterator[None]:
    context.push()
    try:
        yield
    finally:
        context.pop()
