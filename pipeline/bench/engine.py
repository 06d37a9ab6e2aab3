"""Timing any engine on its own, as trtexec does."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends.tensorrt.engine import Context, Engine, Shape, open_gpu
from pipeline.backends.tensorrt.launch import carve
from pipeline.bench.layers import layer_report
from pipeline.bench.timing import milliseconds, noise, repeat, spread
from pipeline.errors import PipelineError
from pipeline.gpu import trt
from pipeline.gpu.cuda import call, driver
from pipeline.models.files import EngineFile


class Rig:
    """An engine with its inputs and outputs bound. Needs the GPU's CUDA context to be current."""

    def __init__(self, engine: Engine, shapes: dict[str, Shape], images: np.ndarray | None = None) -> None:
        gpu, self.context, self.stream = engine.gpu, Context(engine), engine.gpu.stream()
        for name, shape in shapes.items():
            self.context.reshape(name, shape)
        blocks = []
        for ports in (engine.inputs, engine.outputs):
            layouts = [(self.context.shape(name), port.dtype) for name, port in ports.items()]
            if any(-1 in shape for shape, _ in layouts):
                raise PipelineError("an output's size depends on the data. Pad it to a fixed size in the ONNX graph.")
            block, arrays, addresses, size = carve(gpu, None, layouts)
            for name, address in zip(ports, addresses, strict=True):
                self.context.bind(name, address)
            blocks.append((block, arrays, size))
        (source, inputs, size_in), (target, self.outputs, size_out) = blocks
        for array in inputs:
            array[...] = noise(array.shape, array.dtype) if images is None else np.resize(images, array.shape)
        self.copy_in = partial(source.upload, self.stream, size_in)
        self.copy_out = partial(target.download, self.stream, size_out)
        self.enqueue = partial(self.context.enqueue, self.stream)
        self.copy_in()
        self.enqueue()
        self.stream.synchronize()
        try:
            self.compute, self.graph = self.stream.capture(self.enqueue), True
        except PipelineError:
            self.compute, self.graph = self.enqueue, False
        self._events = [call(driver.cuEventCreate, 0) for _ in range(4)]
        for event in self._events:
            gpu.own(self, driver.cuEventDestroy, event)

    def on_device(self, *steps: Callable[[], object]) -> list[float]:
        """The milliseconds that each step keeps the GPU busy."""
        events = self._events[: len(steps) + 1]
        call(driver.cuEventRecord, events[0], self.stream.handle)
        for step, event in zip(steps, events[1:], strict=True):
            step()
            call(driver.cuEventRecord, event, self.stream.handle)
        self.stream.synchronize()
        return [call(driver.cuEventElapsedTime, *pair) for pair in pairwise(events)]

    def compute_ms(self, seconds: float) -> float:
        """The time of one batch when batches follow each other without a gap."""
        runs = repeat(lambda: self.on_device(lambda: [self.compute() for _ in range(8)])[0], seconds)
        return float(np.median(runs)) / 8

    def enqueue_ms(self) -> float:
        spent = milliseconds(self.compute)
        self.stream.synchronize()
        return spent

    def layers(self, runs: int = 10) -> list[dict[str, Any]]:
        api, times = trt.api(), defaultdict(list)

        class Profiler(api.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                times[name].append(ms)

        self.context.native.profiler = self._profiler = Profiler()
        self.context.native.enqueue_emits_profile = False  # with auxiliary streams, 8.6 reports only when asked
        for _ in range(runs):
            self.enqueue()
            self.stream.synchronize()
            self.context.native.report_to_profiler()
        inspector = self.context.native.engine.create_engine_inspector()
        inspector.execution_context = self.context.native  # or dynamic shapes hide the formats
        described = json.loads(inspector.get_engine_information(api.LayerInformationFormat.JSON), strict=False)
        details = {layer["Name"]: layer for layer in described["Layers"] if isinstance(layer, dict)}
        return [
            {"name": name, **_kind(details.get(name, {})), "ms": float(np.median(values)) * len(values) / runs}
            for name, values in times.items()
        ]


def _kind(layer: dict[str, Any]) -> dict[str, str]:
    """Engines that other tools built mostly keep only their layers' names."""
    first = (layer.get("Inputs") or layer.get("Outputs") or [{}])[0]
    kinds = f"{first.get('Format/Datatype')} {layer.get('Weights', {}).get('Type')}"
    found = re.search(r"int8|fp16|half|fp32|float|int32|int64|fp8|bool", kinds.lower())
    precision = {"half": "fp16", "float": "fp32"}.get(found[0], found[0]) if found else "unknown"
    return {"type": layer.get("LayerType", "unknown"), "precision": precision}


def bench_engine(
    path: Path,
    ordinal: int,
    batch: int | None,
    shapes: dict[str, Shape],
    images: np.ndarray | None,
    seconds: float,
    layers: bool,
) -> dict[str, Any]:
    gpu = open_gpu(ordinal)
    free, start = gpu.memory()[0], time.perf_counter()
    engine = Engine(EngineFile.read(path), gpu)
    load_seconds = time.perf_counter() - start
    if unknown := shapes.keys() - engine.inputs.keys():
        raise PipelineError(f"the engine has no input {unknown.pop()!r}; it has {', '.join(engine.inputs)}")
    chosen = {}
    for name, port in engine.inputs.items():
        shape = chosen[name] = shapes.get(name) or ((batch, *port.usual[1:]) if batch else port.usual)
        if len(shape) != len(port.most) or np.less(shape, port.least).any() or np.greater(shape, port.most).any():
            raise PipelineError(f"{name} takes shapes from {port.least} to {port.most}, not {shape}. Build for it.")
    count = next((shape[0] for shape in chosen.values() if shape), 1)
    with gpu.current():
        rig = Rig(engine, chosen, images)
        used = free - gpu.memory()[0]
        parts = np.array(repeat(partial(rig.on_device, rig.copy_in, rig.compute, rig.copy_out), seconds / 2))
        copy_in, compute, copy_out = np.median(parts, axis=0).tolist()
        enqueue = float(np.median([rig.enqueue_ms() for _ in range(9)]))
        report = {
            "backend": f"TensorRT {trt.api().__version__} on {gpu.name}",
            "precision": engine.file.sidecar and engine.file.sidecar.precision,
            "shapes": chosen,
            "cuda_graph": rig.graph,
            "images_per_second": count * 1000 / rig.compute_ms(seconds / 2),
            "latency_ms": spread(parts.sum(axis=1).tolist()),
            "split_ms": {"enqueue": enqueue, "copy_in": copy_in, "compute": compute, "copy_out": copy_out},
            "gpu_memory_mib": used / 2**20,
            "load_seconds": load_seconds,
        }
        return report | (layer_report(rig.layers()) if layers else {})
