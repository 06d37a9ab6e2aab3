"""Check existing engines as `build` does, and print the figures. Needs their GPU.

    python -m scripts.verify_engine ENGINE... [--onnx FILE] [--images DIR] [--calib DIR]

An engine that `build --int8` calibrated needs the `--calib` that it was built with. Exits with 1 if one disagrees.
"""

import argparse
import sys
import time
from pathlib import Path

from pipeline.build.int8.options import int8_options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.pictures import some_pictures
from pipeline.build.precision import is_quantized
from pipeline.build.verification.check import Baseline, check_engine, measure_speed
from pipeline.build.verification.samples import too_few_objects
from pipeline.errors import PipelineError
from pipeline.gpu.opening import open_gpu
from pipeline.graph import onnxfile
from pipeline.models.files import EngineFile, read_sidecar


def verify(engine: Path, graph: Path | None, images: Path | None, calib: Path | None) -> bool:
    """Print how an engine agrees with its ONNX file, by default the one that its sidecar names."""
    sidecar = read_sidecar(engine)
    graph = graph or engine.with_name(sidecar.origin.name)
    model, spec = onnxfile.load_detector(graph)
    model = onnxfile.detach_tail(model, spec)
    if sidecar.precision == "int8" and not is_quantized(model):
        options = int8_options(graph, spec, calib)
        model = quantize(model, spec, options)
        images = options.calib

    start = time.monotonic()
    baseline = Baseline.of(model, spec, sidecar.precision, some_pictures(images, spec.canvas) if images else ())
    cpu_seconds = time.monotonic() - start
    file = EngineFile.read(engine)
    gpu = open_gpu(0)
    verdict = check_engine(file, gpu, baseline)
    speed = measure_speed(file, gpu)
    gpu_seconds = time.monotonic() - start - cpu_seconds

    print(f"{engine.name} ({spec.family}, {spec.task}, {sidecar.precision}): {verdict.fault or 'agrees'}")
    print(f"  {speed:,.0f} images/s; {cpu_seconds:.1f} s for the graph, {gpu_seconds:.1f} s for the engine")
    if too_few_objects(baseline.samples):
        print("  the model finds too little above its own threshold")
    for batch, agreement in verdict.by_batch.items():
        print(f"  batch {batch}: {agreement.figures()}", flush=True)
    if verdict.generated:
        print(f"  generated images: {verdict.generated.by_batch[1].figures()}", flush=True)
    return verdict.fault is None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="+", type=Path)
    parser.add_argument("--onnx", type=Path, help="default: the file beside each engine that it was built from")
    parser.add_argument("--images", type=Path, help="default: generated pictures, or those of --calib for INT8")
    parser.add_argument("--calib", type=Path)
    args = parser.parse_args()
    all_agree = True
    for engine in args.engines:
        try:
            all_agree &= verify(engine, args.onnx, args.images, args.calib)
        except PipelineError as error:
            print(f"{engine.name}: {error}", flush=True)
            all_agree = False
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
