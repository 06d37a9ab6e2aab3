"""`export`: from a checkpoint or an ONNX file to an end-to-end ONNX detector."""

import argparse
import logging
from pathlib import Path
from typing import get_args

from pipeline.cli import foreign_flags
from pipeline.cli.arguments import add_overwrite_argument
from pipeline.errors import PipelineError, command
from pipeline.export.options import Nms

log = logging.getLogger("pipeline")

EXAMPLES = {
    "a checkpoint, to best.onnx beside it": "best.pt",
    "for wide video, with thresholds that can change on each run": "best.pt --imgsz 384x640 --nms runtime",
    "another tool's ONNX file": "yolox_nano.onnx --names coco",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="a checkpoint, an ONNX file or a published name (default: from ./weights)")
    add("-o", "--output", type=Path, metavar="OUT.onnx", help="default: beside the input")
    add("--imgsz", metavar="SIZE", help="640, or height x width: 384x640 (default: as trained, else 640)")
    add("--aspect", action="store_true", help="also take smaller input sizes, for pictures that are not square")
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
        choices=get_args(Nms),
        help="efficient: TensorRT's plugin (default for boxes); onnx: standard operators; runtime: outside the graph, "
        "so that thresholds can change on each run (default for masks, keypoints and rotated boxes); "
        "none: the NMS-free head of YOLOv10 and YOLO26",
    )
    add("--names", metavar="LIST|FILE", help="class names: cat,dog, or a text or YAML file (default: the model's)")
    add("--triton", type=Path, metavar="DIR", help="also write a Triton model repository")
    add_overwrite_argument(parser)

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
    foreign = foreign_flags.options(args)

    from pipeline.export.convert import export_model
    from pipeline.models.discover import model_for
    from pipeline.ownership import check_replaceable

    if args.triton:
        check_replaceable(args.triton / "config.pbtxt", overwrite=True)  # only whether the folder can be written
    exported = export_model(
        model_for("export", args.model or args.weights),
        output=args.output,
        imgsz=args.img_size or args.imgsz,
        aspect=args.aspect,
        conf=args.conf,
        iou=args.iou,
        max_det=args.max_det,
        agnostic=args.agnostic,
        nms=args.nms,
        names=args.names,
        foreign=foreign,
        overwrite=args.overwrite,
    )
    if args.triton:
        from pipeline.build.triton import write_repository

        write_repository(exported, args.triton, overwrite=args.overwrite)
    log.info("Next: %s", command("build", exported))
    return 0
