"""Models' accuracy on a dataset: checking the job, running each model, and writing the files."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import PipelineError, option
from pipeline.evaluation.categories import choose_categories, with_model_names
from pipeline.evaluation.options import EvalOptions, PathLike
from pipeline.evaluation.predictions import write_results
from pipeline.evaluation.reading import read_dataset
from pipeline.evaluation.result import Evaluation
from pipeline.evaluation.run import Progress, Run, open_model
from pipeline.ownership import check_replaceable
from pipeline.spec import sidecar_path
from pipeline.text import counted

log = logging.getLogger("pipeline")

_REPORT_NAME = "index.html"


def evaluate_models(
    models: PathLike | Sequence[PathLike],
    data: PathLike,
    options: EvalOptions | None = None,
    progress: Progress | None = None,
) -> list[Evaluation]:
    """Measure the mAP, precision and recall of models. All are checked against the dataset before the first runs.

    Args:
        models: checkpoints, ONNX files or engines, as for `Detector`.
        data: a COCO JSON file, or a YOLO dataset's data.yaml, obj.data or classes.txt.
        options: what is scored, and how the models run.
        progress: wraps the results of each run, to show how far it is.

    Returns:
        An evaluation for each model. An image that cannot be used is among its `failures`, and raises nothing.

    Raises:
        PipelineError: the dataset is malformed, a model does not fit it, or an output file may not be replaced.
        OSError: a file cannot be read or written.
    """
    options = options or EvalOptions()
    paths = _as_paths(models)
    if not paths:
        raise PipelineError("there is no model to evaluate. Name at least one.")
    outputs = _as_paths(options.out)
    _check_outputs(outputs, paths, Path(data), options.overwrite)
    report = Path(options.draw, _REPORT_NAME) if options.draw else None
    if report:
        check_replaceable(report, overwrite=options.overwrite)

    dataset = read_dataset(Path(data), Path(options.images) if options.images else None, options.split)
    opened = [open_model(path, options) for path in paths]
    if not dataset.named:
        for model in reversed(opened):  # all must fit, and the first one's names stay
            dataset = with_model_names(dataset, model.spec.names, model.path)
    categories = choose_categories(dataset, options.classes)
    runs = [Run(model, dataset, categories, options) for model in opened]
    labels = counted(len(dataset.labels()), "label")
    log.info("%s has %s, for the images in %s", data, labels, dataset.samples[0].path.parent)

    evaluations = []
    for index, run in enumerate(runs):
        evaluation = run.evaluate(progress)
        if outputs:
            _check_outputs(outputs[index : index + 1], [run.model], Path(data), options.overwrite)  # time has passed
            write_results(outputs[index], evaluation.predictions)
        evaluations.append(evaluation)
    if options.tile and options.conf is None:
        message = (
            "With tiles, precision and recall are estimates. For exact ones, run again with the %s that you choose"
        )
        log.info(message, option("conf"))
    if report:
        from pipeline.evaluation.report import write_report  # slow to import

        check_replaceable(report, overwrite=options.overwrite)
        write_report(report, evaluations)
        log.info("Wrote the report. Open %s in a browser", report)
    return evaluations


def _as_paths(files: PathLike | Sequence[PathLike]) -> list[Path]:
    if isinstance(files, str | os.PathLike):
        return [Path(files)]
    return [Path(file) for file in files]


def _check_outputs(outputs: list[Path], models: list[Path], data: Path, overwrite: bool) -> None:
    if not outputs:
        return
    if not len(outputs) == len({out.resolve() for out in outputs}) == len(models):
        raise PipelineError(f"{option('out')} needs a different file for each of the {len(models)} models.")
    inputs = [data, *models, *map(sidecar_path, models)]
    for out in outputs:
        if out.suffix.lower() != ".json":
            raise PipelineError(f"{option('out', str(out))} must be a .json file, such as results.json.")
        check_replaceable(out, overwrite=overwrite, inputs=inputs)
