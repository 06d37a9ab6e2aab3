"""`build`: an ONNX file to a TensorRT engine."""

import argparse
import logging
import os
from pathlib import Path

from pipeline.build.int8.options import METHODS, Int8Options
from pipeline.cli.arguments import add_gpu_arguments, add_overwrite_argument, positive
from pipeline.cli.bars import stage_bars

log = logging.getLogger("pipeline")

EXAMPLES = {
    "an FP16 engine, checked against the ONNX file": "weights/best.onnx",
    "a quick build, of a slower engine": "weights/best.onnx --opt-level 0",
    "for one camera, where latency counts": "weights/best.onnx --batch 1",
    "INT8, calibrated on the training images": "weights/best.onnx --int8 --calib data.yaml",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", type=Path, metavar="MODEL.onnx", help="default: the newest exported file in ./weights")
    add("-o", "--output", type=Path, metavar="OUT.engine", help="default: beside the model")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--fp32", action="store_true", help="full precision")
    precision.add_argument("--fp16", action="store_true", help="the default")
    precision.add_argument("--int8", action="store_true", help="calibrated on your images")
    add("--batch", type=positive, help="the largest batch (default: 32)")
    add("--opt-level", type=int, choices=range(6), help="higher builds slower and runs faster (default: 3)")
    add("--workspace", type=positive, metavar="MIB", help="limit the scratch memory of TensorRT's layers")
    add("--timing-cache", type=Path, metavar="FILE", help="default: in the user's cache folder")
    add("--jobs", type=positive, metavar="N", help="processes that time kernels (default: as many as fit)")
    add("--device", type=int, metavar="N", help="the GPU to build for (default: 0)")
    add("--portable", action="store_true", help="for all GPUs from Ampere on, at some cost in speed")
    add("--triton", type=Path, metavar="DIR", help="also write a Triton model repository")
    add_gpu_arguments(parser)
    add_overwrite_argument(parser)

    add = parser.add_argument_group("INT8").add_argument
    add(
        "--calib",
        type=Path,
        metavar="SOURCE",
        help="a folder of images, a data.yaml or a video (default: ./calib, else ./images)",
    )
    add("--calib-method", choices=METHODS, help=f"how ranges are chosen (default: {Int8Options.calib_method})")
    add("--calib-images", type=int, metavar="N", help=f"use at most N of them (default: {Int8Options.calib_images})")
    add(
        "--max-float",
        type=float,
        metavar="SHARE",
        help=f"share of the work that may stay in float for accuracy; 0 for none (default: {Int8Options.max_float})",
    )
    add("--no-guard", action="store_true", help="build even if INT8 fails the comparison with float")


def run(args: argparse.Namespace) -> int:
    from pipeline.build.monitor import BuilderInterrupted
    from pipeline.build.workflow import build_engine
    from pipeline.models.discover import model_for

    try:
        with stage_bars() as progress:
            build_engine(
                model_for("build", args.model),
                output=args.output,
                fp32=args.fp32,
                fp16=args.fp16,
                int8=args.int8,
                batch=args.batch,
                opt_level=args.opt_level,
                workspace=args.workspace,
                timing_cache=args.timing_cache,
                jobs=args.jobs,
                device=args.device,
                portable=args.portable,
                triton=args.triton,
                shapes=args.shapes,
                plugin=args.plugin,
                calib=args.calib,
                calib_method=args.calib_method,
                calib_images=args.calib_images,
                max_float=args.max_float,
                no_guard=args.no_guard,
                overwrite=args.overwrite,
                progress=progress,
            )
    except BuilderInterrupted:
        log.error("interrupted")
        os._exit(130)  # the builder may still be running, and would crash a normal exit
    return 0
