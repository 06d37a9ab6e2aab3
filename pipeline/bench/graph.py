"""Timing any ONNX file on ONNX Runtime."""

import json
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from pipeline.backends.onnxruntime.backend import OnnxBackend
from pipeline.bench.layers import Layer, precision_named
from pipeline.bench.report import ModelTiming, batch_size
from pipeline.bench.timing import Spread, milliseconds, model_input, repeat
from pipeline.errors import PipelineError, option
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.shapes import Profile, profile_for

_PROFILED_RUNS = 3
_OPERATOR_EVENT = "_kernel_time"  # what follows a node's name in ONNX Runtime's profile


def time_graph(
    path: Path, *, batch: int | None, profile: Profile, photos: np.ndarray | None, seconds: float, layers: bool
) -> ModelTiming:
    """Load an ONNX file and time it at the usual shapes of `profile`. Our detectors run up to their candidates."""
    start = time.perf_counter()
    model, spec = onnxfile.load(path)
    if spec:
        model = onnxfile.detach_tail(model, spec)
    session = open_session(model)
    load_seconds = time.perf_counter() - start

    profile = profile_for(model, spec, batch, profile, usual_batch=1)
    shapes = {}
    inputs = {}
    for value in onnxfile.fed_inputs(model):
        shape = profile[value.name].usual if value.name in profile else ()  # a scalar has no profile
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shapes[value.name] = shape
        inputs[value.name] = model_input(shape, dtype, photos)
    run = partial(session.run, None, inputs)
    try:
        latency = Spread.of(repeat(partial(milliseconds, run), seconds))
    except Exception as error:  # its exception classes share no base
        raise PipelineError(
            f"ONNX Runtime cannot run the graph on {shapes} ({error}). Check {option('shapes')}."
        ) from error
    return ModelTiming(
        backend=OnnxBackend.name,
        shapes=shapes,
        images_per_second=batch_size(shapes) * 1000 / latency.median,
        latency_ms=latency,
        load_seconds=load_seconds,
        layers=_profile_operators(model, inputs) if layers else None,
    )


def _profile_operators(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[Layer]:
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(model, profile=Path(folder) / "profile")
        for _ in range(_PROFILED_RUNS):
            session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_bytes())

    events_by_node = defaultdict(list)
    for event in events:
        if event["name"].endswith(_OPERATOR_EVENT):
            events_by_node[event["name"].removesuffix(_OPERATOR_EVENT)].append(event)
    layers = []
    for name, runs in events_by_node.items():
        node = runs[0]["args"]
        input_types = node.get("input_type_shape") or [{}]  # such as [{"float": [1, 3, 640, 640]}, ...]
        precision = precision_named(" ".join(input_types[0]))
        microseconds = float(np.median([run["dur"] for run in runs]))
        layers.append(Layer(name, node["op_name"], precision, microseconds / 1000))
    return layers
