"""Datasets in COCO's JSON format."""

import json
import math
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.evaluation.dataset import Dataset, Label, Sample
from pipeline.text import read_text


def read_coco(path: Path, images: Path | None = None) -> Dataset:
    try:
        stored = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path} is not valid JSON ({error}). Export the dataset again.") from error
    for key in ("images", "annotations", "categories"):
        if not (isinstance(stored, dict) and isinstance(stored.get(key), list)):
            raise PipelineError(f'{path} is no COCO dataset: it has no list "{key}". Give the file with the labels.')

    categories: dict[int, str] = {}
    samples: dict[str, Sample] = {}  # by the id as text: some tools quote it in one list and not in the other

    def add_category(entry: dict) -> None:
        if _whole(entry["id"]) in categories:
            raise ValueError(f"the id {entry['id']} is used twice")
        if entry["name"] is None:
            raise KeyError("name")
        categories[_whole(entry["id"])] = str(entry["name"])

    def add_image(entry: dict) -> None:
        if _id(entry["id"]) in samples:
            raise ValueError(f"the id {entry['id']} is used twice")
        size = (_whole(entry.get("width") or 0), _whole(entry.get("height") or 0))
        name = Path(entry["file_name"].replace("\\", "/"))
        samples[_id(entry["id"])] = Sample(name, entry["id"], [], size if all(size) else None)

    def add_label(entry: dict) -> None:
        sample, label = samples.get(_id(entry["image_id"])), _label(entry)
        if sample is None:
            raise ValueError(f"no image has the id {entry['image_id']!r}")
        if label.category not in categories:
            raise ValueError(f"no category has the id {label.category}")
        sample.labels.append(label)

    for key, add in (("categories", add_category), ("images", add_image), ("annotations", add_label)):
        for index, entry in enumerate(stored[key]):
            try:
                add(entry)
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise PipelineError(f"{path}, {key}[{index}]: {cause}. Correct or remove that entry.") from error
    if samples:
        _locate(list(samples.values()), path, images)
    return Dataset(path, categories, list(samples.values()))


def _label(entry: dict) -> Label:
    box = _numbers(entry["bbox"], "bbox")
    if len(box) != 4 or min(box[2:]) < 0:
        raise ValueError(f"bbox must be x, y, width and height, not {entry['bbox']!r:.60}")
    keypoints = _numbers(entry.get("keypoints") or [], "keypoints")
    if len(keypoints) % 3:
        raise ValueError(f"keypoints must be x, y and visibility for each point, not {len(keypoints)} numbers")
    area = _numbers([entry.get("area") or 0], "area")[0]
    crowd = bool(_whole(entry.get("iscrowd") or 0))
    outline = _outline(entry.get("segmentation"))
    return Label(_whole(entry["category_id"]), box, area if area > 0 else box[2] * box[3], crowd, outline, keypoints)


def _outline(stored: Any) -> list[list[float]] | dict | None:
    if not stored:
        return None
    if isinstance(stored, dict):
        height, width = map(_whole, stored["size"])
        counts = stored["counts"] if isinstance(stored["counts"], str) else list(map(_whole, stored["counts"]))
        if isinstance(counts, list) and (sum(counts) != height * width or min(counts) < 0):
            raise ValueError(f"the mask's run lengths do not add up to {width}x{height}")
        return {"size": [height, width], "counts": counts}
    polygons = [_numbers(points, "segmentation") for points in (stored if isinstance(stored[0], list) else [stored])]
    if any(len(points) % 2 for points in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    return [points for points in polygons if len(points) >= 6] or None


def _numbers(values: Any, name: str) -> list[float]:
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        numbers = [math.nan]
    if isinstance(values, str) or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must hold numbers, not {values!r:.60}")
    return numbers


def _whole(value: Any) -> int:
    if float(value) % 1:
        raise ValueError(f"{value!r} is no whole number")
    return value if type(value) is int else int(float(value))


def _id(value: Any) -> str:
    return str(_whole(value) if isinstance(value, float) else value)


def _locate(samples: list[Sample], path: Path, given: Path | None) -> None:
    """Put each image in its folder: the given one, or the usual place that holds most of them."""
    home, split = path.absolute().parent, path.stem.rpartition("_")[2]  # instances_val2017 goes with val2017
    usual = [root / folder for root in (home, home.parent) for folder in (f"images/{split}", split, "images", "data")]
    folders = [given.absolute()] if given else [home, *usual, home.parent]
    spellings = [[sample.path for sample in samples]]
    if len({sample.path.name for sample in samples}) == len(samples):  # for paths of the machine that labelled them
        spellings.append([Path(sample.path.name) for sample in samples])
    options = [(folder, names) for names in spellings for folder in folders]
    step = len(samples) // 200 + 1
    counts = [sum((folder / name).is_file() for name in names[::step]) for folder, names in options]
    if not max(counts):
        where = f"in {given}" if given else "beside it"
        raise PipelineError(
            f"the images of {path}, such as {samples[0].path}, are not {where}. Name their folder with --images DIR."
        )
    folder, names = options[counts.index(max(counts))]
    for sample, name in zip(samples, names, strict=True):
        sample.path = folder / name
