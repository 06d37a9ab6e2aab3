"""Timing any ONNX file on ONNX Runtime."""

import json
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.backends.onnxruntime.backend import OnnxBackend
from pipeline.bench.layers import layer_report
from pipeline.bench.timing import milliseconds, noise, repeat, spread
from pipeline.errors import PipelineError
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.shapes import Profile, profile_for


def bench_onnx(
    path: Path, batch: int | None, shapes: Profile, images: np.ndarray | None, seconds: float, layers: bool
) -> dict[str, Any]:
    start = time.perf_counter()
    model, spec = onnxfile.load(path)
    model = onnxfile.detach_tail(model, spec) if spec else model
    runner = open_session(model)
    load_seconds = time.perf_counter() - start
    chosen = {name: usual for name, (_, usual, _) in profile_for(model, spec, batch, shapes, usual_batch=1).items()}
    types = {i.name: onnx.helper.tensor_dtype_to_np_dtype(i.type.tensor_type.elem_type) for i in model.graph.input}
    feed = {
        name: noise(shape, types[name]) if images is None else np.resize(images, shape)
        for name, shape in chosen.items()
    }
    try:
        times = repeat(partial(milliseconds, partial(runner.run, None, feed)), seconds)
    except Exception as error:  # its exception classes share no base
        raise PipelineError(f"ONNX Runtime cannot run the graph on {chosen} ({error}). Check --shapes.") from error
    report = {
        "backend": OnnxBackend.name,
        "shapes": chosen,
        "images_per_second": next(iter(chosen.values()))[0] * 1000 / float(np.median(times)),
        "latency_ms": spread(times),
        "load_seconds": load_seconds,
    }
    return report | (layer_report(_layers(model, feed)) if layers else {})


def _layers(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        runner = open_session(model, profile=Path(folder) / "profile")
        for _ in range(3):
            runner.run(None, feed)
        events = json.loads(Path(runner.end_profiling()).read_bytes())
    times = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            kind = next(iter((event["args"].get("input_type_shape") or [{"unknown": None}])[0]))
            name = event["name"].removesuffix("_kernel_time")
            times[name, event["args"]["op_name"], {"float": "fp32"}.get(kind, kind)].append(event["dur"] / 1000)
    return [
        {"name": name, "type": op, "precision": precision, "ms": float(np.median(values))}
        for (name, op, precision), values in times.items()
    ]
