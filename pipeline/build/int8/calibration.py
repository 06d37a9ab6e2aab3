"""The result of calibration, and its file."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from pipeline import ownership
from pipeline import spec as specs
from pipeline.build.int8.groups import ScaleGroup
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.qdq import Setting
from pipeline.errors import PipelineError
from pipeline.files import write_atomic
from pipeline.spec import Canvas

log = logging.getLogger("pipeline")

_REVISION = 2  # raise it only when stored calibrations would no longer give the model that they gave


@dataclass(frozen=True)
class Calibration:
    """All that calibration decides. The fields are the keys of its file."""

    inputs: str  # the `fingerprint` of all that it depends on
    settings: tuple[Setting, ...]  # a group without one stays in float
    held_out: tuple[int, ...]  # images, by their place in `images.choose`
    with_objects: int  # in how many images the float model detects something
    logit_shift: float = 0.0  # added to the scores' logits, against their drift
    checksum: str = ""


def fingerprint(
    model: onnx.ModelProto,
    canvas: Canvas,
    groups: Sequence[ScaleGroup],
    image_hashes: Iterable[str],
    options: Int8Options,
) -> str:
    """A hash of all that a calibration depends on.

    Users' calibration files hold it, so the text that is hashed is a file format. It is spelled out here, and must not
    follow a change to the classes that it describes.
    """
    canvas_text = (
        f"Canvas(height={canvas.height}, width={canvas.width}, resize={canvas.resize!r}, pad={canvas.pad}, "
        f"margin={canvas.margin}, smaller={canvas.smaller})"
    )
    groups_text = ", ".join(
        f"Group(tensors={group.tensors}, sources={group.computed}, read={group.convolution_inputs}, "
        f"convolutions={group.convolutions})"
        for group in groups
    )
    settings_text = f"{options.calib_method!r}, {float(options.max_float)}"
    text = f"({_REVISION}, {canvas_text}, [{groups_text}], {list(image_hashes)}, {settings_text})"
    digest = hashlib.sha256(model.graph.SerializeToString())
    digest.update(text.encode())
    return digest.hexdigest()


def load(path: Path | None, inputs: str) -> Calibration | None:
    """The stored calibration, if it is whole and was made from these inputs."""
    if path is None or not path.is_file():
        return None
    try:
        stored = _read(path)
    except PipelineError as error:
        log.warning("warning: %s", error)
        return None
    if stored.inputs != inputs:
        log.info("%s is for other weights, images or settings", path)
        return None
    log.info("Reusing the calibration in %s", path)
    if not all(setting.roundings for setting in stored.settings):
        log.info("It is from an earlier version. Delete it to calibrate again, for a more accurate model.")
    return stored


def check_replaceable(path: Path, overwrite: bool) -> None:
    """Refuse to calibrate if saving the result would replace a file that is not ours, or has been edited."""
    if os.access(path.parent, os.W_OK):  # else `save` only warns
        ownership.check_replaceable(path, overwrite=overwrite, is_ours=_is_whole)


def save(calibration: Calibration, path: Path) -> None:
    """Write the calibration file, or warn: a model in a read-only folder is no reason to lose the build."""
    sealed = replace(calibration, checksum=_checksum(specs.dumps(calibration)))
    try:
        write_atomic(path, specs.dumps(sealed).encode())
    except OSError as error:
        log.warning("warning: cannot save %s (%s), so the next build will calibrate again", path, error.strerror)
    else:
        ownership.record_written(path)


def _read(path: Path) -> Calibration:
    text = path.read_bytes()
    stored = specs.loads(Calibration, text, path, "It cannot be reused.")
    if stored.checksum != _checksum(text):
        raise PipelineError(f"{path} is damaged or edited (its checksum is wrong). It cannot be reused.")
    return stored


def _is_whole(path: Path) -> bool:
    try:
        _read(path)
    except PipelineError:
        return False
    return True


def _checksum(text: str | bytes) -> str:
    """The hash of a file's own fields, whichever version wrote it, with an empty checksum among them."""
    fields = json.loads(text) | {"checksum": ""}
    return hashlib.sha256(json.dumps(fields, indent=1).encode()).hexdigest()
