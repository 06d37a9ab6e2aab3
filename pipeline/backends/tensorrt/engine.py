"""A loaded engine, and execution contexts to run it in. Importing this needs neither TensorRT nor CUDA."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.errors import InternalError, PipelineError
from pipeline.gpu import trt
from pipeline.gpu.opening import open_gpu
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


def open_engine(path: Path, ordinal: int) -> "Engine":
    return Engine(EngineFile.read(path), open_gpu(ordinal))


class Engine:
    """A deserialised plan, with its `inputs` and `outputs` by name."""

    def __init__(self, file: EngineFile, gpu: "Gpu") -> None:
        self.file = file
        self.gpu = gpu
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self._contexts_made = count()
        self._check_machine()
        # TensorRT's objects are held only in lists that are emptied while their CUDA context is current.
        self._held: list[Any] = []
        gpu.on_release(self, self._held.clear)
        with gpu.current():
            self._held.append(self._deserialize())
            self._read_ports()

    @property
    def native(self) -> Any:
        """TensorRT's `ICudaEngine`."""
        return self._held[0]

    def native_for_context(self) -> Any:
        """The engine for one more context. On TensorRT 8, only engines that we built let contexts share a profile."""
        is_first = next(self._contexts_made) == 0
        if is_first or self.file.sidecar or trt.shares_profiles():
            return self.native
        return self._deserialize()

    def _check_machine(self) -> None:
        made = self.file.sidecar
        if made is None:
            return
        version = trt.api().__version__
        if made.tensorrt != version:
            raise self.file.unusable(f"it was built with TensorRT {made.tensorrt}, and this is {version}")
        if made.portable:
            need = trt.unmet_portable_need(self.gpu.name, self.gpu.compute_capability)
            if need:
                to_rebuild = replace(self.file, sidecar=replace(made, portable=False))
                raise to_rebuild.unusable(f"a portable engine {need}")
        elif made.compute_capability != self.gpu.compute_capability:
            raise self.file.unusable(f"it was built for another kind of GPU ({made.gpu}, not {self.gpu.name})")

    def _deserialize(self) -> Any:
        engine = trt.runtime().deserialize_cuda_engine(self.file.plan)
        if engine is not None:
            return engine
        reason = trt.complaint()
        _check_memory(reason)
        if "plugin" in reason.lower():
            raise self.file.unusable(f"a plugin that it needs is not loaded ({reason})")
        raise self.file.unusable(f"it is damaged, or made for another TensorRT or GPU ({reason})")

    def _read_ports(self) -> None:
        engine = self.native
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = _dtype(engine.get_tensor_dtype(name))
            shape = tuple(engine.get_tensor_shape(name))
            if engine.get_tensor_mode(name) != trt.api().TensorIOMode.INPUT:
                self.outputs[name] = Port(dtype, shape)
            elif -1 in shape:
                self.inputs[name] = Port(dtype, shape, *map(tuple, engine.get_tensor_profile_shape(name, 0)))
            else:
                self.inputs[name] = Port(dtype, shape, shape, shape, shape)


class Workspace:
    """The scratch memory and auxiliary streams of a running engine. Contexts that never run at once can share one.

    The auxiliary streams that TensorRT would make itself are blocking. While a CUDA graph is captured, those break
    all other use of the default stream, which is where torch works.
    """

    def __init__(self, engine: Engine) -> None:
        from pipeline.gpu.memory import Buffer

        self.scratch = Buffer(engine.gpu, trt.scratch_size(engine.native))
        self._streams = [engine.gpu.stream() for _ in range(engine.native.num_aux_streams)]
        self.stream_handles = [int(stream.handle) for stream in self._streams]


class Context:
    """An execution context. It and its methods need the GPU's CUDA context to be current."""

    def __init__(self, engine: Engine, workspace: Workspace | None = None) -> None:
        self._workspace = workspace or Workspace(engine)
        self._held = [engine.native_for_context()]
        engine.gpu.on_release(self, self._held.clear)
        self._held.append(trt.new_context(self._held[0], self._workspace.scratch.pointer))
        _check(self.native is not None, "create a context")

    @property
    def native(self) -> Any:
        """TensorRT's `IExecutionContext`."""
        return self._held[1]

    def reshape(self, name: str, shape: Shape) -> None:
        _check(self.native.set_input_shape(name, shape), f"give {name} the shape {shape}")

    def shape(self, name: str) -> Shape:
        return tuple(self.native.get_tensor_shape(name))

    def bind(self, name: str, pointer: int) -> None:
        _check(self.native.set_tensor_address(name, pointer), f"bind {name}")

    def enqueue(self, stream: "Stream") -> None:
        if self._workspace.stream_handles:
            self.native.set_aux_streams(self._workspace.stream_handles)  # they hold for one call
        _check(self.native.execute_async_v3(int(stream.handle)), "run the engine")


def _check(success: bool, action: str) -> None:
    if not success:
        reason = trt.complaint()
        _check_memory(reason)
        raise InternalError(f"TensorRT could not {action} ({reason})")


def _check_memory(reason: str) -> None:
    if "outofmemory" in reason.lower().replace(" ", ""):
        from pipeline.gpu.cuda import out_of_memory

        raise out_of_memory()


def _dtype(kind: Any) -> np.dtype:
    """NumPy's type for one of TensorRT's. `tensorrt.nptype` of 8.6 uses names that NumPy has dropped."""
    name = {"FLOAT": "float32", "HALF": "float16"}.get(kind.name, kind.name.lower())
    if name not in np.sctypeDict:
        raise PipelineError(f"the engine has an input or output of type {kind.name}. Build it with FP32 ones.")
    return np.dtype(name)
