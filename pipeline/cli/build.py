"""`build`: an ONNX file to a TensorRT engine."""

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

from pipeline.cli import int8_flags
from pipeline.cli.arguments import add_gpu_arguments, check_writable, positive
from pipeline.errors import PipelineError, command

log = logging.getLogger("pipeline")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", type=Path, metavar="MODEL.onnx", help="default: the newest exported file in ./weights")
    add("-o", "--output", type=Path, metavar="OUT.engine", help="default: beside the model")
    group = parser.add_mutually_exclusive_group()
    for name, text in {"fp32": "full precision", "fp16": "the default", "int8": "calibrated on your images"}.items():
        group.add_argument(f"--{name}", dest="precision", action="store_const", const=name, help=text)
    add("--batch", type=positive, help="the largest batch (default: 32)")
    add("--opt-level", type=int, choices=range(6), default=3, help="higher builds slower and runs faster (default: 3)")
    add("--workspace", type=positive, metavar="MIB", help="limit the scratch memory of TensorRT's layers")
    add("--timing-cache", type=Path, metavar="FILE", help="default: in the user's cache folder")
    add("--device", type=int, metavar="N", help="the GPU to build for (default: 0)")
    add("--triton", type=Path, metavar="DIR", help="also write a Triton model repository")
    add_gpu_arguments(parser)
    int8_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pipeline.backends.tensorrt.engine import open_gpu
    from pipeline.build.builder import Settings
    from pipeline.build.engine_file import build_engine
    from pipeline.build.precision import is_quantized
    from pipeline.files import sha256
    from pipeline.gpu import trt
    from pipeline.gpu.device import gpu_count
    from pipeline.graph import onnxfile
    from pipeline.graph.shapes import parse_shapes, profile_for
    from pipeline.graph.tails import attach_tail
    from pipeline.models.discover import model_for
    from pipeline.models.files import ENGINE_SUFFIXES, is_engine
    from pipeline.spec import Origin, Precision

    source = model_for("build", args.model)
    if is_engine(source):
        raise PipelineError(f"{source} is an engine already. Give the ONNX file that it was built from.")
    model, spec = onnxfile.load(source)
    origin, quantized = Origin(source.name, sha256(source)), is_quantized(model)
    precision: Precision = args.precision or ("int8" if quantized else "fp16")
    calibrate = precision == "int8" and not quantized
    if quantized and precision != "int8":
        raise PipelineError(f"{source} has Q/DQ nodes, so it builds as INT8. For --{precision}, give the float model.")
    if (flags := int8_flags.given(args)) and not calibrate:
        raise PipelineError(f"{flags[0]} needs --int8 and a model that is not quantised yet")
    if calibrate and not spec:
        raise PipelineError(f"calibration needs to know the preprocessing. First run: {command('export', source)}")
    stem = source.stem.removesuffix(".int8") if quantized else source.stem
    out = args.output or source.with_name(stem + ("" if precision == "fp16" else f".{precision}") + ".engine")
    if out.suffix.lower() not in ENGINE_SUFFIXES:
        raise PipelineError(f"an engine's name must end in {' or '.join(ENGINE_SUFFIXES)}, not {out.name}")
    profile = profile_for(model, spec, args.batch, parse_shapes(args.shapes))
    gpu = open_gpu(args.device or 0) if gpu_count() or args.device is not None else None
    check_writable(out, "-o")
    if gpu:
        trt.load_plugins(args.plugin)
    elif calibrate:
        out = out.with_name(out.stem.removesuffix(".int8") + ".int8.onnx")
        if out.exists() and (out.samefile(source) or not onnxfile.is_ours(out)):
            raise PipelineError(f"the calibrated graph would replace {out}. Give another name with -o.")
    elif args.triton:
        raise PipelineError(
            f"without a GPU there is no engine for --triton. Use: {command('export', '--triton', 'DIR')}"
        )

    if spec:
        model = onnxfile.detach_tail(model, spec)
    if spec and calibrate:
        from pipeline.build.int8 import quantize

        model = quantize(model, spec, int8_flags.options(args, source, spec))
        spec = replace(spec, quantized_from=origin)
    if gpu:
        settings = Settings(precision, args.opt_level, args.workspace, args.timing_cache)
        try:
            build_engine(model, spec, origin, profile, settings, gpu, out)
        except KeyboardInterrupt:
            log.error("interrupted")
            os._exit(130)  # the builder cannot be stopped, and would crash a normal exit
    else:
        out = out if calibrate else source
        if spec and calibrate:
            onnxfile.save(attach_tail(model, spec), spec, out)
            log.info("Wrote the calibrated graph %s", out)
        log.warning("No engine was built: there is no NVIDIA GPU here. `detect` runs %s on ONNX Runtime.", out)
        log.info("On a machine with a GPU, run: %s", command("build", out))
    if args.triton:
        from pipeline.build.triton import write_repository

        write_repository(out, args.triton)
    return 0
