"""A model's accuracy on a dataset, through the same `Detector` that `detect` uses."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from pipeline.backends import describe
from pipeline.detector import Detector
from pipeline.errors import ImageError, PipelineError, command
from pipeline.evaluation.coco import read_coco
from pipeline.evaluation.dataset import Dataset, match_classes
from pipeline.evaluation.frames import in_frame_of
from pipeline.evaluation.score import COCO_POINTS, Score, Seen, score
from pipeline.evaluation.yolo import read_yolo
from pipeline.models.files import export_again, is_engine, read_sidecar
from pipeline.outputs.records import coco_entries
from pipeline.results import Failure, Result
from pipeline.spec import Thresholds, sidecar_path
from pipeline.video import is_video

log = logging.getLogger("pipeline")

CONF, MAX_DET = 0.001, 300  # what published figures use


@dataclass
class Evaluation:
    model: Path
    backend: str
    thresholds: Thresholds
    scores: dict[str, Score]  # of "boxes", and of "masks" or "keypoints"
    seen: list[Seen]
    failures: list[Failure]
    commands: list[str]  # that lead to the comparable figure, if thresholds baked into the model prevent it

    @property
    def comparable(self) -> bool:
        return _comparable(self.thresholds)


def read_dataset(path: Path, images: Path | None = None, split: str | None = None) -> Dataset:
    if images and not images.is_dir():
        raise PipelineError(f"--images {images} is no folder. Name the folder that holds the dataset's images.")
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise PipelineError(f"--data {path} is neither a COCO .json file nor a YOLO data.yaml. Name one of those.")
    is_coco = path.suffix.lower() == ".json"
    if split and (is_coco or images):
        raise PipelineError(f"--split cannot be used with {'COCO JSON' if is_coco else '--images'}. Leave it out.")
    return read_coco(path, images) if is_coco else read_yolo(path, images, split)


class Trial:
    """One model on one dataset. Making it checks that they fit, so that no long run ends in a refusal."""

    def __init__(self, model: Path, dataset: Dataset, categories: set[int], by_order: bool = False) -> None:
        self.model, self.dataset, self.categories = model, dataset, categories
        self.spec = describe(model)
        self.category_of = match_classes(dataset, categories, self.spec.names, model, by_order)
        self.points = self.spec.extras // 3 if self.spec.task == "pose" else COCO_POINTS
        self.kinds = self._kinds()

    def run(self, conf: float | None = None, max_det: int | None = None, **options: Any) -> Evaluation:
        """`options` are those of `Detector`."""
        is_onnx = not is_engine(self.model)
        baked = None if is_onnx or self.spec.tail == "runtime" else self.spec.thresholds
        if conf is None:
            conf = max(CONF, baked.conf) if baked else CONF
        if max_det is None:
            max_det = min(MAX_DET, baked.max_det) if baked else MAX_DET
        paths = [str(sample.path) for sample in self.dataset.samples]
        inputs = (Failure(path, "it is a video, not an image") if is_video(path) else path for path in paths)
        with Detector(self.model, conf=conf, max_det=max_det, lift_thresholds=is_onnx, **options) as detector:
            backend, thresholds = detector.backend, detector.thresholds
            log.info("Running %s on %d images with %s", self.model, len(paths), backend)
            console = Console(stderr=True)
            shown = {"total": len(paths), "console": console, "transient": True, "disable": not console.is_terminal}
            seen, failures = self._collect(track(detector.stream(inputs), "images", **shown))  # type: ignore[arg-type]
        if not any(label.category in self.categories for image in seen for label in image.sample.labels):
            first = failures[0]
            raise PipelineError(f"no labelled image of {self.dataset.path} can be used. {first.source}: {first.error}")
        scores = {kind: score(self.dataset, self.categories, seen, kind, self.points) for kind in self.kinds}
        rebuild = baked and not _comparable(baked) and sidecar_path(self.model).exists()
        commands = rebuild_commands(self.model) if rebuild else []
        return Evaluation(self.model, backend, thresholds, scores, seen, failures, commands)

    def _collect(self, results: Iterable[Result]) -> tuple[list[Seen], list[Failure]]:
        seen, failures = [], []
        for sample, result in zip(self.dataset.samples, results, strict=True):
            try:
                if isinstance(result, Failure):
                    raise ImageError(result.error)
                found = in_frame_of(sample, result)
            except ImageError as error:
                failures.append(Failure(str(sample.path), str(error)))
                continue
            entries = [
                {**entry, "category_id": self.category_of[entry["category_id"]]}
                for entry in coco_entries(found, sample.id)
                if entry["category_id"] in self.category_of
            ]
            seen.append(Seen(sample, found.width, found.height, entries))
        return seen, failures

    def _kinds(self) -> Sequence[str]:
        labels = [label for label in self.dataset.labels() if label.category in self.categories and not label.crowd]
        if self.spec.task == "obb":
            log.warning("warning: %s finds rotated boxes; the upright boxes that enclose them are scored", self.model)
        if self.spec.task not in ("segment", "pose"):
            return ["boxes"]
        kind = "masks" if self.spec.task == "segment" else "keypoints"
        lacking = sum(not (label.outline if kind == "masks" else label.keypoints) for label in labels)
        if lacking == len(labels):
            log.warning(
                "warning: %s has no %s, so only the boxes of %s are scored", self.dataset.path, kind, self.model
            )
            return ["boxes"]
        if lacking:
            log.warning("warning: %d of %d labels have no %s, and count only as boxes", lacking, len(labels), kind)
        others = {len(label.keypoints) // 3 for label in labels if label.keypoints} - {self.points}
        if kind == "keypoints" and others:
            raise PipelineError(
                f"{self.model} finds {self.points} keypoints, but {self.dataset.path} labels {min(others)}. "
                "Use the dataset that the model was trained for."
            )
        return ["boxes", kind]


def rebuild_commands(engine: Path) -> list[str]:
    """The commands that make an engine like this one, but with the thresholds of published figures."""
    sidecar = read_sidecar(engine)
    graph, new = engine.with_suffix(".eval.onnx"), engine.with_suffix(".eval.engine")
    settings = (f"--{sidecar.precision}", "--batch", sidecar.batch, "--opt-level", sidecar.opt_level)
    return [
        export_again(engine, "--conf", CONF, "--max-det", MAX_DET, "-o", graph),
        command("build", graph, *settings, "-o", new),
    ]


def _comparable(thresholds: Thresholds) -> bool:
    return thresholds.conf <= CONF and thresholds.max_det >= MAX_DET
