"""Datasets in YOLO's format: a data.yaml, and a text file of labels for each image."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import sources
from pipeline.errors import PipelineError
from pipeline.evaluation.dataset import Dataset, Label, Sample, polygon_area
from pipeline.outputs import folders
from pipeline.text import read_text, read_yaml

log = logging.getLogger("pipeline")

PERSON_SHARE = 0.53  # of its box that a person covers on average: the customary scale for keypoints without a mask
SPLITS = ("train", "val", "valid", "validation", "test")


def read_yolo(path: Path, images: Path | None = None, split: str | None = None) -> Dataset:
    settings = _settings(path)
    try:
        categories = _categories(settings)
        shape = [int(size) for size in settings.get("kpt_shape") or []]
        sigmas = [float(sigma) for sigma in settings.get("kpt_oks_sigmas") or []]
        if shape and not (len(shape) == 2 and shape[0] > 0 and shape[1] in (2, 3)):
            raise ValueError(f"kpt_shape must be [points, 2] or [points, 3], not {shape}")
        if sigmas and not ([len(sigmas)] == shape[:1] and min(sigmas) > 0):
            raise ValueError("kpt_oks_sigmas must be a positive number for each point of kpt_shape")
    except (TypeError, ValueError) as error:
        raise PipelineError(f"{path}: {error}. Correct the file.") from error

    places = [images] if images else _places(path, settings, split)
    files = list(dict.fromkeys(file.absolute() for place in places for file in _images(place, path.parent)))
    if not files:
        raise PipelineError(f"there are no images in {', '.join(map(str, places))}. Correct {path}.")
    texts = [next((text for text in _label_files(file) if text.is_file()), None) for file in files]
    if not any(texts):
        raise PipelineError(f"no image has a label file. That of {files[0]} belongs in {_label_files(files[0])[0]}.")
    if None in texts:
        log.info("%d of %d images have no label file and count as showing nothing", texts.count(None), len(files))
    ids = folders.image_ids({str(file): str(file) for file in files}).values()
    samples = [
        Sample(file, name, _labels(text, categories, shape) if text else [])
        for file, name, text in zip(files, ids, texts, strict=True)
    ]
    return Dataset(path, categories, samples, relative=True, sigmas=sigmas or None)


def _settings(path: Path) -> dict[str, Any]:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise PipelineError(f"{path} is no YOLO dataset. It needs lines such as 'val: images' and 'names: [cat, dog]'.")
    return {key: value for key, value in settings.items() if value not in ("", "~", "null")}


def _categories(settings: dict[str, Any]) -> dict[int, str]:
    names = settings.get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not (isinstance(names, dict) and all(str(k).isdecimal() and isinstance(v, str) for k, v in names.items())):
        raise ValueError("names must be a list such as [cat, dog], or a map such as {0: cat, 1: dog}")
    if int(settings.get("nc", len(names))) != len(names):
        raise ValueError(f"nc is {settings['nc']}, but there are {len(names)} names")
    return {int(index): name for index, name in names.items()}


def _places(path: Path, settings: dict[str, Any], split: str | None) -> list[Path]:
    """The folders and image lists of a split."""
    key = next((key for key in ([split] if split else SPLITS[1:4]) if settings.get(key)), None)
    if key is None:
        others = ", ".join(key for key in SPLITS if settings.get(key)) or "none"
        raise PipelineError(f"{path} has no split {split or 'val'!r} (it has: {others}). Use --split or --images.")
    root = _path(settings.get("path", "."))
    places = []
    for entry in map(_path, settings[key] if isinstance(settings[key], list) else [settings[key]]):
        # `path` often names a folder on the machine that trained, and Roboflow writes ../valid for ./valid.
        options = [path.parent / root / entry, path.parent / entry]
        if entry.parts[:1] == ("..",):
            options.insert(0 if "roboflow" in settings else 2, path.parent.joinpath(*entry.parts[1:]))
        options.append(root / entry)
        place = next((option for option in options if option.exists()), None)
        if place is None:
            raise PipelineError(f"{path}: {key} names {options[0]}, which does not exist. Correct it, or use --images.")
        places.append(place)
    return places


def _path(text: object) -> Path:
    return Path(str(text).strip().replace("\\", "/")).expanduser()


def _images(place: Path, home: Path) -> list[Path]:
    if place.suffix.lower() != ".txt" or place.is_dir():
        return [Path(file) for file in sources.images(place)]
    entries = [_path(line) for line in read_text(place).splitlines() if line.strip()]
    options = [[root / entry for root in (place.parent, home, place.parent.parent, Path())] for entry in entries]
    return [next((file for file in files if file.is_file()), files[0]) for files in options]


def _label_files(image: Path) -> list[Path]:
    """Where an image's labels may be: under "labels" in place of the last "images" folder, or beside it."""
    text = image.with_suffix(".txt")
    last = max((i for i, part in enumerate(text.parts) if part in ("images", "Images", "JPEGImages")), default=None)
    return [text] if last is None else [Path(*text.parts[:last], "labels", *text.parts[last + 1 :]), text]


def _labels(path: Path, categories: dict[int, str], shape: list[int]) -> list[Label]:
    labels = {}  # by their numbers: a repeated row is one object
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                row = np.array([float(word) for word in words])
                labels[row.tobytes()] = _label(row, categories, shape)
            except ValueError as error:
                raise PipelineError(f"{path}, line {number}: {error}. Correct or remove the line.") from error
    return list(labels.values())


def _label(row: np.ndarray, categories: dict[int, str], shape: list[int]) -> Label:
    if row[0] not in categories:
        raise ValueError(f"the dataset's names have no class {row[0]:g}")
    if shape and len(row) != 5 + shape[0] * shape[1]:
        raise ValueError(f"kpt_shape {shape} calls for {5 + shape[0] * shape[1]} numbers, not {len(row)}")
    if not shape and (len(row) < 5 or len(row) % 2 == 0):
        raise ValueError(
            f"{len(row)} numbers are neither a class and a box (5) nor a class and a polygon (7, 9, ...); "
            "keypoints need kpt_shape in the YAML file"
        )
    category, place = int(row[0]), row[1:5] if shape else row[1:]
    # Objects may overhang the edge, but not by half the image.
    if not (np.isfinite(row).all() and (abs(place - 0.5) <= 1).all()):
        raise ValueError("coordinates must be shares of the image's sides, from 0 to 1, not pixels")
    if len(place) > 4:
        points = place.reshape(-1, 2)
        box = [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
        return Label(category, box, polygon_area(points), outline=[place.tolist()])
    x, y, width, height = place.tolist()
    if min(width, height) < 0:
        raise ValueError("the box's width or height is negative")
    label = Label(category, [x - width / 2, y - height / 2, width, height], width * height)
    if shape:
        points = row[5:].reshape(shape)
        if shape[1] == 2:
            points = np.column_stack([points, (points >= 0).all(1) & points.any(1)])
        if (abs(points[points[:, 2] > 0, :2] - 0.5) > 1).any():
            raise ValueError("keypoints must be shares of the image's sides, from 0 to 1, not pixels")
        label.keypoints, label.area = points.ravel().tolist(), label.area * PERSON_SHARE
    return label
