"""One model on one dataset, through the same `Detector` that `detect` uses."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipeline.backends import describe
from pipeline.backends.request import conf_by_class, thresholds_for
from pipeline.classes import parse_conf
from pipeline.detector import Detector
from pipeline.errors import ImageError, PipelineError
from pipeline.evaluation import limits
from pipeline.evaluation.categories import match_classes
from pipeline.evaluation.dataset import Dataset, Sample
from pipeline.evaluation.kinds import kinds_to_score
from pipeline.evaluation.operating import ConfRange
from pipeline.evaluation.options import EvalOptions
from pipeline.evaluation.orientation import align_with_labels
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.result import Evaluation
from pipeline.evaluation.score import score
from pipeline.models.cache import runnable_model
from pipeline.models.files import is_engine
from pipeline.results import Failure, Result
from pipeline.sources import IMAGE_SUFFIXES, is_plain_image_name
from pipeline.spec import Spec, sidecar_path
from pipeline.text import counted
from pipeline.video import is_video

log = logging.getLogger("pipeline")

# Wraps a model's results, and is told how many there will be.
Progress = Callable[[Iterable[Result], int], Iterable[Result]]


class Model(NamedTuple):
    """A model that is ready to run."""

    path: Path  # as the caller named it
    runnable: Path  # the ONNX file or engine that runs in its place
    spec: Spec


def open_model(path: Path, options: EvalOptions) -> Model:
    """Export or build a model if it needs that, and read its description."""
    runnable = runnable_model(path, options.device, batch=options.batch)
    return Model(path, runnable, describe(runnable))


class Run:
    """One model on one dataset. Making it checks that they fit, so that no long run ends in a refusal."""

    def __init__(self, model: Model, dataset: Dataset, categories: set[int], options: EvalOptions) -> None:
        spec = model.spec
        self.model = model.path
        self._runnable = model.runnable
        self._spec = spec
        self._dataset = dataset
        self._categories = categories
        self._options = options
        by_order = options.by_order or not dataset.named
        self._category_of = match_classes(dataset, categories, spec.names, model.path, by_order)
        self._kinds = kinds_to_score(dataset, categories, spec, model.path)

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
        given = {"conf": min(lowest_confs), "iou": options.iou, "max_det": options.max_det}
        thresholds_for(spec, model.runnable, self._baked is not None, **given)  # refuses what the detector would
        detect_confs = conf_by_class(spec.names, asked, spec.thresholds.conf).clip(min=lowest_confs).tolist()
        self._confs = {
            category: ConfRange(lowest_confs[class_id], detect_confs[class_id])
            for class_id, category in self._category_of.items()
            if category in categories
        }

    def evaluate(self, progress: Progress | None) -> Evaluation:
        """Run the model on all images, and score it."""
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


def _inputs(samples: list[Sample]) -> Iterable[str | bytes | Failure]:
    """Inputs that give exactly one result for each sample. A list is the quickest, but must not hold whole files."""
    sources = list(map(_source, samples))
    if any(isinstance(source, str) and is_video(source) for source in sources):
        return map(_single_image, sources)
    return sources


def _source(sample: Sample) -> str | Failure:
    """A sample's path, unless a detector would take that for a folder or a glob."""
    source = str(sample.path)
    if is_plain_image_name(source) or sample.path.is_file():
        return source
    return Failure(source, "there is no such file")


def _single_image(source: str | Failure) -> str | bytes | Failure:
    """The source itself, or the bytes of an animation or a TIFF with pages: those give only the first frame."""
    if isinstance(source, Failure) or not is_video(source):
        return source
    if not source.lower().endswith(IMAGE_SUFFIXES):
        return Failure(source, "it is a video, not an image")
    try:
        return Path(source).read_bytes()
    except OSError as error:
        return Failure(source, f"cannot read it ({error.strerror})")


def _id_order(prediction: Prediction) -> tuple[bool, int | str]:
    """pycocotools breaks ties between scores by the order of image ids. Numbers come before other ids."""
    image_id = prediction.sample.id
    if isinstance(image_id, int):
        return False, image_id
    return True, str(image_id)
