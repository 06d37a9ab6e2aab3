"""A loaded engine, and a context to run it in."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.errors import PipelineError
from pipeline.gpu import trt
from pipeline.gpu.device import gpu_count
from pipeline.models.files import EngineFile

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu, Stream

Shape = tuple[int, ...]


class Port(NamedTuple):
    """An input or output. Only inputs have the shapes of the optimisation profile."""

    dtype: np.dtype
    shape: Shape  # -1 where dynamic
    least: Shape = ()
    usual: Shape = ()
    most: Shape = ()


def open_gpu(ordinal: int) -> "Gpu":
    """A GPU on which TensorRT works."""
    try:
        trt.api()  # first, since asking for a GPU waits for the driver, which `wake` may be starting meanwhile
    finally:
        if not gpu_count():
            raise PipelineError("there is no NVIDIA GPU here, or no driver for it. On the CPU, use the ONNX file.")
    from pipeline.gpu.cuda import Gpu

    return Gpu(ordinal)


def open_engine(path: Path, ordinal: int) -> "Engine":
    return Engine(EngineFile.read(path), open_gpu(ordinal))


class Engine:
    def __init__(self, file: EngineFile, gpu: "Gpu") -> None:
        self.file, self.gpu, self._taken = file, gpu, count()
        api = trt.api()
        if made := file.sidecar:
            if made.tensorrt != api.__version__:
                raise file.unusable(f"it was built with TensorRT {made.tensorrt}, and this is {api.__version__}")
            if made.compute_capability != gpu.compute_capability:
                raise file.unusable(f"it was built for another kind of GPU ({made.gpu}, not {gpu.name})")
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        # TensorRT's objects are held only in lists that are emptied while their CUDA context is current.
        self._held: list[Any] = []
        gpu.own(self, self._held.clear)
        with gpu.current():
            self._held.append(engine := self._load())
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
                port = Port(_dtype(engine.get_tensor_dtype(name)), tuple(engine.get_tensor_shape(name)))
                if engine.get_tensor_mode(name) == api.TensorIOMode.INPUT:
                    shapes = engine.get_tensor_profile_shape(name, 0) if -1 in port.shape else [port.shape] * 3
                    self.inputs[name] = Port(port.dtype, port.shape, *map(tuple, shapes))
                else:
                    self.outputs[name] = port

    def take(self) -> Any:
        """The engine for one more context. On TensorRT 8, only engines that we built let contexts share a profile."""
        first = next(self._taken) == 0
        return self._held[0] if first or self.file.sidecar or trt.shares_profiles() else self._load()

    def _load(self) -> Any:
        engine = trt.runtime().deserialize_cuda_engine(self.file.plan)
        if engine is None:
            reason = trt.complaint()
            _check_memory(reason)
            if "plugin" in reason.lower():
                raise self.file.unusable(f"a plugin that it needs is not loaded ({reason})")
            raise self.file.unusable(f"it is damaged, or made for another TensorRT or GPU ({reason})")
        return engine


class Context:
    """An execution context. Its methods need the GPU's CUDA context to be current."""

    def __init__(self, engine: Engine) -> None:
        self._held = [engine.take()]
        engine.gpu.own(self, self._held.clear)
        self._held.append(self._held[0].create_execution_context())
        self._check(self.native is not None, "create a context")

    @property
    def native(self) -> Any:
        return self._held[1]

    def reshape(self, name: str, shape: Shape) -> None:
        self._check(self.native.set_input_shape(name, shape), f"give {name} the shape {shape}")

    def shape(self, name: str) -> Shape:
        return tuple(self.native.get_tensor_shape(name))

    def bind(self, name: str, pointer: int) -> None:
        self._check(self.native.set_tensor_address(name, pointer), f"bind {name}")

    def enqueue(self, stream: "Stream") -> None:
        self._check(self.native.execute_async_v3(int(stream.handle)), "run the engine")

    @staticmethod
    def _check(success: bool, action: str) -> None:
        if not success:
            reason = trt.complaint()
            _check_memory(reason)
            raise PipelineError(f"TensorRT could not {action} ({reason})")


def _check_memory(reason: str) -> None:
    if "outofmemory" in reason.lower().replace(" ", ""):
        from pipeline.gpu.cuda import OUT_OF_MEMORY

        raise PipelineError(OUT_OF_MEMORY)


def _dtype(kind: Any) -> np.dtype:
    """Not `tensorrt.nptype`, which in 8.6 uses names that NumPy has dropped."""
    name = {"FLOAT": "float32", "HALF": "float16"}.get(kind.name, kind.name.lower())
    if name not in np.sctypeDict:
        raise PipelineError(f"the engine has an input or output of type {kind.name}. Build it with FP32 ones.")
    return np.dtype(name)
