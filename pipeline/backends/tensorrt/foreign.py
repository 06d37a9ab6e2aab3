"""Engines that other tools built: a description from their inputs, outputs and header, where those leave no doubt."""

import logging

import numpy as np

from pipeline import spec as specs
from pipeline.backends.tensorrt.engine import Engine
from pipeline.errors import PipelineError, command
from pipeline.spec import Canvas, Origin, Spec, Thresholds

log = logging.getLogger("pipeline")
_NUMBERS = tuple(map(str, range(10_000)))  # names for an engine that does not say how many classes it has


def recognise(engine: Engine) -> Spec:
    file, outputs = engine.file, engine.outputs
    if file.sidecar and file.sidecar.spec:
        return file.sidecar.spec
    header = file.header or {}
    ports = ", ".join(f"{name} {list(port.shape)}" for name, port in outputs.items())
    refusal = PipelineError(
        f"cannot tell what the outputs of {file.path} mean ({ports}). If {specs.sidecar_path(file.path).name} was "
        f"left behind, copy it too; else build from the model's checkpoint or ONNX file: {command('export', 'MODEL')}"
    )
    image = engine.inputs.get(specs.INPUT)
    if not image or len(engine.inputs) > 1 or len(image.usual) != 4 or image.usual[1] != 3 or image.dtype.kind != "f":
        raise refusal
    height, width = image.usual[2:]
    canvas, origin = Canvas(height, width), Origin("MODEL", "")
    stored = header.get("names")
    names = tuple(map(str, stored.values() if isinstance(stored, dict) else stored or ()))

    if set(outputs) == set(specs.DETECTIONS):
        log.info("%s has no description: taking YOLOv7's preprocessing, and numbers for names", file.path.name)
        limits = Thresholds(conf=0, max_det=outputs["det_scores"].shape[1])
        return Spec("end-to-end engine", _NUMBERS, canvas, 0, 0, origin, thresholds=limits)
    if set(outputs) == {specs.BOXES, specs.SCORES, specs.CLASSES}:
        raise refusal  # ours, but only its sidecar knows whether it needs NMS
    shape = next(iter(outputs.values())).shape
    if len(outputs) != 1 or len(shape) != 3 or header.get("task", "detect") != "detect":
        raise refusal
    if "rtdetr" in str(header.get("description", "")).lower().replace("-", ""):
        raise refusal
    anchors = sum((height // stride) * (width // stride) for stride in (8, 16, 32))
    if not header and "output0" in outputs and shape[1] == 84 and shape[2] in (anchors, -1):
        names = _NUMBERS[:80]
    if names and shape[1] == 4 + len(names) and shape[2] != 6:
        return Spec("Ultralytics engine", names, canvas, 0, 0, origin, tail="runtime")
    if names and shape[2] == 6:
        return Spec("Ultralytics engine", names, canvas, 0, 0, origin, tail="runtime", end_to_end=True)
    raise refusal


def candidates(spec: Spec, raw: np.ndarray) -> list[np.ndarray]:
    """Boxes, scores and classes from the decoded output of an Ultralytics engine."""
    raw = raw.astype(np.float32, copy=False)
    if spec.end_to_end:
        return [raw[..., :4], raw[..., 4], raw[..., 5].astype(np.int32)]
    centre, half, scores = raw[:, :2], raw[:, 2:4] / 2, raw[:, 4:]
    boxes = np.concatenate([centre - half, centre + half], axis=1).transpose(0, 2, 1)
    return [boxes, scores.max(axis=1), scores.argmax(axis=1).astype(np.int32)]
