"""Making the peers' models from Ultralytics' own export. Each file is written beside the one it is made from.

python -m scripts.benchmarks.peer_models export CHECKPOINT.KIND.pt
python -m scripts.benchmarks.peer_models build CHECKPOINT.KIND.onnx OPT_LEVEL
"""

import ast
import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx

from pipeline.build.builder import Settings, prepare_formed
from pipeline.build.forms import formed_graph
from pipeline.build.precision import PinnedTensors
from pipeline.build.side_by_side import time_side_by_side
from pipeline.build.timing_cache import TimingCache, default_path
from pipeline.export.simplify import simplify
from pipeline.files import write_atomic
from pipeline.gpu import trt
from pipeline.gpu.opening import open_gpu
from pipeline.graph.ops import Ops, to_graph, to_model
from pipeline.graph.shapes import parse_shapes, profile_for
from pipeline.spec import DETECTIONS
from scripts.benchmarks.models import PEER_BATCH, PEER_THRESHOLDS, ModelName

_DETECTION_TYPES = (np.int32, np.float32, np.float32, np.int32)
_DYNAMIC_SHAPES = "images:1x3x32x32:32x3x640x640:32x3x672x672"  # their `val` pads a canvas beyond 640
_LITERAL_METADATA = ("stride", "batch", "imgsz", "names", "channels", "args", "kpt_shape")


def export(checkpoint: Path) -> None:
    from ultralytics import YOLO

    kind = ModelName.parse(checkpoint.stem).kind
    shape = {"batch": PEER_BATCH[kind], "dynamic": kind == "dynamic"}
    path = YOLO(checkpoint).export(format="onnx", opset=17, simplify=False, device="cpu", **shape)
    exported = onnx.load(path)
    model = simplify(exported)
    if kind == "plain":
        model = _with_nms_plugin(model)
    onnx.helper.set_model_props(model, _metadata(exported))
    onnx.save(model, path)


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _with_nms_plugin(model: onnx.ModelProto) -> onnx.ModelProto:
    """Append EfficientNMS_TRT to an output of [batch, 4 + classes, anchors]."""
    graph = to_graph(model)
    ops = Ops(graph)
    predictions = graph.outputs[0]
    rows = ops("Transpose", predictions, perm=[0, 2, 1])
    boxes = ops.slice(rows, 0, 4)
    scores = ops.slice(rows, 4, predictions.shape[1])
    graph.outputs = ops(
        "EfficientNMS_TRT",
        boxes,
        scores,
        outputs=len(DETECTIONS),
        score_threshold=PEER_THRESHOLDS.conf,
        iou_threshold=PEER_THRESHOLDS.iou,
        max_output_boxes=PEER_THRESHOLDS.max_det,
        plugin_version="1",
        background_class=-1,
        score_activation=0,
        box_coding=1,  # centre and size
    )
    for output, name, dtype in zip(graph.outputs, DETECTIONS, _DETECTION_TYPES, strict=True):
        output.name = name
        output.dtype = np.dtype(dtype)
    return to_model(graph)


def build(path: Path, opt_level: int) -> None:
    """Build as their exporter does: on TensorRT 8, in FP16 wherever the builder likes."""
    model = onnx.load(path)
    kind = ModelName.parse(path.stem).kind
    profile = parse_shapes([_DYNAMIC_SHAPES]) if kind == "dynamic" else profile_for(model, None, None, {})
    gpu = open_gpu(0)
    settings = Settings("fp16", opt_level, timing_cache=default_path(gpu.name, portable=False), overwrite_cache=True)
    formed = formed_graph(model, None, "fp16", settings.form)
    if formed.pins:
        formed = formed._replace(pins=PinnedTensors(half=set(), exact=set()))
    time_side_by_side(formed, profile, settings, gpu)
    prepared = prepare_formed(trt.new_builder(), formed, profile, settings)
    assert settings.timing_cache
    timings = TimingCache(prepared.config, settings.timing_cache, overwrite=True) if opt_level else None
    plan = prepared.builder.build_serialized_network(prepared.parsed.network, prepared.config)
    if plan is None:
        raise RuntimeError(trt.complaint())
    if timings:
        timings.save()
    header = b"" if kind == "plain" else _ultralytics_header(model)
    write_atomic(path.with_suffix(".engine"), header + bytes(plan))


def _ultralytics_header(model: onnx.ModelProto) -> bytes:
    """What precedes the plan in their engine files: a length, and the metadata as JSON."""
    metadata = _metadata(model)
    fields = {key: ast.literal_eval(metadata[key]) for key in _LITERAL_METADATA if key in metadata}
    text = json.dumps({"task": metadata["task"], **fields}).encode()
    return len(text).to_bytes(4, "little") + text


if __name__ == "__main__":
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
    if sys.argv[1] == "export":
        export(Path(sys.argv[2]))
    else:
        build(Path(sys.argv[2]), int(sys.argv[3]))
