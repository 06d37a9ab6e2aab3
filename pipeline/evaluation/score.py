"""COCO's average precision, as faster-coco-eval computes it.

The evaluator keeps a table of images times classes. So it is given one class at a time, with only the images in which
that class is labelled or found. COCO scores each class on its own, so the figures are the same.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import faster_coco_eval
import numpy as np

from pipeline.evaluation.dataset import Dataset, Label
from pipeline.evaluation.predictions import Prediction

Kind = Literal["boxes", "masks", "keypoints"]

COCO_POINTS = 17
MATCH_IOU = 0.5  # of `Matches`
_IOU_50, _IOU_75 = 0, 5  # places among COCO's thresholds 0.5, 0.55, ... 0.95


class _Metric(NamedTuple):
    iou_type: str  # the evaluator's name for it
    shape_field: str  # what it reads of a results entry
    max_per_class: int  # how many detections of a class in an image COCO counts


_METRICS = {
    "boxes": _Metric("bbox", "bbox", 100),
    "masks": _Metric("segm", "segmentation", 100),
    "keypoints": _Metric("keypoints", "keypoints", 20),
}


@dataclass(frozen=True, eq=False)
class Matches:
    """The N counted detections of a class, best score first, and the label that each meets at `MATCH_IOU`."""

    image: np.ndarray  # INT32 [N], an index into the predictions
    row: np.ndarray  # INT32 [N], an index into that prediction's detections
    score: np.ndarray  # FP64 [N]
    label: np.ndarray  # INT32 [N], an index into that sample's labels; -1 for a false positive
    ignored: np.ndarray  # bool [N]: the label is one that does not count, such as a crowd


@dataclass(frozen=True)
class ClassScore:
    """The figures of one class."""

    name: str
    labels: int  # how many count
    map50_95: float | None
    map50: float | None
    matches: Matches = field(repr=False, compare=False)


@dataclass(frozen=True)
class Score:
    """The figures of one kind. Each is from 0 to 1, or None where there is no label to measure it on."""

    map50_95: float | None
    map50: float | None
    map75: float | None
    small: float | None
    medium: float | None
    large: float | None
    max_per_class: int | None  # how many detections of a class in an image were counted; None for all
    classes: list[ClassScore]


class _Columns(NamedTuple):
    """Detections as parallel arrays, which take a tenth of the memory of the evaluator's dictionaries."""

    category: np.ndarray  # an index into the sorted categories, whose own ids may be of any size
    image: np.ndarray
    row: np.ndarray
    score: np.ndarray
    shape: np.ndarray  # boxes [N,4], keypoints [N,3P], or masks as objects [N]

    def take(self, indices: np.ndarray) -> "_Columns":
        return _Columns(*(column[indices] for column in self))


def score(dataset: Dataset, categories: set[int], predictions: Sequence[Prediction], kind: Kind) -> Score:
    """Score the predictions against their labels of the given categories."""
    scorer = _Scorer(dataset, sorted(categories), predictions, kind)
    classes = []
    by_size = defaultdict(list)
    for category, detections in scorer.detections_by_category():
        class_score, precisions = scorer.score_class(category, detections)
        classes.append(class_score)
        for size, values in precisions.items():
            by_size[size].append(values)
    overall = np.array(by_size["all"])  # [class, IoU]
    return Score(
        map50_95=_mean(overall),
        map50=_mean(overall[:, _IOU_50]),
        map75=_mean(overall[:, _IOU_75]),
        small=_mean(np.array(by_size["small"])),
        medium=_mean(np.array(by_size["medium"])),
        large=_mean(np.array(by_size["large"])),
        max_per_class=scorer.max_per_class,
        classes=classes,
    )


class _Scorer:
    """Feeds the evaluator, which knows an image by its index into the predictions."""

    def __init__(self, dataset: Dataset, categories: list[int], predictions: Sequence[Prediction], kind: Kind) -> None:
        self._dataset = dataset
        self._categories = categories
        self._predictions = predictions
        self._kind = kind
        self._metric = _METRICS[kind]
        self._points = _keypoint_count(predictions)

        self._labels: dict[int, list[tuple[int, int]]] = {category: [] for category in categories}  # image, index
        most_of_a_class = 0
        for image, prediction in enumerate(predictions):
            counts: Counter[int] = Counter()
            for index, label in enumerate(prediction.sample.labels):
                if label.category in self._labels:
                    self._labels[label.category].append((image, index))
                    counts[label.category] += _counts(label, kind)
            most_of_a_class = max([most_of_a_class, *counts.values()])

        # COCO's limit holds wherever it leaves room for every label.
        self.max_per_class: int | None = self._metric.max_per_class
        if most_of_a_class > self._metric.max_per_class:
            self.max_per_class = None

    def detections_by_category(self) -> Iterator[tuple[int, _Columns]]:
        """Each category with its counted detections, by image and then best first."""
        place_of = {category: place for place, category in enumerate(self._categories)}
        parts = [self._image_columns(image, place_of) for image in range(len(self._predictions))]
        parts = [part for part in parts if len(part.score)] or parts[:1]
        columns = _Columns(*map(np.concatenate, zip(*parts, strict=True)))
        del parts
        order = np.argsort(columns.category, kind="stable")
        ends = np.bincount(columns.category, minlength=len(place_of)).cumsum()
        for category, indices in zip(self._categories, np.split(order, ends[:-1]), strict=True):
            yield category, columns.take(indices)

    def score_class(self, category: int, detections: _Columns) -> tuple[ClassScore, dict[str, np.ndarray]]:
        """A class's figures, and for each object size its average precision at each IoU, or -1 without labels."""
        places = self._labels[category]
        labels = [self._predictions[image].sample.labels[index] for image, index in places]
        labelled_images = {image for image, _ in places}
        found_images = set(detections.image.tolist())
        truth = self._truth(places, labelled_images | found_images)
        results = truth.loadRes(self._entries(detections))

        evaluator = self._evaluator(truth, results)
        evaluator.evaluate()
        evaluator.accumulate()
        table = np.asarray(evaluator.eval["precision"])[:, :, 0, :, 0].mean(axis=1)  # [IoU, size]
        precisions = dict(zip(evaluator.params.areaRngLbl, table.T, strict=True))

        label_of = self._match(truth, results, labelled_images & found_images)
        counted = [_counts(label, self._kind) for label in labels]
        matches = _as_matches(detections, label_of, places, counted)
        overall = precisions["all"]
        name = self._dataset.categories[category]
        return ClassScore(name, sum(counted), _mean(overall), _mean(overall[[_IOU_50]]), matches), precisions

    def _image_columns(self, image: int, place_of: dict[int, int]) -> _Columns:
        """The counted detections of an image, rounded as in a results file, so that it gives the same figures."""
        places, rows, scores, shapes = [], [], [], []
        taken: Counter[int] = Counter()
        for row, entry in self._predictions[image].entries():
            category = entry["category_id"]
            if category in place_of and taken[category] != self.max_per_class:
                taken[category] += 1
                places.append(place_of[category])
                rows.append(row)
                scores.append(entry["score"])
                shapes.append(entry[self._metric.shape_field])
        return _Columns(
            category=np.array(places, np.int32),
            image=np.full(len(rows), image, np.int32),
            row=np.array(rows, np.int32),
            score=np.array(scores),
            shape=np.array(shapes),
        )

    def _truth(self, places: list[tuple[int, int]], images: set[int]) -> faster_coco_eval.COCO:
        image_entries = []
        for image in images:
            found = self._predictions[image].found
            image_entries.append({"id": image, "width": found.width, "height": found.height})
        annotations = []
        for number, (image, index) in enumerate(places, 1):  # the evaluator takes 0 for "no match"
            prediction = self._predictions[image]
            scale = (1, 1)
            if self._dataset.relative:
                scale = (prediction.found.width, prediction.found.height)
            annotation = _annotation(prediction.sample.labels[index], scale, self._kind, self._points)
            annotations.append({"id": number, "image_id": image, "category_id": 1, **annotation})
        return faster_coco_eval.COCO({"images": image_entries, "annotations": annotations, "categories": [{"id": 1}]})

    def _entries(self, detections: _Columns) -> list[dict[str, Any]]:
        rows = zip(detections.image.tolist(), detections.score.tolist(), detections.shape.tolist(), strict=True)
        return [
            {"image_id": image, "category_id": 1, "score": confidence, self._metric.shape_field: shape}
            for image, confidence, shape in rows
        ]

    def _evaluator(self, truth: faster_coco_eval.COCO, results: faster_coco_eval.COCO) -> Any:
        sigmas = self._dataset.sigmas
        if sigmas is None and self._points != COCO_POINTS:
            sigmas = [1 / self._points] * self._points
        evaluator = faster_coco_eval.COCOeval_faster(
            truth, results, self._metric.iou_type, kpt_oks_sigmas=sigmas, print_function=lambda *_: None
        )
        evaluator.params.catIds = [1]
        evaluator.params.maxDets = [max(1, len(results.anns))]  # the limit has been applied already
        return evaluator

    def _match(self, truth: faster_coco_eval.COCO, results: faster_coco_eval.COCO, images: set[int]) -> dict[int, int]:
        """The place among the class's labels for each detection that meets one, by the detection's place.

        This takes a run of its own, since the evaluator pools the matches of all its thresholds and sizes.
        """
        if not images:
            return {}
        evaluator = self._evaluator(truth, results)
        evaluator.params.imgIds = sorted(images)
        evaluator.params.iouThrs = np.array([MATCH_IOU])
        evaluator.params.areaRng = evaluator.params.areaRng[:1]
        evaluator.params.areaRngLbl = evaluator.params.areaRngLbl[:1]
        evaluator.evaluate()
        evaluator.accumulate()
        label_of = {}
        for pair in evaluator.eval["matched"]:
            detection_id, label_id = pair.split("_")
            label_of[int(detection_id) - 1] = int(label_id) - 1
        return label_of


def _as_matches(
    detections: _Columns, label_of: dict[int, int], places: list[tuple[int, int]], counted: list[bool]
) -> Matches:
    label = np.full(len(detections.score), -1, np.int32)
    ignored = np.zeros(len(label), bool)
    for detection, place in label_of.items():
        _, label[detection] = places[place]
        ignored[detection] = not counted[place]
    order = np.argsort(-detections.score, kind="stable")
    return Matches(
        detections.image[order], detections.row[order], detections.score[order], label[order], ignored[order]
    )


def _keypoint_count(predictions: Sequence[Prediction]) -> int:
    for prediction in predictions:
        if prediction.found.keypoints is not None:
            return prediction.found.keypoints.shape[1]
    return COCO_POINTS


def _counts(label: Label, kind: Kind) -> bool:
    """Whether a model has to find this label. The others mark regions in which detections are ignored."""
    if label.crowd:
        return False
    if kind == "masks":
        return bool(label.mask)
    if kind == "keypoints":
        return _visible_points(label) > 0
    return True


def _visible_points(label: Label) -> int:
    visibilities = (label.keypoints or [])[2::3]
    return sum(visibility > 0 for visibility in visibilities)


def _annotation(label: Label, scale: tuple[int, int], kind: Kind, points: int) -> dict[str, Any]:
    """A label in pixels, as the evaluator takes it."""
    box = _scaled(label.box, scale)
    annotation = {"bbox": box, "area": label.area * scale[0] * scale[1], "iscrowd": int(label.crowd)}
    if kind == "keypoints":
        annotation["keypoints"] = _scaled(label.keypoints or [0.0] * 3 * points, (*scale, 1))
        annotation["num_keypoints"] = _visible_points(label)
    elif kind == "masks" and isinstance(label.mask, dict):
        annotation["segmentation"] = dict(label.mask)
    elif kind == "masks" and label.mask:
        annotation["segmentation"] = [_scaled(polygon, scale) for polygon in label.mask]
    elif kind == "masks":  # no mask to compare with, so its box is treated as a crowd
        x, y, width, height = box
        annotation["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
        annotation["iscrowd"] = 1
    return annotation


def _scaled(values: Sequence[float], scale: tuple[int, ...]) -> list[float]:
    """Each value times its factor, with the factors repeating."""
    return [value * scale[index % len(scale)] for index, value in enumerate(values)]


def _mean(precisions: np.ndarray) -> float | None:
    """The mean of what was measured. The evaluator gives -1 for the rest."""
    measured = precisions[precisions >= 0]
    if not measured.size:
        return None
    return float(measured.mean())
