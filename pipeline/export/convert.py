"""The whole export: source, network, candidates, tail, self-check, file."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from pipeline import ownership
from pipeline.classes import check_name_count, read_names
from pipeline.errors import PipelineError, option, require
from pipeline.export.candidates import add_candidates, candidate_count
from pipeline.export.check import Reference, check
from pipeline.export.foreign import ForeignOptions, adopt
from pipeline.export.heads.base import Network
from pipeline.export.options import ExportOptions, Nms
from pipeline.export.sizes import parse_size, show_size
from pipeline.files import sha256
from pipeline.graph import onnxfile
from pipeline.graph.tails import attach_tail
from pipeline.models.download import locate
from pipeline.models.files import WEIGHTS, default_onnx_name
from pipeline.spec import Origin, Spec, Tail, Task, Thresholds
from pipeline.text import counted

log = logging.getLogger("pipeline")


def export_model(
    source: str | Path,
    *,
    output: str | Path | None = None,
    imgsz: int | str | Sequence[int] | None = None,
    aspect: bool = False,
    conf: float | None = None,
    iou: float | None = None,
    max_det: int | None = None,
    agnostic: bool | None = None,
    nms: Nms | None = None,
    names: str | Path | Sequence[str] | Mapping[int, str] | None = None,
    foreign: ForeignOptions | None = None,
    overwrite: bool = False,
) -> Path:
    """Turn a checkpoint or an ONNX file into one ONNX detector, and check it against its source.

    If `source` is an earlier export, its thresholds, names and tail keep their values unless they are given.

    Args:
        source: a PyTorch checkpoint, an ONNX file, or a published name such as "yolo11n.pt", which is downloaded
            into ./weights.
        output: the file to write. By default X.pt gives X.onnx beside it, and X.onnx gives X.e2e.onnx.
        imgsz: the canvas, as a side or as (height, width). By default the size that the model was trained at.
        aspect: also take smaller canvases, for pictures that are not square.
        conf: keep scores above this (0.25).
        iou: suppress boxes that overlap a better one by more than this (0.65).
        max_det: the most detections in an image (1,000).
        agnostic: let boxes of different classes suppress each other.
        nms: "efficient" for TensorRT's plugin (the default for boxes), "onnx" for standard operators, "runtime" for
            NMS outside the graph (the default for other tasks), or "none" for the NMS-free head of YOLOv10 and YOLO26.
        names: class names in place of the model's: a list, a mapping from ids, "cat,dog", or a text or YAML file.
        foreign: how to read an ONNX file that another tool made, where the file does not tell.
        overwrite: also replace a file that this package did not write, or that has been changed since.

    Returns:
        The path of the ONNX file.

    Raises:
        PipelineError: the source cannot be exported, an option does not fit it, or the output may not be replaced.
        OSError: a file cannot be read or written.
    """
    options = ExportOptions(
        imgsz=None if imgsz is None else parse_size(imgsz),
        aspect=aspect,
        conf=conf,
        iou=iou,
        max_det=max_det,
        agnostic=agnostic,
        nms=nms,
        names=None if names is None else read_names(names),
        foreign=foreign or ForeignOptions(),
    )
    source = locate(Path(source), WEIGHTS)
    target = _output_path(source, output)
    ownership.check_replaceable(target, overwrite=overwrite, inputs=[source], is_ours=onnxfile.is_ours)
    model, spec = _convert(source, options)
    onnxfile.save(model, spec, target)
    ownership.record_written(target)
    log.info("Wrote %s: %s", target, _summary(spec))
    return target


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _output_path(source: Path, given: str | Path | None) -> Path:
    if given is None:
        return default_onnx_name(source)
    if not _is_onnx(Path(given)):
        raise PipelineError(f"{option('output')} takes the name of an .onnx file, not {given}")
    return Path(given)


def _convert(source: Path, options: ExportOptions) -> tuple[onnx.ModelProto, Spec]:
    if not _is_onnx(source):
        _refuse_foreign_options(source, options)
        return _from_checkpoint(source, options)
    model, spec = onnxfile.load(source)
    if spec is None:
        return _from_foreign_file(source, options)
    _refuse_foreign_options(source, options)
    return _from_earlier_export(model, spec, options)


def _refuse_foreign_options(source: Path, options: ExportOptions) -> None:
    given = ", ".join(options.foreign.given())
    if given:
        raise PipelineError(
            f"{given}: only for ONNX files made by other tools, and {source} describes itself. Leave that out."
        )


def _from_checkpoint(source: Path, options: ExportOptions) -> tuple[onnx.ModelProto, Spec]:
    require("torch", "export")
    from pipeline.export.checkpoints.trace import open_checkpoint

    network, reference = open_checkpoint(source, options.imgsz, options.aspect, nms_free=options.nms == "none")
    if options.names:
        network.names = check_name_count(options.names, len(network.names))
    return _finish(source, network, reference, Thresholds(), options)


def _from_foreign_file(source: Path, options: ExportOptions) -> tuple[onnx.ModelProto, Spec]:
    if options.aspect:
        raise PipelineError(f"{option('aspect')} needs the PyTorch checkpoint: an ONNX file has its size built in")
    network, reference = adopt(source, options.foreign, size=options.imgsz, names=options.names)
    return _finish(source, network, reference, Thresholds(**network.thresholds), options)


def _finish(
    source: Path, network: Network, reference: Reference, defaults: Thresholds, options: ExportOptions
) -> tuple[onnx.ModelProto, Spec]:
    """Add the candidates and the tail to a network, and check the result."""
    tail = _choose_tail(options, network.head.task, network.head.end_to_end, default="efficient")
    origin = Origin(source.name, sha256(source))
    model, spec = add_candidates(network, options.thresholds_over(defaults), tail, origin)
    spec = replace(spec, max_det_chosen=options.max_det is not None)
    model = attach_tail(model, spec)
    log.info("Checking the graph against %s", source.name)
    check(model, spec, reference)
    return model, spec


def _from_earlier_export(model: onnx.ModelProto, spec: Spec, options: ExportOptions) -> tuple[onnx.ModelProto, Spec]:
    """One of our own files with other thresholds, names or tail. Its network was checked when it was made."""
    canvas = spec.canvas
    size = (canvas.height, canvas.width)
    if options.imgsz not in (None, size) or (options.aspect and not canvas.smaller):
        raise PipelineError(f"this file's size, {show_size(size)}, is built in. Export {spec.origin.name} instead.")
    tail = _choose_tail(options, spec.task, spec.end_to_end, default=spec.tail)
    thresholds = options.thresholds_over(spec.thresholds)
    least_height, least_width = canvas.least
    fewest_anchors = spec.anchors * least_height * least_width // (canvas.height * canvas.width)
    spec = replace(
        spec,
        names=check_name_count(options.names or spec.names, len(spec.names)),
        tail=tail,
        thresholds=thresholds,
        candidates=candidate_count(thresholds, tail, fewest_anchors, spec.end_to_end),
        max_det_chosen=options.max_det is not None or spec.max_det_is_users,
    )
    return attach_tail(onnxfile.detach_tail(model, spec), spec), spec


def _choose_tail(options: ExportOptions, task: Task, end_to_end: bool, default: Tail) -> Tail:
    """The tail for a head, which must be able to honour the options. After an NMS-free head a tail only cuts."""
    nms_options = [option(name) for name in ("iou", "agnostic") if getattr(options, name) is not None]
    if end_to_end and nms_options:
        raise PipelineError(f"this head needs no NMS, so {' and '.join(nms_options)} would do nothing. Leave that out.")
    if options.nms == "none" and not end_to_end:
        raise PipelineError(
            "this ONNX file has no NMS-free head: it holds one that needs NMS. "
            f"Leave out {option('nms', 'none')}, or give it with a YOLOv10 or YOLO26 checkpoint."
        )
    if task != "detect":
        if options.nms in ("efficient", "onnx"):
            raise PipelineError(
                f"{option('nms', options.nms)} yields only upright boxes. "
                f"For a {task} model use {option('nms', 'runtime')}."
            )
        return "runtime"
    if options.nms == "none":
        return "efficient"
    return options.nms or default


def _summary(spec: Spec) -> str:
    classes = counted(len(spec.names), "class")
    nms = "needs no NMS" if spec.end_to_end else option("nms", spec.tail)
    return f"{spec.family}, {spec.task}, {classes}, {spec.canvas.height}x{spec.canvas.width}, {nms}"
