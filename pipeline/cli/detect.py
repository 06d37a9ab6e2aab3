"""`detect`: find objects in images and video."""

import argparse
import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pipeline.cli.arguments import (
    add_batch_and_decoder_arguments,
    add_bit_depth_argument,
    add_model_argument,
    add_overwrite_argument,
    add_threshold_arguments,
    add_tile_arguments,
    positive,
)
from pipeline.errors import PipelineError, naming
from pipeline.job.options import FORMAT_NAMES, JobOptions
from pipeline.models.devices import wake_gpu_for
from pipeline.models.files import CHECKPOINT_SUFFIXES, ENGINE_SUFFIXES

_MODEL_SUFFIXES = (".onnx", *ENGINE_SUFFIXES, *CHECKPOINT_SUFFIXES)


EXAMPLES = {
    "a folder of photos, with boxes drawn": "photos/ --model best.pt --out results.jsonl --draw drawn/",
    "labels to correct and train on": "photos/ clip.mp4 --model best.pt --format yolo --out labels/ --stride 30",
    "count what crosses a line": "road.mp4 --model best.pt --line 0,400,1280,400 --counts counts.json -o tracks.csv",
    "small objects in large pictures": "survey/ --model best.pt --tile --out results.jsonl",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help="an image, a video, a folder, a glob, a stream's URL or a webcam")
    add_model_argument(parser)

    output = parser.add_argument_group("output")
    add = output.add_argument
    add("--out", "-o", metavar="FILE", help="where results go (default: stdout); a folder for yolo")
    add("--format", choices=FORMAT_NAMES, help="default: jsonl, or csv for --out X.csv")
    add("--draw", type=Path, metavar="DIR", help="write the inputs here with their detections drawn on")
    add("--crops", type=Path, metavar="DIR", help="save each object here as a JPEG, in a folder for its class")
    add("--labels-only", action="store_true", help="for yolo and coco-dataset: save no images or video frames")
    add("--resume", action="store_true", help="continue the job that was writing --out")
    add_overwrite_argument(output)

    add_threshold_arguments(parser)

    add = parser.add_argument_group("tracking and counting").add_argument
    add("--track", action="store_true", help="give each object a track_id that it keeps from frame to frame")
    add_region = partial(add, type=_coordinates, action="append", default=[])
    add_region("--line", metavar="X1,Y1,X2,Y2", help="count the objects that cross this line; may be repeated")
    add_region("--zone", metavar="X1,Y1,X2,Y2,X3,Y3,...", help="count the objects in this polygon; may be repeated")
    add("--counts", metavar="FILE", help="write the totals of lines and zones here, as JSON")
    add("--fps", type=float, metavar="RATE", help="the frame rate of a folder of images (default: 30)")

    inputs = parser.add_argument_group("input")
    add = inputs.add_argument
    add("--files-from", type=Path, metavar="FILE", help="a list of inputs, one on each line; - reads stdin")
    add_tile_arguments(inputs)
    add("--stride", type=positive, default=1, metavar="N", help="use every Nth frame of a video")
    add_bit_depth_argument(inputs)

    hardware = parser.add_argument_group("hardware")
    add = hardware.add_argument
    add("--device", type=_device, default="auto", help="auto, cpu, a GPU's number, several (0,1) or all")
    add_batch_and_decoder_arguments(hardware, "JPEGs and video")
    add("--jobs", type=positive, metavar="N", help="processes that watch cameras (default: as many as needed)")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")


def run(args: argparse.Namespace) -> int:
    options = _options(args)
    if not options.uses_ray:
        wake_gpu_for(options.model, options.device)
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # a damaged file gets our message, not OpenCV's as well
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata; damaged pixels raise
    from pipeline.cli.progress import TerminalReport
    from pipeline.job.run import run_job

    on_terminal = options.out is None and sys.stdout.isatty()
    show_findings = on_terminal and options.format is None
    with ExitStack() as stack:
        stream = None
        if options.out is None and not show_findings:
            stream = stack.enter_context(_stdout())
        report = TerminalReport(
            show_findings=show_findings,
            show_bar=show_findings or not on_terminal,  # it would run into the records
            results_on_stdout=stream is not None,
        )
        summary = run_job(options, stream=stream, observer=stack.enter_context(report))
    report.conclude(options)
    return 0 if summary.is_complete else 1


def _options(args: argparse.Namespace) -> JobOptions:
    """The job's options. A model among the sources is the model, and `--out -` is stdout."""
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(JobOptions)}
    named_models = list(filter(_is_model, args.sources))
    models = list(map(Path, named_models))
    if args.model:
        models.insert(0, args.model)
    if len({model.resolve() for model in models}) > 1:
        from pipeline.video import public_name

        names = ", ".join(public_name(str(model)) for model in models)
        raise PipelineError(f"a job takes one model, and these are named: {names}. Keep one.")
    given["model"] = models[0] if models else None
    given["sources"] = [source for source in args.sources if source not in named_models]
    if args.out == "-":
        given["out"] = None
    return JobOptions(**given)


def _is_model(source: str) -> bool:
    return source.lower().endswith(_MODEL_SUFFIXES) and "://" not in source and not Path(source).is_dir()


@contextmanager
def _stdout() -> Iterator[BinaryIO]:
    """Standard output with a buffer of our own, since Python may have none, or try to flush its own again at exit."""
    sys.stdout.flush()
    if sys.stdout is not sys.__stdout__:
        yield sys.stdout.buffer
        return
    stream = os.fdopen(os.dup(1), "wb", buffering=1 << 16)
    try:
        yield stream
    finally:
        with naming("stdout"):
            stream.close()


def _coordinates(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not numbers with commas between, such as 0,400,1280,400"
        ) from None


def _device(text: str) -> str | int | list[int]:
    """Parse the value of --device."""
    if text in ("auto", "cpu", "all"):
        return text
    if text == "cuda":
        return 0
    words = [word.strip().removeprefix("cuda:") for word in text.split(",")]
    numbers = [int(word) for word in words if word.isdecimal()]
    if len(set(numbers)) != text.count(",") + 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, all, or different GPU numbers such as 0,1")
    return numbers if len(numbers) > 1 else numbers[0]
