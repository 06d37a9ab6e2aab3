"""`export`: from a checkpoint or an ONNX file to an end-to-end ONNX detector."""

import argparse
import logging
from pathlib import Path

from pipeline.classes import read_names
from pipeline.cli import foreign_flags
from pipeline.cli.arguments import check_writable
from pipeline.errors import PipelineError, command
from pipeline.export.foreign.options import flag
from pipeline.export.sizes import parse_size
from pipeline.text import counted

log = logging.getLogger("pipeline")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="a checkpoint, an ONNX file or a published name (default: from ./weights)")
    add("-o", "--output", type=Path, metavar="OUT.onnx", help="default: beside the input")
    add("--imgsz", metavar="SIZE", help="640, or height x width: 384x640 (default: as trained, else 640)")
    add("--aspect", action="store_true", help="also take smaller canvases, for pictures that are not square")
    add("--conf", "--conf-thres", type=float, metavar="C", help="keep scores above this (default: 0.25)")
    add(
        "--iou",
        "--iou-thres",
        type=float,
        metavar="T",
        help="suppress boxes that overlap more than this (default: 0.65)",
    )
    add("--max-det", "--topk-all", type=int, metavar="N", help="most detections in an image (default: 1000)")
    add("--agnostic", action="store_true", default=None, help="let boxes of different classes suppress each other")
    add(
        "--nms",
        choices=("efficient", "onnx", "runtime", "none"),
        help="efficient: TensorRT's plugin (default for boxes); onnx: standard operators; runtime: outside the graph, "
        "so that thresholds can change on each run (default for masks, keypoints and rotated boxes); "
        "none: the NMS-free head of YOLOv10 and YOLO26",
    )
    add("--names", metavar="LIST|FILE", help="class names: cat,dog, or a text or YAML file (default: the model's)")
    add("--triton", type=Path, metavar="DIR", help="also write a Triton model repository")

    add = parser.add_argument_group("YOLOv7's spellings").add_argument
    add("--weights", type=Path, metavar="FILE", help="the model")
    add("--img-size", nargs="+", metavar="SIDE", help="a side, or height and width")
    add("--grid", "--end2end", "--simplify", action="store_true", help="accepted: export always does this")
    foreign_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.model and args.weights:
        raise PipelineError("the model is given twice. Leave out --weights.")
    if args.imgsz and args.img_size:
        raise PipelineError("the size is given twice. Leave out --img-size.")
    size = "x".join(args.img_size) if args.img_size else args.imgsz
    args.imgsz = None if size is None else parse_size(size)
    args.names = None if args.names is None else read_names(args.names)

    from pipeline.export.checkpoints.download import locate
    from pipeline.export.convert import Request, convert, output_path
    from pipeline.models.discover import WEIGHTS, model_for

    limits = {name: getattr(args, name) for name in ("conf", "iou", "max_det", "agnostic")}
    request = Request(
        size=args.imgsz,
        aspect=args.aspect,
        names=args.names,
        tail=args.nms,
        thresholds={name: value for name, value in limits.items() if value is not None},
        foreign=foreign_flags.options(args),
        foreign_flags=_foreign_flags_given(args),
    )
    source = locate(model_for("export", args.model or args.weights), WEIGHTS)
    target = output_path(source, args.output)
    check_writable(target, "-o")
    if args.triton:
        check_writable(args.triton / target.stem, "--triton")
    spec = convert(source, target, request)
    classes = counted(len(spec.names), "class")
    tail = "needs no NMS" if spec.end_to_end else f"--nms {spec.tail}"
    facts = [spec.family, spec.task, classes, f"{spec.canvas.height}x{spec.canvas.width}", tail]
    log.info("Wrote %s: %s", target, ", ".join(facts))
    if args.triton:
        from pipeline.build.triton import write_repository

        write_repository(target, args.triton)
    log.info("Next: %s", command("build", target))
    return 0


def _foreign_flags_given(args: argparse.Namespace) -> tuple[str, ...]:
    parser = argparse.ArgumentParser()
    foreign_flags.add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    return tuple(flag(name) for name, default in defaults.items() if getattr(args, name) != default)
