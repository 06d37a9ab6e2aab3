"""`bench`: how fast a model is, and where its time goes."""

import argparse
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli.arguments import (
    add_device_argument,
    add_gpu_arguments,
    add_model_argument,
    positive,
)
from pipeline.text import printable

if TYPE_CHECKING:
    from pipeline.bench.report import Report

log = logging.getLogger("pipeline")

EXAMPLES = {
    "the model alone": "--model best.pt",
    "the whole way from files to records, stage by stage": "images/ --model best.engine",
    "the time of each layer": "--model best.engine --layers",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", metavar="SOURCE", help="images to time the whole way from files to records on")
    add_model_argument(parser)
    add("--batch", type=positive, help="default: what the engine was tuned for; 1 on the CPU")
    add("--seconds", type=float, default=3, help="how long each measurement runs (default: 3)")
    add("--layers", action="store_true", help="also give the time and precision of each layer")
    add("--json", action="store_true", help="print one JSON object")
    add_device_argument(parser)
    add_gpu_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pipeline.bench.benchmark import BenchOptions, run_benchmark
    from pipeline.graph.shapes import parse_shapes
    from pipeline.models.discover import model_for

    options = BenchOptions(
        source=args.source,
        device=args.device,
        batch=args.batch,
        shapes=parse_shapes(args.shapes),
        plugin=args.plugin,
        seconds=args.seconds,
        layers=args.layers,
    )
    model = model_for("bench", args.model, args.device, inputs=[args.source] if args.source else [])
    timed = _to_time(model, args)
    report = run_benchmark(timed, options)
    if timed != model:
        report = replace(report, model=model)  # the user's name for it, not the cache's
    if args.json:
        print(json.dumps(report.to_json()))
    else:
        for line in _lines(report):
            print(printable(line))
    return 0


def _to_time(model: Path, args: argparse.Namespace) -> Path:
    """The file that `detect` would run. An ONNX graph that is no detector is timed as it is."""
    from pipeline.models.cache import ExportError, runnable_model
    from pipeline.models.files import is_checkpoint

    may_be_any_graph = not (args.source or is_checkpoint(model))
    if may_be_any_graph and (args.shapes or args.plugin):
        return model
    try:
        return runnable_model(model, args.device, batch=args.batch)
    except ExportError as error:
        if not may_be_any_graph:
            raise
        log.info("Timing the graph as it is, not as a detector: %s", error)
        return model


def _lines(report: "Report") -> list[str]:
    lines = []
    if report.alone.layers is not None:
        for layer in report.alone.layers:
            lines.append(f"{layer.ms:8.3f} ms  {layer.precision:7}  {layer.type:22.22}  {layer.name:.76}")
        lines.append("")
    for name, text in _rows(report).items():
        lines.append(f"{name:11} {text}")
    return lines


def _rows(report: "Report") -> dict[str, str]:
    from pipeline.bench.layers import overhead_share

    alone = report.alone
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in alone.shapes.items())
    rows = {
        "model": f"{report.model}, {alone.backend}",
        "input": f"{shapes} ({report.input})",
        "load": f"{alone.load_seconds:.2f} s",
        "throughput": f"{alone.images_per_second:,.1f} images/s, the model alone",
        "latency": _listed(asdict(alone.latency_ms)),
    }
    if alone.engine:
        rows["split"] = _listed(asdict(alone.engine.split_ms))
        if alone.engine.cuda_graph:
            rows["split"] += " (CUDA graph)"
        rows["GPU memory"] = f"{alone.engine.gpu_memory_mib:,.0f} MiB"
    twin = report.fp16_twin
    if twin:
        rows["FP16 twin"] = f"{twin.images_per_second:,.1f} images/s ({twin.model}); INT8 is {twin.speedup:.2f}x"
    elif alone.engine and alone.engine.precision == "int8":
        rows["FP16 twin"] = "none beside it; build one from the same ONNX file, with the same --batch and --opt-level"
    if report.stages:
        rows["per image"] = _listed(report.stages.stage_ms_per_image)
        rows["end to end"] = f"{report.stages.end_to_end_images_per_second:,.1f} images/s, with the stages overlapped"
    if alone.layers is not None:
        rows["overhead"] = _listed(overhead_share(alone.layers), "{:.1%}")
    return rows


def _listed(figures: Mapping[str, float], template: str = "{:.3f} ms") -> str:
    return ", ".join(f"{name.replace('_', ' ')} {template.format(value)}" for name, value in figures.items())
