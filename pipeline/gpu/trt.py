"""The one import point for TensorRT, and the home of what differs between versions 8.6 and 11."""

import ctypes
import logging
from collections import deque
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from pipeline.environment import driver_cuda, is_jetson, providers
from pipeline.errors import PipelineError, install_command, require
from pipeline.gpu.device import check_driver

log = logging.getLogger("pipeline")
_errors: deque[str] = deque(maxlen=3)
_HALF_LAYERS = {"CONVOLUTION", "DECONVOLUTION", "ACTIVATION", "ELEMENTWISE", "POOLING", "RESIZE"}
NEWEST = (11, 0)  # the major version that the extras install
_AMPERE = (8, 0)


def _version(module: Any) -> tuple[int, ...]:
    if getattr(module, "__name__", "") == "tensorrt_rtx":  # it counts its versions from 1, and has the API of 11
        return (11, 0)
    return tuple(int(part) for part in module.__version__.split(".")[:2])


@cache
def api() -> Any:
    """The `tensorrt` module. Raises a `PipelineError` if it is missing, too old, or does not fit the driver."""
    check_driver()
    if driver_cuda() == 12 and "tensorrt-cu13" in dict(providers("tensorrt") or []):
        raise PipelineError(
            "this TensorRT is for CUDA 13, and NVIDIA's driver here is for CUDA 12. Install driver 580 or later, or "
            "run: pip uninstall tensorrt tensorrt-cu13 tensorrt-cu13-libs tensorrt-cu13-bindings, then "
            f"{install_command('gpu-cu12')}"
        )
    if is_jetson() and providers("tensorrt") is None:
        raise PipelineError(
            "this Python does not see JetPack's TensorRT, and pip has none for Jetson. Make the environment with: "
            f"/usr/bin/python3 -m venv --system-site-packages .venv, then {install_command('gpu')}"
        )
    module = require("tensorrt", "gpu")
    if _version(module) < (8, 6):
        raise PipelineError(
            f"TensorRT {module.__version__} is older than 8.6. Upgrade it, or start from an empty environment."
        )
    return module


def check_gpu(name: str, compute_capability: str, version: tuple[int, ...] | None = None) -> None:
    """Raise a `PipelineError` for a GPU that a version of TensorRT (default: this one) no longer supports."""
    version = version or _version(api())
    least = (7, 5)
    if version < (10, 0):
        least = (6, 0)
    elif version < (10, 5):
        least = (7, 0)
    if _as_numbers(compute_capability) < least:
        raise PipelineError(
            f"{name} has compute capability {compute_capability}, and TensorRT {version[0]}.{version[1]} needs "
            f"{least[0]}.{least[1]} or more. Use a newer GPU or an older TensorRT (10.4 takes 7.0, and 8.6 takes 6.0). "
            "On the CPU, use the ONNX file."
        )


def unmet_portable_need(name: str, compute_capability: str) -> str | None:
    """Why this machine's GPU cannot build or run portable engines, as the end of a sentence. None if it can."""
    if _as_numbers(compute_capability) >= _AMPERE and not is_jetson():
        return None
    return f"needs an Ampere or later GPU that is no Jetson, and this is {name}"


def _as_numbers(compute_capability: str) -> tuple[int, ...]:
    return tuple(map(int, compute_capability.split(".")))


@cache
def logger() -> Any:
    """TensorRT's logger. It keeps errors for `complaint`, so that a failure is one message.

    All but its verbose lines, of which a build writes many thousands, also go to our log at the debug level.
    """
    trt = api()
    error = int(trt.ILogger.ERROR)
    info = int(trt.ILogger.INFO)

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) > info:
                return
            log.debug("TensorRT: %s", message)
            if int(severity) <= error:
                _errors.append(" ".join(message.split()))

    instance = Logger()
    if hasattr(trt, "init_libnvinfer_plugins"):  # the lean runtime ships none
        trt.init_libnvinfer_plugins(instance, "")
    return instance


@cache
def runtime() -> Any:
    return api().Runtime(logger())


def complaint() -> str:
    """The last errors that TensorRT logged."""
    text = "; ".join(dict.fromkeys(_errors)) or "no reason given"
    _errors.clear()
    return text


def load_plugins(libraries: Iterable[Path]) -> None:
    """Load libraries whose plugins register themselves."""
    logger()
    for library in libraries:
        try:
            ctypes.CDLL(str(library.resolve()), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise PipelineError(f"cannot load the plugin library ({error}). Build it for this TensorRT.") from error


def has_plugin(name: str) -> bool:
    logger()
    registry = api().get_plugin_registry()
    find = getattr(registry, "get_creator", None) or registry.get_plugin_creator
    found = find(name, "1", "") is not None
    _errors.clear()
    return found


def strongly_typed() -> bool:
    """Whether precision comes from the graph's types (version 10 on) or from builder flags."""
    return _version(api()) >= (10, 0)


def can_type_weakly() -> bool:
    """Whether builder flags can set the precision, as in `allow_int8` and `set_precision`. Version 11 removed them."""
    return _version(api()) < (11, 0)


def shares_profiles() -> bool:
    """Whether the contexts of any engine can use one optimisation profile together."""
    return _version(api()) >= (9, 0)


def scratch_size(engine: Any) -> int:
    """The bytes of device memory that a context of this engine works in."""
    if _version(api()) < (10, 1):
        return engine.device_memory_size
    return engine.device_memory_size_v2


def new_context(engine: Any, scratch: int) -> Any:
    """An execution context that works in `scratch_size` bytes at the address `scratch`; None on failure."""
    trt = api()
    if _version(trt) < (10, 1):
        context = engine.create_execution_context_without_device_memory()
        if context is not None:
            context.device_memory = scratch
    else:
        context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is not None:
            context.set_device_memory(scratch, scratch_size(engine))
    return context


def new_builder() -> Any:
    return api().Builder(logger())


def new_network(builder: Any, weakly_typed: bool = False) -> Any:
    """An empty network. It is weakly typed before version 10, and on request where `can_type_weakly`."""
    flags = api().NetworkDefinitionCreationFlag
    if not strongly_typed():
        return builder.create_network(1 << int(flags.EXPLICIT_BATCH))
    if weakly_typed:
        return builder.create_network(0)
    return builder.create_network(1 << int(flags.STRONGLY_TYPED))


def new_config(builder: Any) -> Any:
    trt = api()
    config = builder.create_builder_config()
    if not strongly_typed():
        # As in later versions: no cuBLAS or cuDNN, which cost hundreds of MiB at run time.
        sources = trt.TacticSource
        config.set_tactic_sources(1 << int(sources.EDGE_MASK_CONVOLUTIONS) | 1 << int(sources.JIT_CONVOLUTIONS))
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    return config


class PhaseListener(Protocol):
    """What is told of a build's phases, which nest. It is called on the builder's threads."""

    def phase_start(self, phase: str, steps: int) -> None: ...

    def step_complete(self, phase: str, step: int) -> bool:
        """Returns whether the build should go on."""

    def phase_finish(self, phase: str) -> None: ...


def report_phases(config: Any, listener: PhaseListener) -> bool:
    """Make the builder call `listener`. False before version 10, which cannot."""
    trt = api()
    if _version(trt) < (10, 0):
        return False

    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        def phase_start(self, phase: str, _parent: str | None, steps: int) -> None:
            listener.phase_start(phase, steps)

        def step_complete(self, phase: str, step: int) -> bool:
            return listener.step_complete(phase, step)

        def phase_finish(self, phase: str) -> None:
            listener.phase_finish(phase)

    config.progress_monitor = Monitor()  # the config keeps it alive
    return True


def allow_int8(config: Any) -> None:
    """For a weakly typed build. Not FP16 too: among Q/DQ nodes TensorRT 8 drops all pins, and would round the boxes."""
    config.set_flag(api().BuilderFlag.INT8)


def set_precision(network: Any, config: Any, half: set[str], exact: set[str]) -> None:
    """For a weakly typed build: compute the tensors named in `half` in FP16, and those from `exact` on in FP32.

    Left to choose, TensorRT takes longer to build, and at level 0 it leaves some convolutions in FP32.
    """
    trt = api()
    exact = set(exact)
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in network:
        inputs = [layer.get_input(i) for i in range(layer.num_inputs)]
        inputs = [tensor for tensor in inputs if tensor is not None]
        outputs = [layer.get_output(i) for i in range(layer.num_outputs)]
        floats = [tensor for tensor in inputs + outputs if tensor.dtype == trt.float32]
        if layer.type in (trt.LayerType.SHAPE, trt.LayerType.NMS):
            continue  # they yield only integers, and accept no precision
        if any(tensor.name in exact for tensor in floats):
            exact.update(tensor.name for tensor in outputs)
            if inputs and inputs[0].dtype == trt.float32:
                layer.precision = trt.float32
            for index, tensor in enumerate(outputs):
                if tensor.dtype == trt.float32:
                    layer.set_output_type(index, trt.float32)
        elif layer.type.name in _HALF_LAYERS and outputs[0].name in half and outputs[0].dtype == trt.float32:
            layer.precision = trt.float16
