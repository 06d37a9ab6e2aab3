"""`eval`: COCO mAP of one or more models on a labelled dataset."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from pipeline.cli.arguments import add_overwrite_argument, check_writable, class_list, positive


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add("--model", **several, help="ONNX files or engines to compare (default: the newest in ./weights)")
    add("--data", type=Path, required=True, metavar="FILE", help="COCO JSON, or a YOLO dataset's data.yaml")
    add("--images", type=Path, metavar="DIR", help="the images' folder (default: where the dataset has them)")
    add("--split", metavar="NAME", help="the split of a YOLO dataset (default: val, or the only one)")
    add("--classes", type=class_list, metavar="A,B", help="score only these classes of the dataset")
    add("--by-order", action="store_true", help="match the model's classes to the dataset's by position, not by name")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--out", **several, help="write the detections as COCO results JSON, one file for each model")
    add_overwrite_argument(parser)
    add("--conf", type=float, metavar="C", help="lowest score (default: 0.001, or what an engine has baked in)")
    add("--iou", type=float, metavar="T", help="overlap above which NMS drops a box (default: the model's)")
    add("--max-det", type=int, metavar="N", help="most detections in an image (default: 300, or what the labels need)")
    add("--device", default="auto", metavar="auto|cpu|N", help="where to run")
    add("--batch", type=positive, metavar="N", help="images per batch (default: as many as the engine takes)")
    add("--decoder", choices=("auto", "gpu", "cpu"), default="auto", help="where JPEG files are decoded")


def run(args: argparse.Namespace) -> int:
    from pipeline.cli import eval_report
    from pipeline.evaluation import EvalOptions, evaluate_models
    from pipeline.models.discover import model_for

    inputs = [path for path in (args.data, args.images) if path]
    models = [model_for("eval", given, args.device, inputs) for given in args.model or [None]]
    for out in args.out:
        check_writable(out, "--out")
    options = EvalOptions(**{field.name: getattr(args, field.name) for field in fields(EvalOptions)})
    evaluations = evaluate_models(models, args.data, options, eval_report.show_progress)

    report = eval_report.Report(evaluations, _dataset_flags(args))
    report.warn_of_losses()
    if args.json:
        report.warn_of_thresholds()
        print(json.dumps(report.as_json(), indent=1))
    else:
        report.print_tables()
    return int(any(evaluation.failures or evaluation.truncated for evaluation in evaluations))


def _dataset_flags(args: argparse.Namespace) -> list[str]:
    """The flags that say what is scored, as they were given."""
    words = ["--data", str(args.data)]
    if args.images:
        words += ["--images", str(args.images)]
    if args.split:
        words += ["--split", args.split]
    if args.classes:
        words += ["--classes", ",".join(args.classes)]
    if args.by_order:
        words.append("--by-order")
    return words
