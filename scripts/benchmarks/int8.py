"""What INT8 costs a model, photo by photo against its float self, with 95% intervals.

    python -m scripts.benchmarks.int8 FLOAT INT8... --photos DIR [--labels FILE] [--part report]

The models are ONNX files, or engines with the runtime tail. Each INT8 model gets one line of JSON:

    agreement   its mAP50-95 with the float model's detections above 0.25 as the labels; 100 is no change
    count       the change in the number of detections above 0.25, in percent
    map         the change in mAP50-95 on the COCO labels, in points
    speed       for two engines, the images per second of each alone, on photos at its full batch, and their ratio

Every third photo is for choosing between methods, and the others are for reporting. Take all for a model that played no
part in the choice. Each is also run mirrored, which gives it other rounding errors. The intervals come from resampling
the photos.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from pipeline import Detections, Detector, Failure
from pipeline.evaluation.matching import IOU_THRESHOLDS, RECALLS, Pairs, match
from pipeline.evaluation.metrics import box_overlaps
from pipeline.evaluation.rows import ranks_in_runs
from pipeline.images import decode
from pipeline.models.files import ENGINE_SUFFIXES
from scripts.benchmarks.our_side import engine_alone
from scripts.benchmarks.turns import race

_CONF = 0.25
_RESAMPLES = 400
_MOST_PER_CLASS = 100  # detections in an image, by COCO's rules
_SPEED_ROUNDS = 3

Annotation = dict[str, Any]  # as in a COCO file. Photo n has the image id 2n, and 2n + 1 when it is mirrored


class ClassMatches(NamedTuple):
    """One class's detections, best first, and its labels."""

    photos: np.ndarray  # [N]
    hits: np.ndarray  # bool [10,N], for each IoU threshold
    misses: np.ndarray  # the same; a detection of a crowd is neither
    label_photos: np.ndarray


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("float_model", type=Path)
    parser.add_argument("int8_models", type=Path, nargs="+")
    parser.add_argument("--photos", type=Path, required=True, help="JPEGs that played no part in calibration")
    parser.add_argument("--labels", type=Path, help="COCO JSON for the photos")
    parser.add_argument("--part", choices=["choose", "report", "all"], default="report")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of an engine's turn; 0 times nothing")
    args = parser.parse_args()

    photos = sorted(args.photos.glob("*.jpg"))
    if args.part != "all":
        photos = [path for number, path in enumerate(photos) if (number % 3 == 0) == (args.part == "choose")]
    draws = _draws(len(photos))
    with ThreadPoolExecutor() as threads:
        pictures = list(threads.map(lambda path: decode.decode(path.read_bytes()), photos))
    in_float = _detect(args.float_model, pictures)
    own_labels = [found for found in in_float if found["score"] > _CONF]
    if not own_labels:
        parser.error(f"{args.float_model} finds nothing above {_CONF} in these photos")
    labels = _read_labels(args.labels, photos) if args.labels else None
    float_map = mean_average_precision(in_float, labels, draws) if labels else None
    for model in args.int8_models:
        in_int8 = _detect(model, pictures)
        figures = {
            "model": model.name,
            "photos": len(photos),
            "float_count": len(own_labels),
            "agreement": _with_interval(mean_average_precision(in_int8, own_labels, draws)),
            "count": _with_interval(100 * _counts(in_int8, draws) / _counts(in_float, draws) - 100),
        }
        if labels and float_map is not None:
            figures["float_map"] = round(float(float_map[0]), 2)
            figures["map"] = _with_interval(mean_average_precision(in_int8, labels, draws) - float_map)
        if args.seconds and all(path.suffix.lower() in ENGINE_SUFFIXES for path in (args.float_model, model)):
            figures["speed"] = _speeds(args.float_model, model, args.photos, args.seconds)
        print(json.dumps(figures), flush=True)


def mean_average_precision(detections: list[Annotation], labels: list[Annotation], draws: np.ndarray) -> np.ndarray:
    """mAP50-95 in points for each row of `draws`, which says how often each photo counts."""
    total = np.zeros(len(draws))
    classes_present = np.zeros(len(draws))
    detections_by_class = _by_class(detections)
    for class_id, own_labels in _by_class(labels).items():
        matches = _match(detections_by_class[class_id], own_labels)
        label_counts = draws[:, matches.label_photos].sum(axis=1)
        present = label_counts > 0
        total[present] += _average_precision(matches, draws[present], label_counts[present])
        classes_present += present
    scored = classes_present > 0  # a draw may hold no label at all
    return np.divide(100 * total, classes_present, out=np.full(len(draws), np.nan), where=scored)


def _speeds(float_engine: Path, int8_engine: Path, photos: Path, seconds: float) -> dict[str, float]:
    turns = {"float": engine_alone(float_engine, photos, seconds), "int8": engine_alone(int8_engine, photos, seconds)}
    rates = race(_SPEED_ROUNDS, turns)
    ratio = rates["int8"] / rates["float"]
    return {"float": round(rates["float"]), "int8": round(rates["int8"]), "ratio": round(ratio, 3)}


def _draws(count: int) -> np.ndarray:
    """The photos as they are, and then resampled."""
    resampled = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return np.vstack([np.ones(count), resampled])


def _with_interval(figures: np.ndarray) -> dict[str, float]:
    resampled = figures[1:]
    spread = float(resampled[np.isfinite(resampled)].std())
    return {"value": round(float(figures[0]), 2), "plus_minus": round(1.96 * spread, 2)}


def _counts(detections: list[Annotation], draws: np.ndarray) -> np.ndarray:
    photos = [found["image_id"] // 2 for found in detections if found["score"] > _CONF]
    return np.asarray(draws[:, photos].sum(axis=1))


def _detect(model: Path, pictures: list[np.ndarray]) -> list[Annotation]:
    def both_ways() -> Iterator[np.ndarray]:
        for pixels in pictures:
            yield pixels
            yield cv2.flip(pixels, 1)

    with Detector(model, conf=0.001, max_det=300) as detector:
        results = enumerate(detector.stream(both_ways()))
        return [annotation for image_id, found in results for annotation in _annotations(image_id, found)]


def _annotations(image_id: int, found: Detections | Failure) -> Iterator[Annotation]:
    assert isinstance(found, Detections), found  # the photo has been decoded already
    for (left, top, right, bottom), score, class_id in zip(
        found.xyxy.tolist(), found.confidence.tolist(), found.class_id.tolist(), strict=True
    ):
        box = [left, top, right - left, bottom - top]
        yield {"image_id": image_id, "category_id": class_id, "bbox": box, "score": score}


def _read_labels(path: Path, photos: list[Path]) -> list[Annotation]:
    dataset = json.loads(path.read_bytes())
    class_ids = {id_: number for number, id_ in enumerate(sorted(entry["id"] for entry in dataset["categories"]))}
    numbers = {photo.name: number for number, photo in enumerate(photos)}
    images = {image["id"]: image for image in dataset["images"] if image["file_name"] in numbers}
    labels = []
    for label in dataset["annotations"]:
        image = images.get(label["image_id"])
        if image is None:
            continue
        image_id = 2 * numbers[image["file_name"]]
        left, top, width, height = label["bbox"]
        common = {"category_id": class_ids[label["category_id"]], "iscrowd": label.get("iscrowd", 0)}
        labels.append(common | {"image_id": image_id, "bbox": [left, top, width, height]})
        labels.append(common | {"image_id": image_id + 1, "bbox": [image["width"] - left - width, top, width, height]})
    return labels


def _by_class(annotations: list[Annotation]) -> dict[int, list[Annotation]]:
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation["category_id"]].append(annotation)
    return groups


def _match(detections: list[Annotation], labels: list[Annotation]) -> ClassMatches:
    """Pair the detections of one class with its labels."""
    images = np.array([found["image_id"] for found in detections], int)
    scores = np.array([found["score"] for found in detections])
    order = np.lexsort((-scores, images))
    order = order[ranks_in_runs(images[order]) < _MOST_PER_CLASS]
    images = images[order]
    boxes = np.reshape([found["bbox"] for found in detections], (-1, 4))[order]

    label_images = np.array([label["image_id"] for label in labels])
    label_boxes = np.array([label["bbox"] for label in labels])
    crowd = np.array([label.get("iscrowd", 0) for label in labels], bool)
    rows, columns = np.nonzero(images[:, None] == label_images)
    overlaps = box_overlaps(boxes[rows], label_boxes[columns], crowd[columns])
    close = overlaps >= IOU_THRESHOLDS[0]
    paired, partners = match(Pairs(rows[close], columns[close], overlaps[close]), images, ~crowd[:, None], crowd)

    taken = np.full((len(images), len(IOU_THRESHOLDS)), -1)
    taken[paired] = partners[:, 0]
    best_first = np.argsort(-scores[order], kind="stable")
    taken = taken[best_first].T
    return ClassMatches(images[best_first] // 2, (taken >= 0) & ~crowd[taken], taken < 0, label_images[~crowd] // 2)


def _average_precision(matches: ClassMatches, draws: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
    """One class's AP for each draw. Precision peaks at hits, so the misses between two of them are summed first."""
    total = np.zeros(len(draws))
    for is_hit, is_miss in zip(matches.hits, matches.misses, strict=True):
        misses_by_photo = np.zeros((draws.shape[1], is_hit.sum() + 1))
        np.add.at(misses_by_photo, (matches.photos[is_miss], is_hit.cumsum()[is_miss]), 1)
        misses = (draws @ misses_by_photo[:, :-1]).cumsum(axis=1)
        hits = draws[:, matches.photos[is_hit]].cumsum(axis=1)
        precision = hits / np.maximum(hits + misses, 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recalls_reached = RECALLS.searchsorted(hits / label_counts[:, None], side="right")
        total += (best_from_here * np.diff(recalls_reached, axis=1, prepend=0)).sum(axis=1)
    return total / (len(IOU_THRESHOLDS) * len(RECALLS))


if __name__ == "__main__":
    main()
