"""`eval`: COCO mAP of one or more models on a labelled dataset."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from pipeline.cli.arguments import check_writable, class_list, positive
from pipeline.errors import PipelineError, command
from pipeline.files import write_atomic
from pipeline.text import counted, printable

log = logging.getLogger("pipeline")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    add("--model", **several, help="ONNX files or engines to compare (default: the newest in ./weights)")
    add("--data", type=Path, required=True, metavar="FILE", help="COCO JSON, or a YOLO dataset's data.yaml")
    add("--images", type=Path, metavar="DIR", help="the images' folder (default: where the dataset has them)")
    add("--split", metavar="NAME", help="the split of a data.yaml (default: val)")
    add("--classes", type=class_list, metavar="A,B", help="score only these classes of the dataset")
    add("--by-order", action="store_true", help="match the model's classes to the dataset's by position, not by name")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--out", **several, help="write the detections as COCO results JSON, one file for each model")
    add("--conf", type=float, metavar="C", help="lowest score (default: 0.001, or what an engine has baked in)")
    add("--iou", type=float, metavar="T", help="overlap above which NMS drops a box (default: the model's)")
    add("--max-det", type=int, metavar="N", help="most detections in an image (default: 300, or an engine's limit)")
    add("--device", default="auto", metavar="auto|cpu|N", help="where to run")
    add("--batch", type=positive, metavar="N", help="images per batch (default: as many as the engine takes)")
    add("--decoder", choices=("auto", "gpu", "cpu"), default="auto", help="where JPEG files are decoded")


def run(args: argparse.Namespace) -> int:
    from pipeline.evaluation import report
    from pipeline.evaluation.dataset import choose_categories
    from pipeline.evaluation.evaluate import Trial, read_dataset
    from pipeline.models.discover import model_for

    models = [model_for("detect", given, args.device) for given in args.model or [None]]
    if args.out:
        _check_outputs(args, models)
    dataset = read_dataset(args.data, args.images, args.split)
    categories = choose_categories(dataset, args.classes)
    trials = [Trial(model, dataset, categories, args.by_order) for model in models]
    log.info("%s: %d labels, for images in %s", args.data, len(dataset.labels()), dataset.samples[0].path.parent)

    options = {name: getattr(args, name) for name in ("conf", "iou", "max_det", "device", "batch", "decoder")}
    evaluations = []
    for trial, out in zip(trials, args.out or [None] * len(trials), strict=True):
        evaluations.append(done := trial.run(**options))
        if out:
            write_atomic(out, json.dumps([entry for image in done.seen for entry in image.entries]).encode())
        for image in done.seen:
            image.entries.clear()  # hundreds for each image, which the next model has no use for
        if done.commands:
            done.commands.append(command("eval", "--model", trial.model.with_suffix(".eval.engine"), *_dataset(args)))
        for failure in done.failures[:10]:
            log.warning("%s", printable(f"{failure.source}: {failure.error}"))
        if done.failures:
            log.warning("%d of %s failed and are left out", len(done.failures), counted(len(dataset.samples), "image"))
        if args.json and not done.comparable:
            log.warning("warning: %s", report.caveat(done))

    if args.json:
        print(json.dumps(report.as_json(evaluations), indent=1))
    else:
        report.print_tables(evaluations)
    return int(any(done.failures for done in evaluations))


def _check_outputs(args: argparse.Namespace, models: list[Path]) -> None:
    if not len(args.out) == len({out.resolve() for out in args.out}) == len(models):
        raise PipelineError(f"--out needs a different file for each of the {len(models)} models.")
    for out in args.out:
        if out.is_dir() or out.suffix.lower() != ".json":
            raise PipelineError(f"--out {out} must be a .json file, such as results.json.")
        check_writable(out, "--out")
        # Results are a list. Datasets and the files beside engines are objects, and must survive a slip.
        if out.is_file():
            with out.open("rb") as file:
                if file.read(1) not in (b"", b"["):
                    raise PipelineError(f"--out {out} exists and is no results file. Choose another name.")


def _dataset(args: argparse.Namespace) -> list[str]:
    """The options that say what is scored."""
    given = {f"--{name}": getattr(args, name) for name in ("data", "images", "split")}
    given["--classes"] = args.classes and ",".join(args.classes)
    words = [str(word) for pair in given.items() if pair[1] is not None for word in pair]
    return words + ["--by-order"] * args.by_order
