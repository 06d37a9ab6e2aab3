"""A labelled dataset, whatever its format, and the match between its classes and a model's."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import PipelineError


@dataclass(slots=True)
class Label:
    """One object. Coordinates are pixels, or shares of the upright image's sides in a `relative` dataset."""

    category: int
    box: list[float]  # x, y, width, height
    area: float
    crowd: bool = False
    outline: list[list[float]] | dict | None = None  # polygons, or COCO run lengths
    keypoints: list[float] | None = None  # x, y and visibility, point after point


@dataclass(slots=True)
class Sample:
    path: Path
    id: int | str  # its `image_id` in a results file
    labels: list[Label]
    size: tuple[int, int] | None = None  # the width and height that the dataset states


@dataclass
class Dataset:
    path: Path
    categories: dict[int, str]
    samples: list[Sample]
    relative: bool = False
    sigmas: list[float] | None = None  # how far each keypoint may be off, if the dataset says

    def labels(self) -> list[Label]:
        return [label for sample in self.samples for label in sample.labels]


def polygon_area(points: np.ndarray) -> float:
    x, y = np.reshape(points, (-1, 2)).T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def choose_categories(dataset: Dataset, wanted: Sequence[str] | None) -> set[int]:
    """The categories to score: those that have labels, or those of them that are named."""
    labelled = {label.category for label in dataset.labels() if not label.crowd}
    if not labelled:
        raise PipelineError(f"{dataset.path} labels no object, so there is nothing to measure. Use a labelled split.")
    if wanted is None:
        return labelled
    known = {_key(dataset.categories[category]) for category in labelled}
    if unknown := [name for name in wanted if _key(name) not in known]:
        names = _some([dataset.categories[category] for category in sorted(labelled)])
        raise PipelineError(f"--classes: {dataset.path} has no labels of {_some(unknown)}. Choose from {names}.")
    keys = set(map(_key, wanted))
    return {category for category in labelled if _key(dataset.categories[category]) in keys}


def match_classes(
    dataset: Dataset, scored: set[int], names: Sequence[str], model: Path, by_order: bool = False
) -> dict[int, int]:
    """The dataset's category for each class of the model that has one. Every scored category gets a class."""
    ids, ours = sorted(dataset.categories), [_key(name) for name in names]
    theirs = {category: _key(dataset.categories[category]) for category in ids}
    if by_order and len(ids) != len(names):
        raise PipelineError(
            f"--by-order needs as many classes on both sides, but {model} has {len(names)} and {dataset.path} has "
            f"{len(ids)}. Give the dataset's classes the model's names instead."
        )
    if by_order or ours == list(theirs.values()):
        return dict(enumerate(ids))

    # Labelled categories win: Roboflow lists an empty parent category, often under the name of a real one.
    by_name = {theirs[category]: category for category in sorted(ids, key=lambda category: category in scored)}
    if twice := [c for c in sorted(scored) if by_name[theirs[c]] != c or ours.count(theirs[c]) > 1]:
        raise PipelineError(
            f"{_some([dataset.categories[c] for c in twice])} names more than one class in {dataset.path} or {model}, "
            "so classes cannot be matched by name. Rename one, or add --by-order if both list them in the same order."
        )
    if missing := [dataset.categories[c] for c in sorted(scored) if theirs[c] not in ours]:
        shared = [dataset.categories[c] for c in sorted(scored) if theirs[c] in ours]
        fixes = ["Give the dataset's classes the model's names"]
        if len(ids) == len(names):
            fixes.append("add --by-order if both list the same classes in the same order")
        if shared:
            fixes.append(f"name those to score with --classes (both have {_some(shared)})")
        raise PipelineError(
            f"{dataset.path} labels {_some(missing)}, which {model} does not know: it has {_some(names)}. "
            f"{', or '.join(fixes)}."
        )
    return {index: by_name[key] for index, key in enumerate(ours) if key in by_name}


def _key(name: str) -> str:
    """A name without its case and word breaks: "Potted_Plant" is "potted plant"."""
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])", "", unicodedata.normalize("NFKC", name).strip().casefold())


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
