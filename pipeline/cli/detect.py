"""`detect`: find objects in images and video."""

import argparse
import os
from pathlib import Path

from pipeline.cli.arguments import class_list, positive
from pipeline.gpu.device import wake
from pipeline.models.files import ENGINE_SUFFIXES
from pipeline.spec import BIT_DEPTHS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an image, a video, a folder, a glob, a stream's URL or a webcam")
    add("--model", type=Path, metavar="FILE", help="an engine or an ONNX file (default: the newest in ./weights)")

    add = parser.add_argument_group("output").add_argument
    add("--out", "-o", type=Path, metavar="FILE", help="where results go (default: stdout); a folder for yolo")
    add("--format", choices=("jsonl", "coco", "yolo", "csv"), help="default: jsonl, or csv for --out X.csv")
    add("--draw", type=Path, metavar="DIR", help="write the inputs here with their detections drawn on")
    add("--resume", action="store_true", help="continue the job that was writing --out")

    add = parser.add_argument_group("what to keep (default: as exported)").add_argument
    add("--conf", type=float, metavar="C", help="the score to exceed")
    add("--iou", type=float, metavar="T", help="the overlap above which the lesser of two boxes is dropped")
    add("--max-det", type=int, metavar="N", help="the most objects per image")
    add("--agnostic", action=argparse.BooleanOptionalAction, help="let boxes of different classes suppress each other")
    add("--classes", type=class_list, metavar="A,B", help="names or numbers, such as person,car")

    add = parser.add_argument_group("input").add_argument
    add("--stride", type=positive, default=1, metavar="N", help="use every Nth frame of a video")
    add("--bit-depth", type=int, choices=BIT_DEPTHS, metavar="BITS", help="the bits in use in 16-bit images")

    add = parser.add_argument_group("hardware").add_argument
    add("--device", type=_device, default="auto", help="auto, cpu, a GPU's number, several (0,1) or all")
    add("--batch", type=positive, metavar="N", help="images per batch (default: as many as the engine takes)")
    add("--decoder", choices=("auto", "gpu", "cpu"), default="auto", help="where JPEGs and video are decoded")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # a damaged file gets our message, not OpenCV's as well
    device = 0 if args.device == "auto" else args.device
    if args.model and args.model.suffix.lower() in ENGINE_SUFFIXES and isinstance(device, int) and args.ray is None:
        wake(device)
    from pipeline.job.job import Job

    return Job(args).run()


def _device(text: str) -> str | int | list[int]:
    if text in ("auto", "cpu", "all"):
        return text
    numbers = [int(word) for word in text.split(",") if word.strip().isdecimal()]
    if len(set(numbers)) != text.count(",") + 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, all, or different GPU numbers such as 0,1")
    return numbers if len(numbers) > 1 else numbers[0]
