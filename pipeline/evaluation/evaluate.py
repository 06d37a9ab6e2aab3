"""Models' accuracy on a dataset, through the same `Detector` that `detect` uses."""

import gc
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pipeline.backends import describe
from pipeline.backends.request import conf_by_class
from pipeline.classes import Conf, parse_conf
from pipeline.detector import Detector
from pipeline.errors import ImageError, PipelineError, option
from pipeline.evaluation import limits
from pipeline.evaluation.categories import choose_categories, match_classes, with_model_names
from pipeline.evaluation.coco import read_coco
from pipeline.evaluation.dataset import Dataset, Sample
from pipeline.evaluation.evaluation import Evaluation
from pipeline.evaluation.metrics import Kind
from pipeline.evaluation.operating import ConfRange
from pipeline.evaluation.orientation import align_with_labels
from pipeline.evaluation.predictions import Prediction, write_results
from pipeline.evaluation.report import REPORT_NAME, write_report
from pipeline.evaluation.score import score
from pipeline.evaluation.yolo import read_yolo
from pipeline.evaluation.yolo_settings import is_settings_file
from pipeline.models.cache import runnable_model
from pipeline.models.files import is_engine
from pipeline.ownership import check_replaceable
from pipeline.results import Failure, Result
from pipeline.sources import IMAGE_SUFFIXES
from pipeline.spec import Spec, sidecar_path
from pipeline.text import counted
from pipeline.video import is_video

log = logging.getLogger("pipeline")

PathLike = str | os.PathLike[str]
# Wraps a model's results, and is told how many there will be.
Progress = Callable[[Iterable[Result], int], Iterable[Result]]


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """What is scored, and how the models run."""

    images: PathLike | None = None  # the images' folder, in place of where the dataset has them
    split: str | None = None  # of a YOLO dataset; by default the validation split, or the only one
    classes: Sequence[str] | None = None  # the dataset's classes to score; by default all that have labels
    by_order: bool = False  # match the model's classes to the dataset's by position, not by name
    out: Sequence[PathLike] = ()  # a COCO results file for each model
    draw: PathLike | None = None  # a folder for the report, index.html
    overwrite: bool = False  # also replace files that we did not write, or that have been changed
    # As for `Detector`. By default mAP is measured at 0.001, or what an engine has baked in, and precision and recall
    # at the model's own threshold.
    conf: Conf = None
    max_det: int | None = None  # by default 300 or what the labels need, as far as an engine allows
    # As for `Detector`.
    iou: float | None = None
    device: str | int = "auto"
    batch: int | None = None
    decoder: str = "auto"
    tile: bool | int | None = None
    tile_overlap: float | None = None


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
    """
    options = options or EvalOptions()
    paths = _as_paths(models)
    if not paths:
        raise PipelineError("there is no model to evaluate. Name at least one.")
    outputs = _as_paths(options.out)
    _check_outputs(outputs, paths, Path(data), options.overwrite)
    if options.draw:
        check_replaceable(Path(options.draw, REPORT_NAME), overwrite=options.overwrite)

    dataset = read_dataset(Path(data), Path(options.images) if options.images else None, options.split)
    opened = [_open_model(path, options) for path in paths]
    if not dataset.named:
        for model in reversed(opened):  # all must fit, and the first one's names stay
            dataset = with_model_names(dataset, model.spec.names, model.path)
    categories = choose_categories(dataset, options.classes)
    runs = [_Run(model, dataset, categories, options) for model in opened]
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
    if options.draw:
        report = Path(options.draw, REPORT_NAME)
        check_replaceable(report, overwrite=options.overwrite)
        write_report(report, evaluations)
        log.info("Wrote the report. Open %s in a browser", report)
    return evaluations


def read_dataset(path: Path, images: Path | None = None, split: str | None = None) -> Dataset:
    """Read a COCO or a YOLO dataset, told apart by the file's name. The arguments are those of `EvalOptions`."""
    if images and not images.is_dir():
        raise PipelineError(f"{option('images', str(images))} is not a folder. Name the folder that holds the images.")
    if split and images:
        raise PipelineError(f"{option('split')} cannot be used with {option('images')}. Leave it out.")
    if path.suffix.lower() == ".json":
        if split:
            raise PipelineError(f"{option('split')} cannot be used with COCO JSON. Leave it out.")
        with _without_garbage_collection():
            return read_coco(path, images)
    if is_settings_file(path):
        with _without_garbage_collection():
            return read_yolo(path, images, split)
    raise PipelineError(
        f"{option('data', str(path))} is neither a COCO .json file nor a YOLO dataset's data.yaml, obj.data or "
        "classes.txt. Name one of those."
    )


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A dataset is a great many lists without a cycle among them, which the collector would search again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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


class _Model(NamedTuple):
    path: Path  # as the caller named it
    runnable: Path  # the ONNX file or engine that runs in its place
    spec: Spec


def _open_model(path: Path, options: EvalOptions) -> _Model:
    runnable = runnable_model(path, options.device, batch=options.batch)
    return _Model(path, runnable, describe(runnable))


class _Run:
    """One model on one dataset. Making it checks that they fit, so that no long run ends in a refusal."""

    def __init__(self, model: _Model, dataset: Dataset, categories: set[int], options: EvalOptions) -> None:
        spec = model.spec
        self.model = model.path
        self._runnable = model.runnable
        self._spec = spec
        self._dataset = dataset
        self._categories = categories
        self._options = options
        by_order = options.by_order or not dataset.named
        self._category_of = match_classes(dataset, categories, spec.names, model.path, by_order)
        self._kinds = self._kinds_to_score()

        # Objects of classes that are not scored take up room among the detections too.
        self._findable = set(self._category_of.values())
        self._most_objects = max(limits.object_count(sample, self._findable) for sample in dataset.samples)
        # An ONNX file's thresholds can be lifted, and the runtime tail has none.
        self._baked = None
        if is_engine(model.runnable) and spec.tail != "runtime":
            self._baked = spec.thresholds

        asked = parse_conf(options.conf)
        self._conf = asked
        if asked.default is None:
            baked_conf = self._baked.conf if self._baked else 0
            self._conf = replace(asked, default=max(limits.PUBLISHED_CONF, baked_conf))
        lowest_confs = conf_by_class(spec.names, self._conf, spec.thresholds.conf).tolist()
        detect_confs = conf_by_class(spec.names, asked, spec.thresholds.conf).clip(min=lowest_confs).tolist()
        self._confs = {
            category: ConfRange(lowest_confs[class_id], detect_confs[class_id])
            for class_id, category in self._category_of.items()
            if category in categories
        }

    def evaluate(self, progress: Progress | None) -> Evaluation:
        samples = self._dataset.samples
        with self._open_detector() as detector:
            log.info("Running %s on %s with %s", self.model, counted(len(samples), "image"), detector.backend)
            results: Iterable[Result] = detector.stream(_inputs(samples))
            if progress:
                results = progress(results, len(samples))
            predictions, failures = self._collect(results)
            backend = detector.backend
            thresholds = detector.thresholds
            default_limit = self._default_limit(thresholds.max_det)
        if not any(limits.object_count(prediction.sample, self._categories) for prediction in predictions):
            first = failures[0]
            example = f"For example, {first.source}: {first.error}"
            raise PipelineError(f"no labelled image of {self._dataset.path} can be used. {example}")

        truncated = []
        for prediction in predictions:
            if limits.is_cut_short(prediction, limits.object_count(prediction.sample, self._findable), default_limit):
                truncated.append(prediction.sample.path)
        wanted_max_det = limits.max_det_for(self._most_objects)
        comparable_max_det = min(max(limits.PUBLISHED_MAX_DET, self._most_objects), wanted_max_det)
        commands = []
        is_stricter = self._baked and not limits.is_comparable(
            self._baked.conf, self._baked.max_det, comparable_max_det
        )
        if is_stricter and sidecar_path(self.model).exists():
            commands = limits.rebuild_commands(self.model, wanted_max_det)
        return Evaluation(
            model=self.model,
            backend=backend,
            thresholds=thresholds,
            highest_conf=max(conf.lowest for conf in self._confs.values()),
            dataset=self._dataset,
            scores={kind: score(self._dataset, self._confs, predictions, kind) for kind in self._kinds},
            predictions=predictions,
            failures=failures,
            truncated=truncated,
            comparable_max_det=comparable_max_det,
            commands=commands,
        )

    def _open_detector(self) -> Detector:
        """A detector at the user's thresholds, or else as near to the published ones as the model allows."""
        options = self._options
        max_det = limits.max_det_for(self._most_objects)
        if self._baked:
            max_det = min(max_det, self._baked.max_det)
        return Detector(
            self._runnable,
            conf=self._conf,
            max_det=max_det if options.max_det is None else options.max_det,
            iou=options.iou,
            device=options.device,
            batch=options.batch,
            decoder=options.decoder,
            tile=options.tile,
            tile_overlap=options.tile_overlap,
        )

    def _default_limit(self, max_det: int) -> int | None:
        """How many detections an image can get, unless the user chose that number, here or at export."""
        if self._options.tile:  # the limit is for each tile, and a result says whether one of them reached it
            return None
        if 0 < self._spec.anchors < max_det:  # a head that gives only its best few hundred boxes
            return self._spec.anchors
        if self._options.max_det is not None:
            return None
        if self._baked and self._baked.max_det == max_det and self._spec.max_det_is_users:
            return None
        return max_det

    def _collect(self, results: Iterable[Result]) -> tuple[list[Prediction], list[Failure]]:
        predictions = []
        failures = []
        for sample, result in zip(self._dataset.samples, results, strict=True):
            if isinstance(result, Failure):
                failures.append(Failure(str(sample.path), result.error))
                continue
            try:
                predictions.append(Prediction(sample, align_with_labels(sample, result), self._category_of))
            except ImageError as error:
                failures.append(Failure(str(sample.path), str(error)))
        predictions.sort(key=_id_order)
        return predictions, failures

    def _kinds_to_score(self) -> list[Kind]:
        """Boxes, and rotated boxes, masks or keypoints if both the model and the dataset have them."""
        task = self._spec.task
        if task not in ("obb", "segment", "pose"):
            return ["boxes"]

        labels = [label for label in self._dataset.labels() if label.category in self._categories and not label.crowd]
        if task == "obb":
            if any(isinstance(label.mask, list) for label in labels):
                return ["boxes", "rotated"]
            message = "warning: %s has no rotated boxes, so the upright boxes around those of %s are scored"
            log.warning(message, self._dataset.path, self.model)
            return ["boxes"]
        kind: Kind
        if task == "segment":
            kind = "masks"
            lacking = sum(not label.mask for label in labels)
        else:
            kind = "keypoints"
            lacking = sum(not label.keypoints for label in labels)
            self._check_keypoint_count()
        if lacking == len(labels):
            message = "warning: %s has no %s, so only the boxes of %s are scored"
            log.warning(message, self._dataset.path, kind, self.model)
            return ["boxes"]
        if lacking:
            log.warning("warning: %d of %d labels have no %s, and count only as boxes", lacking, len(labels), kind)
        return ["boxes", kind]

    def _check_keypoint_count(self) -> None:
        points = self._spec.extras // 3
        for label in self._dataset.labels():
            if label.category in self._categories and label.keypoints and len(label.keypoints) != 3 * points:
                raise PipelineError(
                    f"{self.model} finds {points} keypoints, but {self._dataset.path} labels "
                    f"{len(label.keypoints) // 3}. Use the dataset that the model was trained for."
                )


def _inputs(samples: list[Sample]) -> Iterable[str | bytes | Failure]:
    """Inputs that give exactly one result for each sample. A list is the quickest, but must not hold whole files."""
    paths = [str(sample.path) for sample in samples]
    if any(map(is_video, paths)):
        return map(_single_image, samples)
    return paths


def _single_image(sample: Sample) -> str | bytes | Failure:
    """A sample's path, or the bytes of an animation or a TIFF with pages: those give only the first frame."""
    source = str(sample.path)
    if not is_video(source):
        return source
    if sample.path.suffix.lower() not in IMAGE_SUFFIXES:
        return Failure(source, "it is a video, not an image")
    try:
        return sample.path.read_bytes()
    except OSError as error:
        return Failure(source, f"cannot read it ({error.strerror})")


def _id_order(prediction: Prediction) -> tuple[bool, int | str]:
    """pycocotools breaks ties between scores by the order of image ids. Numbers come before other ids."""
    image_id = prediction.sample.id
    if isinstance(image_id, int):
        return False, image_id
    return True, str(image_id)
