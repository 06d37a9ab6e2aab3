"""The whole export: source, network, candidates, tail, self-check, file."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import onnx

from pipeline.classes import check_name_count
from pipeline.errors import PipelineError, option, require
from pipeline.export.candidates import add_candidates, candidate_count
from pipeline.export.check import Reference, check
from pipeline.export.foreign import Options, adopt
from pipeline.export.heads.base import Network
from pipeline.export.sizes import Size, show_size
from pipeline.files import sha256
from pipeline.graph import onnxfile
from pipeline.graph.tails import attach_tail
from pipeline.spec import Origin, Spec, Tail, Task, Thresholds

log = logging.getLogger("pipeline")


@dataclass(frozen=True)
class Request:
    """What the user asked for. Whatever is left out follows from the model."""

    size: Size | None = None
    aspect: bool = False
    names: tuple[str, ...] | None = None
    tail: Tail | Literal["none"] | None = None
    thresholds: dict[str, Any] = field(default_factory=dict)  # fields of `Thresholds`
    foreign: Options | None = None  # how to read an ONNX file made elsewhere
    foreign_flags: tuple[str, ...] = ()  # the flags given that only such a file can honour


def output_path(source: Path, given: Path | None) -> Path:
    """Where the export goes: never over its source, and over another tool's file only on request."""
    target = given or source.with_suffix(".e2e.onnx" if _is_onnx(source) else ".onnx")
    if not _is_onnx(target) or target.is_dir():
        raise PipelineError(f"-o takes the name of an .onnx file, not {target}")
    if target.exists() and target.samefile(source):
        raise PipelineError(f"{target} is the input. Name another output with -o.")
    if target.exists() and not given and not onnxfile.is_ours(target):
        raise PipelineError(f"{target} exists and was not made by this command. Name the output with -o.")
    return target


def convert(source: Path, target: Path, request: Request) -> Spec:
    Thresholds(**request.thresholds)  # refuse bad values before the slow part
    model, spec = onnxfile.load(source) if _is_onnx(source) else (None, None)
    if request.foreign_flags and (model is None or spec):
        raise PipelineError(
            f"{', '.join(request.foreign_flags)}: only for ONNX files made by other tools, and {source} "
            "describes itself. Leave that out."
        )
    if model and spec:
        model, spec = _change_tail(model, spec, request)
    else:
        network, reference = _adopt(source, request) if model else _open_checkpoint(source, request)
        tail = _tail(request, network.head.task, network.head.end_to_end, "efficient")
        origin = Origin(source.name, sha256(source))
        own = getattr(network, "thresholds", {})  # those of an NMS that a foreign file came with
        model, spec = add_candidates(network, Thresholds(**own | request.thresholds), tail, origin)
        spec = replace(spec, max_det_chosen="max_det" in request.thresholds)
        model = attach_tail(model, spec)
        log.info("Checking the graph against %s", source.name)
        check(model, spec, reference)
    onnxfile.save(model, spec, target)
    return spec


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _open_checkpoint(source: Path, request: Request) -> tuple[Network, Reference]:
    require("torch", "export")
    from pipeline.export.checkpoints.trace import open_checkpoint

    network, reference = open_checkpoint(source, request.size, request.aspect, request.tail == "none")
    network.names = check_name_count(request.names or network.names, len(network.names))
    return network, reference


def _adopt(source: Path, request: Request) -> tuple[Network, Reference]:
    if request.aspect:
        raise PipelineError("--aspect needs the PyTorch checkpoint: an ONNX file has its size built in")
    return adopt(source, request.foreign)


def _tail(request: Request, task: Task, end_to_end: bool, default: Tail) -> Tail:
    if end_to_end and (flags := [f"--{name}" for name in ("iou", "agnostic") if name in request.thresholds]):
        raise PipelineError(f"this model needs no NMS, so {' and '.join(flags)} would do nothing. Leave that out.")
    if request.tail == "none":
        if not end_to_end:
            raise PipelineError(
                "this ONNX file holds a head that needs NMS. "
                f"Leave out {option('nms', 'none')}, or give it with a YOLOv10 or YOLO26 checkpoint."
            )
        return "efficient" if task == "detect" else "runtime"
    if task == "detect":
        return request.tail or default
    if request.tail not in (None, "runtime"):
        raise PipelineError(f"--nms {request.tail} yields only upright boxes. For a {task} model use --nms runtime.")
    return "runtime"


def _change_tail(model: onnx.ModelProto, spec: Spec, request: Request) -> tuple[onnx.ModelProto, Spec]:
    """One of our own files with other thresholds, names or tail. Its network was checked when it was made."""
    canvas = spec.canvas
    size = canvas.height, canvas.width
    if request.size not in (None, size) or (request.aspect and not canvas.smaller):
        raise PipelineError(f"this file's size, {show_size(size)}, is built in. Export {spec.origin.name} instead.")
    tail = _tail(request, spec.task, spec.end_to_end, spec.tail)
    thresholds = replace(spec.thresholds, **request.thresholds)
    rows, columns = canvas.least
    count = candidate_count(
        thresholds, tail, spec.anchors * rows * columns // (canvas.height * canvas.width), spec.end_to_end
    )
    names = check_name_count(request.names or spec.names, len(spec.names))
    chosen = spec.thresholds.max_det != 100 if spec.max_det_chosen is None else spec.max_det_chosen
    spec = replace(spec, max_det_chosen=chosen or "max_det" in request.thresholds)
    spec = replace(spec, names=names, tail=tail, thresholds=thresholds, candidates=count)
    return attach_tail(onnxfile.detach_tail(model, spec), spec), spec
