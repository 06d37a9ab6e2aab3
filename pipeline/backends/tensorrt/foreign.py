"""Engines that other tools built: a description from their inputs, outputs and header, where those leave no doubt."""

import logging

import numpy as np

from pipeline import spec as specs
from pipeline.backends.nms import Candidates
from pipeline.backends.tensorrt.engine import Engine
from pipeline.classes import as_names
from pipeline.errors import PipelineError, command
from pipeline.spec import Canvas, Origin, Spec, Thresholds

log = logging.getLogger("pipeline")
_NUMBERS = tuple(map(str, range(10_000)))  # names for an engine that does not say how many classes it has
_ORIGIN = Origin("MODEL", "")
_END_TO_END_COLUMNS = 6  # a box, its score and its class


def describe_engine(engine: Engine) -> Spec:
    """The description in an engine's sidecar, or else the one reading that fits the engine."""
    file = engine.file
    if file.sidecar and file.sidecar.spec:
        return file.sidecar.spec
    sidecar = specs.sidecar_path(file.path).name
    if not file.sidecar and _is_ours(engine):
        raise PipelineError(
            f"{file.path} needs {sidecar} beside it, which has its class names, preprocessing and thresholds. "
            f"Copy that too, or build the engine again: {command('build', 'MODEL.onnx', '-o', file.path)}"
        )
    spec = _describe_foreign(engine)
    if spec is None:
        outputs = ", ".join(f"{name} {list(port.shape)}" for name, port in engine.outputs.items())
        raise PipelineError(
            f"cannot tell what the outputs of {file.path} mean ({outputs}). If {sidecar} was left behind, copy it "
            f"too; else build from the model's checkpoint or ONNX file: {command('export', 'MODEL')}"
        )
    return spec


def _is_ours(engine: Engine) -> bool:
    """A plan keeps the names of its network and its tensors. Only our graphs have the candidates'."""
    return engine.native.name == specs.NETWORK_NAME or specs.BOXES.encode() in engine.file.plan


def _describe_foreign(engine: Engine) -> Spec | None:
    image = engine.inputs.get(specs.INPUT)
    if not image or len(engine.inputs) > 1 or len(image.usual) != 4 or image.usual[1] != 3 or image.dtype.kind != "f":
        return None
    canvas = Canvas(*image.usual[2:])
    if set(engine.outputs) == set(specs.DETECTIONS):
        log.info("%s has no description: taking YOLOv7's preprocessing, and numbers for names", engine.file.path.name)
        thresholds = Thresholds(conf=0, max_det=engine.outputs["det_scores"].shape[1])
        return Spec("end-to-end engine", _NUMBERS, canvas, 0, 0, _ORIGIN, thresholds=thresholds, max_det_chosen=False)
    return _describe_ultralytics(engine, canvas)


def _describe_ultralytics(engine: Engine, canvas: Canvas) -> Spec | None:
    header = engine.file.header or {}
    shape = next(iter(engine.outputs.values())).shape
    if len(engine.outputs) != 1 or len(shape) != 3 or header.get("task", "detect") != "detect":
        return None
    if "rtdetr" in str(header.get("description", "")).lower().replace("-", ""):
        return None
    anchors = sum((canvas.height // stride) * (canvas.width // stride) for stride in (8, 16, 32))
    if header.get("names"):
        names = as_names(header["names"], engine.file.path)
    elif not header and "output0" in engine.outputs and shape[1] == 4 + 80 and shape[2] in (anchors, -1):
        names = _NUMBERS[:80]
    else:
        return None
    end_to_end = shape[2] == _END_TO_END_COLUMNS
    if not end_to_end and shape[1] != 4 + len(names):
        return None
    return Spec(
        "Ultralytics engine", names, canvas, 0, 0, _ORIGIN, tail="runtime", end_to_end=end_to_end, max_det_chosen=False
    )


def ultralytics_candidates(spec: Spec, output: np.ndarray) -> Candidates:
    """The decoded output of an Ultralytics engine: the best rows of an end-to-end head, or else all anchors."""
    output = output.astype(np.float32, copy=False)
    if spec.end_to_end:
        return Candidates(output[..., :4], output[..., 4], output[..., 5].astype(np.int32))
    centres = output[:, :2]
    half_sizes = output[:, 2:4] / 2
    scores = output[:, 4:]
    boxes = np.concatenate([centres - half_sizes, centres + half_sizes], axis=1).transpose(0, 2, 1)
    return Candidates(boxes, scores.max(axis=1), scores.argmax(axis=1).astype(np.int32))
