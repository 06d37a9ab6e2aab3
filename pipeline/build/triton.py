"""A model repository for NVIDIA's Triton Inference Server."""

import hashlib
import json
import logging
import re
from dataclasses import replace
from pathlib import Path

from pipeline import spec as specs
from pipeline.errors import PipelineError
from pipeline.files import write_atomic
from pipeline.graph import onnxfile
from pipeline.models.files import EngineFile, is_engine, read_sidecar
from pipeline.spec import Spec

log = logging.getLogger("pipeline")

ONNX_BATCH = 32
FILES = {"tensorrt_plan": "model.plan", "onnxruntime_onnx": "model.onnx"}


def write_repository(model_path: Path, directory: Path) -> Path:
    """Add the model to the repository `directory`, as version 1 under its file's name. Returns its folder."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", model_path.stem).lstrip(".") or "model"
    folder = directory / name
    _check_replaceable(folder)
    if is_engine(model_path):
        sidecar = read_sidecar(model_path)
        platform, content, spec, batch = "tensorrt_plan", EngineFile.read(model_path).plan, sidecar.spec, sidecar.batch
        log.info("The plan loads only in a Triton with TensorRT %s, on a GPU like %s", sidecar.tensorrt, sidecar.gpu)
    else:
        platform, (content, spec), batch = "onnxruntime_onnx", _without_plugin(model_path), ONNX_BATCH

    lines = [f'name: "{name}"', f'platform: "{platform}"']
    if spec:  # of any other graph, Triton reads the tensors from the plan
        lines += _interface(spec, batch, platform)
        if spec.tail == "runtime":
            log.warning("warning: %s ends at the candidates, so clients must apply the thresholds and NMS", model_path)
    body = "\n".join(lines) + "\n"
    write_atomic(folder / "config.pbtxt", (_stamp(body) + "\n" + body).encode())
    write_atomic(folder / "1" / FILES[platform], content)
    for other in FILES.keys() - {platform}:
        (folder / "1" / FILES[other]).unlink(missing_ok=True)
    if spec:
        write_atomic(folder / "labels.txt", "".join(" ".join(n.splitlines()) + "\n" for n in spec.names).encode())
    log.info("Wrote the Triton model %s", folder)
    return folder


def _without_plugin(path: Path) -> tuple[bytes, Spec]:
    """ONNX Runtime has no EfficientNMS_TRT. The standard tail has the same outputs."""
    from pipeline.graph.tails import attach_tail

    model, spec = onnxfile.load_detector(path)
    if spec.tail == "efficient":
        spec = replace(spec, tail="onnx")
        model = attach_tail(onnxfile.detach_tail(model, spec), spec)
    return model.SerializeToString(), spec


def _interface(spec: Spec, batch: int, platform: str) -> list[str]:
    kept, count, canvas = spec.thresholds.max_det, spec.candidates, spec.canvas
    sides = [-1, -1] if canvas.smaller else [canvas.height, canvas.width]
    shapes = {
        specs.INPUT: [3, *sides],
        **dict(zip(specs.DETECTIONS, ([1], [kept, 4], [kept], [kept]), strict=True)),
        specs.BOXES: [count, 4],
        specs.EXTRAS: [count, spec.extras],
        specs.PROTOS: [spec.extras, -1, -1],
    }
    outputs = spec.boundary if spec.tail == "runtime" else specs.DETECTIONS
    if specs.PROTOS in outputs and platform == "tensorrt_plan":
        outputs = ()  # only the plan knows the prototypes' size, so Triton fills the outputs in from it

    # With batching, Triton wants shapes without the batch; with a fixed batch, it cannot batch and wants them whole.
    lines = ["max_batch_size: 0"] if spec.fixed_batch else [f"max_batch_size: {batch}", "dynamic_batching {}"]
    for role, name in [("input", specs.INPUT), *(("output", name) for name in outputs)]:
        kind = "INT32" if name in (specs.CLASSES, specs.DETECTIONS[0], specs.DETECTIONS[3]) else "FP32"
        dims = ([spec.fixed_batch] if spec.fixed_batch else []) + shapes.get(name, [count])
        lines.append(f'{role} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}')
    description = json.dumps(json.dumps(json.loads(specs.dumps(spec))))  # ASCII, with escapes that protobuf shares
    return [*lines, f'parameters {{ key: "{specs.METADATA_KEY}" value {{ string_value: {description} }} }}']


def _stamp(body: str) -> str:
    return f"# From pipeline, which replaces it only if unedited: {hashlib.sha256(body.encode()).hexdigest():.16}"


def _check_replaceable(folder: Path) -> None:
    config = folder / "config.pbtxt"
    first, _, body = (config.read_text("utf-8", "replace") if config.is_file() else "").partition("\n")
    if folder.is_dir() and any(folder.iterdir()) and first != _stamp(body):
        raise PipelineError(f"{folder} holds another model or an edited config. Move it, or change --triton DIR.")
