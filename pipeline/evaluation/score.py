"""COCO's average precision, as faster-coco-eval computes it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import faster_coco_eval as evaluator
import numpy as np

from pipeline.evaluation.dataset import Dataset, Label, Sample

# For each kind of figure: the evaluator's name for it, and the field of a results entry that it reads.
KINDS = {"boxes": ("bbox", "bbox"), "masks": ("segm", "segmentation"), "keypoints": ("keypoints", "keypoints")}
COCO_POINTS = 17


@dataclass(slots=True)
class Seen:
    """An image that the model has run on, and what it found as entries of a COCO results file."""

    sample: Sample
    width: int
    height: int
    entries: list[dict[str, Any]]


@dataclass(frozen=True)
class ClassScore:
    name: str
    labels: int
    map50_95: float | None
    map50: float | None


@dataclass(frozen=True)
class Score:
    """Each figure is from 0 to 1, or None where there is no label to measure it on."""

    map50_95: float | None
    map50: float | None
    map75: float | None
    small: float | None
    medium: float | None
    large: float | None
    classes: list[ClassScore]


def score(dataset: Dataset, categories: set[int], seen: Sequence[Seen], kind: str, points: int = COCO_POINTS) -> Score:
    # Images and labels are numbered afresh from 1: the evaluator needs integers, and takes label 0 for "no match".
    (metric, field), ids = KINDS[kind], sorted(categories)
    images, entries = [], []
    labels: list[dict[str, Any]] = []
    for number, image in enumerate(seen, 1):
        images.append({"id": number, "width": image.width, "height": image.height})
        scale = (image.width, image.height) if dataset.relative else (1, 1)
        for label in image.sample.labels:
            if label.category in categories:
                labels.append({"id": len(labels) + 1, "image_id": number, **_annotation(label, scale, kind, points)})
        entries += [
            {"image_id": number, "category_id": entry["category_id"], "score": entry["score"], field: entry[field]}
            for entry in image.entries
            if entry["category_id"] in categories
        ]
    truth = evaluator.COCO({"images": images, "annotations": labels, "categories": [{"id": i} for i in ids]})
    sigmas = dataset.sigmas or (None if points == COCO_POINTS else [1 / points] * points)
    run = evaluator.COCOeval_faster(
        truth, truth.loadRes(entries), metric, kpt_oks_sigmas=sigmas, print_function=lambda *_: None
    )
    run.params.catIds = ids
    run.evaluate()
    run.accumulate()

    table = np.asarray(run.eval["precision"])[..., -1]  # [IoU from 0.5 to 0.95, recall, category, size]
    overall = table[..., 0]
    by_size = {name: _mean(table[..., index]) for index, name in enumerate(run.params.areaRngLbl)}
    counts = Counter(label["category_id"] for label in labels if not label["iscrowd"] and label.get("num_keypoints", 1))
    classes = [
        ClassScore(dataset.categories[category], counts[category], _mean(overall[..., i]), _mean(overall[0, :, i]))
        for i, category in enumerate(ids)
    ]
    sizes = (by_size.get("small"), by_size["medium"], by_size["large"])
    return Score(by_size["all"], _mean(overall[0]), _mean(overall[5]), *sizes, classes)


def _annotation(label: Label, scale: tuple[int, int], kind: str, points: int) -> dict[str, Any]:
    entry = {
        "category_id": label.category,
        "bbox": _scaled(label.box, scale),
        "area": label.area * scale[0] * scale[1],
        "iscrowd": int(label.crowd),
    }
    if kind == "masks" and isinstance(label.outline, dict):
        entry["segmentation"] = dict(label.outline)
    elif kind == "masks" and label.outline:
        entry["segmentation"] = [_scaled(polygon, scale) for polygon in label.outline]
    elif kind == "masks":  # no mask to compare with: like a crowd, its box is a region that does not count
        x, y, width, height = _scaled(label.box, scale)
        entry.update(segmentation=[[x, y, x + width, y, x + width, y + height, x, y + height]], iscrowd=1)
    elif kind == "keypoints":
        keypoints = _scaled(label.keypoints or [0.0] * 3 * points, (*scale, 1))
        entry.update(keypoints=keypoints, num_keypoints=sum(visible > 0 for visible in keypoints[2::3]))
    return entry


def _scaled(values: Sequence[float], scale: tuple[int, ...]) -> list[float]:
    return [value * scale[index % len(scale)] for index, value in enumerate(values)]


def _mean(precisions: np.ndarray) -> float | None:
    measured = precisions[precisions >= 0]
    return float(measured.mean()) if measured.size else None
