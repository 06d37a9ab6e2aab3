"""What INT8 costs a model, photo by photo against its float self, with 95% intervals.

    python -m scripts.benchmarks.int8 FLOAT INT8... --photos DIR [--labels FILE] [--part report]

The models are ONNX files, or engines with the runtime tail. Each INT8 model gets one line of JSON:

    agreement   its mAP50-95 with the float model's detections above 0.25 as the labels; 100 is no change
    count       the change in the number of detections above 0.25, in percent
    map         the change in mAP50-95 on the COCO labels, in points

Every third photo is for choosing between methods, and the others are for reporting. Each is also run mirrored, which
gives it other rounding errors. The intervals come from resampling the photos.
"""

import argparse
import contextlib
import io
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline import Detections, Detector, Failure
from pipeline.images import decode

_CONF = 0.25
_RESAMPLES = 400
_RECALLS = np.linspace(0, 1, 101)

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
    parser.add_argument("--part", choices=["choose", "report"], default="report")
    args = parser.parse_args()

    every_photo = sorted(args.photos.glob("*.jpg"))
    photos = [path for number, path in enumerate(every_photo) if (number % 3 == 0) == (args.part == "choose")]
    draws = _draws(len(photos))
    in_float = _detect(args.float_model, photos)
    own_labels = [found for found in in_float if found["score"] > _CONF]
    labels = _read_labels(args.labels, photos) if args.labels else None
    float_map = mean_average_precision(in_float, labels, draws) if labels else None
    for model in args.int8_models:
        in_int8 = _detect(model, photos)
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
        print(json.dumps(figures), flush=True)


def mean_average_precision(detections: list[Annotation], labels: list[Annotation], draws: np.ndarray) -> np.ndarray:
    """mAP50-95 in points for each row of `draws`, which says how often each photo counts."""
    classes = list(_match(detections, labels, draws.shape[1]))
    figures = []
    for weights in draws:
        present = [matches for matches in classes if weights[matches.label_photos].any()]
        figures.append(100 * np.mean([_average_precision(matches, weights) for matches in present]))
    return np.array(figures)


def _draws(count: int) -> np.ndarray:
    """The photos as they are, and then resampled."""
    resampled = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return np.vstack([np.ones(count), resampled])


def _with_interval(figures: np.ndarray) -> dict[str, float]:
    return {"value": round(float(figures[0]), 2), "plus_minus": round(1.96 * float(figures[1:].std()), 2)}


def _counts(detections: list[Annotation], draws: np.ndarray) -> np.ndarray:
    photos = [found["image_id"] // 2 for found in detections if found["score"] > _CONF]
    return np.asarray(draws[:, photos].sum(axis=1))


def _detect(model: Path, photos: list[Path]) -> list[Annotation]:
    def both_ways() -> Iterator[np.ndarray]:
        for path in photos:
            pixels = decode.decode(path.read_bytes())
            yield pixels
            yield pixels[:, ::-1].copy()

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


def _match(detections: list[Annotation], labels: list[Annotation], photo_count: int) -> Iterator[ClassMatches]:
    """Let pycocotools pair the detections with the labels."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_dataset(labels, photo_count), _dataset(detections, photo_count), "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
    by_class = defaultdict(list)
    for image in filter(None, evaluation.evalImgs):
        by_class[image["category_id"]].append(image)
    for images in by_class.values():
        order = np.argsort(-np.concatenate([image["dtScores"] for image in images]), kind="stable")
        photos = np.array([image["image_id"] // 2 for image in images])
        matched = np.hstack([image["dtMatches"] for image in images])[:, order] > 0
        counted = np.hstack([image["dtIgnore"] for image in images])[:, order] == 0
        yield ClassMatches(
            photos.repeat([len(image["dtScores"]) for image in images])[order],
            matched & counted,
            ~matched & counted,
            photos.repeat([np.sum(image["gtIgnore"] == 0) for image in images]),
        )


def _dataset(annotations: list[Annotation], photo_count: int) -> COCO:
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": image_id} for image_id in range(2 * photo_count)],
        "categories": [{"id": id_} for id_ in {annotation["category_id"] for annotation in annotations}],
        "annotations": [
            {"id": number, "area": 1, "iscrowd": 0} | annotation for number, annotation in enumerate(annotations, 1)
        ],
    }
    dataset.createIndex()
    return dataset


def _average_precision(matches: ClassMatches, weights: np.ndarray) -> float:
    hits = np.cumsum(matches.hits * weights[matches.photos], axis=1)
    misses = np.cumsum(matches.misses * weights[matches.photos], axis=1)
    precision = hits / np.maximum(hits + misses, 1)
    best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    recall = hits / weights[matches.label_photos].sum()
    curves = zip(best_from_here, recall, strict=True)
    return float(np.mean([np.append(best, 0)[np.searchsorted(reached, _RECALLS)] for best, reached in curves]))


if __name__ == "__main__":
    main()
