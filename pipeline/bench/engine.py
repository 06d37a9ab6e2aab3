"""Timing any engine on its own, as trtexec does. Importing this needs CUDA."""

import gc
import json
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends.tensorrt.engine import Context, Engine, Port
from pipeline.bench.layers import Layer, engine_layer
from pipeline.bench.report import EngineDetails, ModelTiming, Shapes, Split, batch_size
from pipeline.bench.timing import Spread, milliseconds, model_input, repeat
from pipeline.errors import PipelineError
from pipeline.gpu import trt
from pipeline.gpu.cuda import Gpu, call, driver
from pipeline.gpu.memory import ArrayLayout, PackedArrays
from pipeline.models.files import EngineFile

_BACK_TO_BACK = 8  # batches that are timed as one
_ENQUEUE_RUNS = 9
_PROFILED_RUNS = 10


class EngineTimer:
    """An engine with its inputs filled and its outputs bound. It and its methods need the GPU's context current."""

    def __init__(self, engine: Engine, shapes: Shapes, photos: np.ndarray | None = None) -> None:
        self._gpu = engine.gpu
        self._stream = engine.gpu.stream()
        self._context = Context(engine)
        self._batch = batch_size(shapes)
        for name, shape in shapes.items():
            self._context.reshape(name, shape)
        self._inputs = self._bind(engine.inputs)
        self._outputs = self._bind(engine.outputs)
        for array in self._inputs.host:
            array[...] = model_input(array.shape, array.dtype, photos)
        self._events = [call(driver.cuEventCreate, 0) for _ in range(4)]  # around and between three steps
        for event in self._events:
            engine.gpu.on_release(self, driver.cuEventDestroy, event)

        self._enqueue = partial(self._context.enqueue, self._stream)
        self._inputs.upload(self._stream)
        self._enqueue()
        self._stream.synchronize()
        replay = self._stream.capture(self._enqueue)
        self.has_cuda_graph = replay is not None
        self._compute: Callable[[], None] = replay or self._enqueue

    def images_per_second(self, seconds: float) -> float:
        """The rate of batches that follow each other without a gap, and without copies."""

        def back_to_back() -> None:
            for _ in range(_BACK_TO_BACK):
                self._compute()

        times = repeat(partial(self._gpu_ms, back_to_back), seconds)
        return _BACK_TO_BACK * self._batch * 1000 / float(np.median(times))

    def step_ms(self, seconds: float) -> np.ndarray:
        """[runs,3]: the GPU's time to copy a batch in, to compute, and to copy the outputs out."""
        copy_in = partial(self._inputs.upload, self._stream)
        copy_out = partial(self._outputs.download, self._stream)
        return np.array(repeat(partial(self._gpu_ms, copy_in, self._compute, copy_out), seconds))

    def enqueue_ms(self) -> float:
        """The host's time to start one batch."""
        times = []
        for _ in range(_ENQUEUE_RUNS):
            times.append(milliseconds(self._compute))
            self._stream.synchronize()
        return float(np.median(times))

    def layers(self) -> list[Layer]:
        """Profile each layer. The profiler stays attached, so measure this last."""
        times: dict[str, list[float]] = defaultdict(list)

        class Profiler(trt.api().IProfiler):  # type: ignore[misc]
            def report_layer_time(self, name: str, ms: float) -> None:
                times[name].append(ms)

        self._profiler = Profiler()
        native = self._context.native
        native.profiler = self._profiler
        native.enqueue_emits_profile = False  # with auxiliary streams, 8.6 reports only when asked
        for _ in range(_PROFILED_RUNS):
            self._enqueue()
            self._stream.synchronize()
            native.report_to_profiler()

        descriptions = self._layer_descriptions()
        layers = []
        for name, values in times.items():
            calls_per_run = len(values) / _PROFILED_RUNS
            layers.append(engine_layer(name, descriptions.get(name, {}), float(np.median(values)) * calls_per_run))
        return layers

    def _bind(self, ports: dict[str, Port]) -> PackedArrays:
        layouts = [ArrayLayout(self._context.shape(name), port.dtype) for name, port in ports.items()]
        if any(-1 in layout.shape for layout in layouts):
            raise PipelineError("an output's size depends on the data. Pad it to a fixed size in the ONNX graph.")
        arrays = PackedArrays(self._gpu, layouts)
        for name, pointer in zip(ports, arrays.pointers, strict=True):
            self._context.bind(name, pointer)
        return arrays

    def _gpu_ms(self, *steps: Callable[[], object]) -> list[float]:
        """The time for which each step keeps the GPU busy."""
        events = self._events[: len(steps) + 1]
        call(driver.cuEventRecord, events[0], self._stream.handle)
        for step, event in zip(steps, events[1:], strict=True):
            step()
            call(driver.cuEventRecord, event, self._stream.handle)
        self._stream.synchronize()
        return [call(driver.cuEventElapsedTime, start, end) for start, end in pairwise(events)]

    def _layer_descriptions(self) -> dict[str, dict[str, Any]]:
        native = self._context.native
        inspector = native.engine.create_engine_inspector()
        inspector.execution_context = native  # or dynamic shapes hide the formats
        text = inspector.get_engine_information(trt.api().LayerInformationFormat.JSON)
        layers = json.loads(text, strict=False)["Layers"]
        return {layer["Name"]: layer for layer in layers if isinstance(layer, dict)}


def time_engine(
    path: Path, gpu: Gpu, *, batch: int | None, shapes: Shapes, photos: np.ndarray | None, seconds: float, layers: bool
) -> ModelTiming:
    """Load an engine and time it. An input without one of the `shapes` gets the one it was tuned for, at `batch`."""
    gc.collect()  # a model that is freed meanwhile would be taken off this one's memory
    free_before, _ = gpu.memory()
    start = time.perf_counter()
    engine = Engine(EngineFile.read(path), gpu)
    load_seconds = time.perf_counter() - start
    shapes = _input_shapes(engine, batch, shapes)
    sidecar = engine.file.sidecar

    with gpu.current():
        timer = EngineTimer(engine, shapes, photos)
        free_after, _ = gpu.memory()
        step_ms = timer.step_ms(seconds / 2)
        copy_in, compute, copy_out = np.median(step_ms, axis=0).tolist()
        details = EngineDetails(
            precision=sidecar.precision if sidecar else None,
            cuda_graph=timer.has_cuda_graph,
            split_ms=Split(timer.enqueue_ms(), copy_in, compute, copy_out),
            gpu_memory_mib=(free_before - free_after) / 2**20,
        )
        return ModelTiming(
            backend=f"TensorRT {trt.api().__version__} on {gpu.name}",
            shapes=shapes,
            images_per_second=timer.images_per_second(seconds / 2),
            latency_ms=Spread.of(step_ms.sum(axis=1).tolist()),
            load_seconds=load_seconds,
            layers=timer.layers() if layers else None,
            engine=details,
        )


def _input_shapes(engine: Engine, batch: int | None, given: Shapes) -> Shapes:
    for name in given:
        if name not in engine.inputs:
            raise PipelineError(f"the engine has no input {name!r}; it has {', '.join(engine.inputs)}")
    shapes = {}
    for name, port in engine.inputs.items():
        shape = given.get(name, port.usual)
        if batch and shape:
            shape = (batch, *shape[1:])
        if len(shape) != len(port.most) or np.less(shape, port.least).any() or np.greater(shape, port.most).any():
            raise PipelineError(f"{name} takes shapes from {port.least} to {port.most}, not {shape}. Build for it.")
        shapes[name] = shape
    return shapes
