"""`bench`: how fast a model is, and where its time goes."""

import argparse
import json
from pathlib import Path
from typing import Any

from pipeline.cli.arguments import add_gpu_arguments, positive
from pipeline.errors import PipelineError
from pipeline.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", metavar="SOURCE", help="images to time the whole way from files to records on")
    add("--model", type=Path, metavar="FILE", help="an engine or an ONNX file (default: the newest in ./weights)")
    add("--batch", type=positive, help="default: what the engine was tuned for; 1 on the CPU")
    add("--seconds", type=float, default=3, help="how long each measurement runs (default: 3)")
    add("--layers", action="store_true", help="also give the time and precision of each layer")
    add("--json", action="store_true", help="print one JSON object")
    add("--device", default="auto", help="auto, cpu or a GPU's number")
    add_gpu_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import numpy as np

    from pipeline import sources
    from pipeline.backends import choose_gpu
    from pipeline.detector import Detector
    from pipeline.geometry import place, to_planes
    from pipeline.graph.shapes import parse_shapes
    from pipeline.images import decode
    from pipeline.models.discover import fp16_twin, model_for

    model, shapes = model_for("detect", args.model, args.device), parse_shapes(args.shapes)
    ordinal = choose_gpu(model, args.device)
    if not 0 < args.seconds < 3600:
        raise PipelineError(f"--seconds must be between 0 and 3600, not {args.seconds}")
    if shapes and (args.batch or args.source):
        raise PipelineError("--shapes goes with neither --batch nor a source. Leave one out.")
    if args.plugin and ordinal is None:
        raise PipelineError("--plugin is for engines; ONNX Runtime loads no TensorRT plugins")
    if ordinal is not None:
        from pipeline.backends.tensorrt.engine import open_gpu
        from pipeline.gpu import trt

        open_gpu(ordinal)
        trt.load_plugins(args.plugin)

    stages, images = {}, None
    if args.source:
        from dataclasses import replace

        from pipeline.bench.stages import bench_stages, first_images

        paths = [entry for entry in sources.find([args.source], videos=False).inputs if isinstance(entry, str)]
        with Detector(model, device=args.device, batch=args.batch) as detector:
            stages = bench_stages(detector, paths, sample := first_images(detector, paths), args.seconds)
            canvas = replace(detector.spec.canvas, smaller=())
        photos = (decode.decode(decode.read(path)) for path in sample[: max(8, detector.batch)])
        images = np.stack([to_planes(p, place(canvas, p.shape[1], p.shape[0]), canvas.pad) for p in photos])

    if ordinal is None:
        from pipeline.bench.graph import bench_onnx

        report = bench_onnx(model, args.batch, shapes, images, args.seconds, args.layers)
    else:
        from pipeline.bench.engine import bench_engine

        usual = {name: shape for name, (_, shape, _) in shapes.items()}
        report = bench_engine(model, ordinal, args.batch, usual, images, args.seconds, args.layers)
        if twin := fp16_twin(model):
            rate = bench_engine(twin, ordinal, None, report["shapes"], images, args.seconds, False)["images_per_second"]
            speedup = report["images_per_second"] / rate
            report["fp16_twin"] = {"model": str(twin), "images_per_second": rate, "speedup": speedup}
    report = {"model": str(model), "input": "photos" if args.source else "noise", **report, **stages}
    print(json.dumps(report) if args.json else "\n".join(map(printable, _lines(report))))
    return 0


def _lines(report: dict[str, Any]) -> list[str]:
    def parts(key: str, unit: str = "{:.3f} ms") -> str:
        return ", ".join(f"{name.replace('_', ' ')} {unit.format(value)}" for name, value in report[key].items())

    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in report["shapes"].items())
    rows = {
        "model": f"{report['model']}, {report['backend']}",
        "input": f"{shapes} ({report['input']})",
        "load": f"{report['load_seconds']:.2f} s",
        "throughput": f"{report['images_per_second']:,.1f} images/s, the model alone",
        "latency": parts("latency_ms"),
    }
    if "split_ms" in report:
        rows["split"] = parts("split_ms") + (" (CUDA graph)" if report["cuda_graph"] else "")
        rows["GPU memory"] = f"{report['gpu_memory_mib']:,.0f} MiB"
    if twin := report.get("fp16_twin"):
        rows["FP16 twin"] = (
            f"{twin['images_per_second']:,.1f} images/s ({twin['model']}); INT8 is {twin['speedup']:.2f}x"
        )
    elif report.get("precision") == "int8":
        rows["FP16 twin"] = "none beside it; build one from the same ONNX file, with the same --batch and --opt-level"
    if "stage_ms_per_image" in report:
        rows["per image"] = parts("stage_ms_per_image")
        rows["end to end"] = f"{report['end_to_end_images_per_second']:,.1f} images/s, with the stages overlapped"
    layers = []
    if "layers" in report:
        rows["overhead"] = parts("overhead_share", "{:.1%}")
        row = "{ms:8.3f} ms  {precision:7}  {type:22.22}  {name:.76}"
        layers = [*(row.format(**layer) for layer in report["layers"]), ""]
    return layers + [f"{name:11} {text}" for name, text in rows.items()]
