"""`eval`: the mAP, precision and recall of one or more models on a labelled dataset."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from pipeline.cli.arguments import (
    add_batch_and_decoder_arguments,
    add_conf_argument,
    add_device_argument,
    add_overwrite_argument,
    add_tile_arguments,
    class_list,
)
from pipeline.models.devices import wake_gpu_for

EXAMPLES = {
    "mAP, precision, recall and the best --conf": "--model best.pt --data data.yaml",
    "see the mistakes, in report/index.html": "--model best.pt --data data.yaml --draw report",
    "see what INT8 costs": "--model best.engine best.int8.engine --data data.yaml",
    "fail a CI job below an mAP50-95 of 0.6": "--model best.pt --data val.json --min-map 0.6",
}


def configure(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add = parser.add_argument_group("what to score").add_argument
    add("--model", **several, help="checkpoints, ONNX files or engines (default: the newest in ./weights)")
    add("--data", type=Path, required=True, metavar="FILE", help="a YOLO dataset's data.yaml, or COCO JSON")
    add("--images", type=Path, metavar="DIR", help="the images' folder (default: where the dataset says)")
    add("--split", metavar="NAME", help="the split of a YOLO dataset (default: val, or the only one)")
    add("--classes", type=class_list, metavar="A,B", help="score only these classes of the dataset")
    add("--by-order", action="store_true", help="match the model's classes to the dataset's by position, not by name")

    output = parser.add_argument_group("output")
    add = output.add_argument
    add("--draw", type=Path, metavar="DIR", help="write DIR/index.html: curves, confusion matrix and worst pictures")
    add("--min-map", type=_share, metavar="M", help="exit with status 1 if an mAP50-95 is below this")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--out", **several, help="write the detections as COCO results JSON, one file for each model")
    add_overwrite_argument(output)

    running = parser.add_argument_group("how the models run")
    add = running.add_argument
    add_conf_argument(running, "lowest score (default: 0.001 for mAP, the model's own for precision and recall)")
    add("--iou", type=float, metavar="T", help="overlap above which NMS drops a box (default: the model's)")
    add("--max-det", type=int, metavar="N", help="most detections in an image (default: 300, or what the labels need)")
    add_tile_arguments(running)
    add_device_argument(running)
    add_batch_and_decoder_arguments(running)


def run(args: argparse.Namespace) -> int:
    wake_gpu_for(args.model[0] if args.model else None, args.device)
    from pipeline.cli import eval_report
    from pipeline.evaluation import EvalOptions, evaluate_models
    from pipeline.models.discover import model_for

    inputs = [path for path in (args.data, args.images) if path]
    models = [model_for("eval", given, args.device, inputs) for given in args.model or [None]]
    options = EvalOptions(**{field.name: getattr(args, field.name) for field in fields(EvalOptions)})
    evaluations = evaluate_models(models, args.data, options, eval_report.show_progress)

    report = eval_report.EvalReport(evaluations, _dataset_flags(args))
    report.warn_of_losses()
    if args.json:
        report.warn_of_thresholds()
        print(json.dumps(report.as_json(), indent=1))
    else:
        report.print_tables()
    passed = args.min_map is None or report.check_min_map(args.min_map)
    return int(not passed or any(evaluation.failures or evaluation.truncated for evaluation in evaluations))


def _share(text: str) -> float:
    refusal = argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1. For an mAP of 45%, write 0.45")
    try:
        share = float(text)
    except ValueError:
        raise refusal from None
    if not 0 <= share <= 1:
        raise refusal
    return share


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
    if args.tile:
        words += ["--tile"] if args.tile is True else ["--tile", str(args.tile)]
    if args.tile_overlap is not None:
        words += ["--tile-overlap", str(args.tile_overlap)]
    return words
