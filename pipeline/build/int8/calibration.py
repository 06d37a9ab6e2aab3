"""The result of calibration, and its file."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from pipeline import spec as specs
from pipeline.build.int8.options import Options
from pipeline.build.int8.placement import Group
from pipeline.build.int8.qdq import Setting
from pipeline.errors import PipelineError
from pipeline.files import write_atomic

log = logging.getLogger("pipeline")

_REVISION = 2  # raise it when the same inputs would give another calibration


@dataclass(frozen=True)
class Calibration:
    inputs: str  # the `fingerprint` of all that it depends on
    settings: tuple[Setting, ...]  # a group without one stays in float
    held_out: tuple[int, ...]  # images, by their place in `images.choose`
    with_objects: int  # in how many images the float model detects something
    checksum: str = ""


def fingerprint(
    model: onnx.ModelProto, spec: specs.Spec, groups: Sequence[Group], images: Iterable[str], options: Options
) -> str:
    digest = hashlib.sha256(model.graph.SerializeToString())
    digest.update(repr((_REVISION, spec.canvas, groups, list(images), options.method, options.max_float)).encode())
    return digest.hexdigest()


def load(path: Path | None, inputs: str) -> Calibration | None:
    """The stored calibration, if it is whole and was made from these inputs."""
    if path is None or not path.is_file():
        return None
    try:
        stored = specs.loads(Calibration, path.read_bytes(), path, "Calibrating again.")
        if stored != _sealed(stored):
            raise PipelineError(f"{path} is damaged (its checksum is wrong). Calibrating again.")
    except PipelineError as error:
        log.warning("warning: %s", error)
        return None
    if stored.inputs != inputs:
        log.info("%s is for other weights, images or settings", path)
        return None
    log.info("Reusing the calibration in %s", path)
    return stored


def save(calibration: Calibration, path: Path) -> None:
    try:
        write_atomic(path, specs.dumps(_sealed(calibration)).encode())
    except OSError as error:  # the model may lie in a read-only folder, which is no reason to lose the build
        log.warning("warning: cannot save %s (%s), so the next build will calibrate again", path, error.strerror)


def _sealed(calibration: Calibration) -> Calibration:
    text = specs.dumps(replace(calibration, checksum=""))
    return replace(calibration, checksum=hashlib.sha256(text.encode()).hexdigest())
