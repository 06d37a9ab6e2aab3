"""Datasets in COCO's JSON format."""

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, option
from pipeline.evaluation.dataset import Dataset, Label, Sample
from pipeline.text import read_text

_IMAGES_PROBED = 200  # in each folder that may hold them
_COMPRESSED_COUNTS = re.compile("[0-o]+")


def read_coco(path: Path, images: Path | None = None) -> Dataset:
    """Read a COCO file. Its images are in the folder `images`, or else in one of the usual places."""
    try:
        stored = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path} is not valid JSON ({error}). Export the dataset again.") from error
    for key in ("images", "annotations", "categories"):
        if not (isinstance(stored, dict) and isinstance(stored.get(key), list)):
            raise PipelineError(f'{path} is not a COCO dataset: it has no list "{key}". Give the file with the labels.')

    reader = _Reader()
    steps = {"categories": reader.add_category, "images": reader.add_image, "annotations": reader.add_label}
    for key, add in steps.items():
        for index, entry in enumerate(stored[key]):
            try:
                add(entry)
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise PipelineError(f"{path}, {key}[{index}]: {cause}. Correct or remove that entry.") from error
    samples = list(reader.samples.values())
    if samples:
        _locate_images(samples, path, images, stored.get("info"))
    return Dataset(path, reader.categories, samples)


class _Reader:
    """Collects the entries of a COCO file, and checks the ids by which they refer to each other."""

    def __init__(self) -> None:
        self.categories: dict[int, str] = {}
        self.samples: dict[str, Sample] = {}  # by `_image_key`

    def add_category(self, entry: dict) -> None:
        category = _integer(entry["id"])
        if category in self.categories:
            raise ValueError(f"the id {entry['id']} is used twice")
        if entry["name"] is None:
            raise KeyError("name")
        self.categories[category] = str(entry["name"])

    def add_image(self, entry: dict) -> None:
        key = _image_key(entry["id"])
        if key in self.samples:
            raise ValueError(f"the id {entry['id']} is used twice")
        sample = Sample(Path(entry["file_name"].replace("\\", "/")), entry["id"], [])
        width = _integer(entry.get("width") or 0)
        height = _integer(entry.get("height") or 0)
        if width and height:
            sample.size = (width, height)
        self.samples[key] = sample

    def add_label(self, entry: dict) -> None:
        sample = self.samples.get(_image_key(entry["image_id"]))
        if sample is None:
            raise ValueError(f"no image has the id {entry['image_id']!r}")
        label = _label(entry)
        if label.category not in self.categories:
            raise ValueError(f"no category has the id {label.category}")
        sample.labels.append(label)


def _label(entry: dict) -> Label:
    box = _numbers(entry["bbox"], "bbox")
    if len(box) != 4 or min(box[2:]) < 0:
        raise ValueError(f"bbox must be x, y, width and height, not {entry['bbox']!r:.60}")
    keypoints = _numbers(entry["keypoints"], "keypoints") if entry.get("keypoints") else []
    if len(keypoints) % 3:
        raise ValueError(f"keypoints must be x, y and visibility for each point, not {len(keypoints)} numbers")
    (area,) = _numbers([entry.get("area") or 0], "area")
    if area <= 0:
        area = box[2] * box[3]
    crowd = bool(_integer(entry.get("iscrowd") or 0))
    return Label(_integer(entry["category_id"]), box, area, crowd, _mask(entry.get("segmentation")), keypoints)


def _mask(stored: Any) -> list[list[float]] | dict | None:
    """A `segmentation` field as run lengths, or as polygons of at least three points."""
    if not stored:
        return None
    if isinstance(stored, dict):
        return _run_lengths(stored)
    if not isinstance(stored[0], list):  # a single polygon, without the list around it
        stored = [stored]
    polygons = [_numbers(points, "segmentation") for points in stored]
    if any(len(points) % 2 for points in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    return [points for points in polygons if len(points) >= 6] or None


def _run_lengths(stored: dict) -> dict:
    height, width = map(_integer, stored["size"])
    counts = stored["counts"]
    if isinstance(counts, str):
        if not _COMPRESSED_COUNTS.fullmatch(counts):  # such as Python's b'...' around them
            raise ValueError(f"the mask's counts are not COCO's compressed run lengths: {counts!r:.30}")
    else:
        counts = [_integer(count) for count in counts]
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError(f"the mask's run lengths do not add up to {width}x{height}")
    return {"size": [height, width], "counts": counts}


def _numbers(values: Any, field: str) -> list[float]:
    """A list of finite numbers, which may be quoted."""
    try:
        numbers = list(map(float, values))
    except (TypeError, ValueError):
        numbers = [math.nan]
    if isinstance(values, str) or not math.isfinite(sum(numbers)):
        raise ValueError(f"{field} must hold numbers, not {values!r:.60}")
    return numbers


def _integer(value: Any) -> int:
    """7, 7.0 or "7" as 7."""
    if type(value) is int:
        return value
    if float(value) % 1:
        raise ValueError(f"{value!r} is not a whole number")
    return int(float(value))


def _image_key(image_id: Any) -> str:
    """An image's id as text: some tools quote it in one list and not in the other."""
    if isinstance(image_id, float):
        image_id = _integer(image_id)
    return str(image_id)


def _locate_images(samples: list[Sample], path: Path, given: Path | None, info: Any) -> None:
    """Complete each sample's path with its folder: the given one, or the usual place that holds most of them."""
    folders = [given.absolute()] if given else _usual_folders(path, info)
    spellings: list[Sequence[Path | str]] = [[sample.path for sample in samples]]
    bare_names = [sample.path.name for sample in samples]
    if len(set(bare_names)) == len(samples):  # the file may hold paths of the machine that labelled them
        spellings.append(bare_names)

    step = len(samples) // _IMAGES_PROBED + 1
    choices = [(folder, names) for names in spellings for folder in folders]
    hits = [_count_files(folder, names[::step]) for folder, names in choices]
    if not max(hits):
        where = f"in {given}" if given else "beside it"
        raise PipelineError(
            f"the images of {path}, such as {samples[0].path}, are not {where}. "
            f"Name their folder with {option('images')}."
        )
    folder, names = choices[hits.index(max(hits))]
    for sample, name in zip(samples, names, strict=True):
        sample.path = folder / name


def _count_files(folder: Path, names: Sequence[Path | str]) -> int:
    return sum(os.path.isfile(os.path.join(folder, name)) for name in names)  # noqa: PTH113, PTH118 (much quicker)


def _usual_folders(path: Path, info: Any) -> list[Path]:
    """Where the images of a COCO file tend to be, likeliest first."""
    home = path.absolute().parent
    split = path.stem.rpartition("_")[2]  # instances_val2017 goes with val2017
    names = (f"images/{split}", split, "images", "data")
    folders = [home, *(home / name for name in names), *(home.parent / name for name in names), home.parent]
    if isinstance(info, dict) and isinstance(info.get("image_folder"), str):  # as `detect` writes it
        folders.insert(0, home / info["image_folder"])
    return folders
