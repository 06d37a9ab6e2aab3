"""A labelled dataset, whatever its file format."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(slots=True)
class Label:
    """One object. Coordinates are pixels, or shares of the upright image's sides in a `relative` dataset."""

    category: int
    box: list[float]  # x, y, width, height
    area: float
    crowd: bool = False  # a region of many objects, in which detections count as neither right nor wrong
    mask: list[list[float]] | dict | None = None  # polygons, or COCO run lengths
    keypoints: list[float] | None = None  # x, y and visibility, point after point


@dataclass(slots=True)
class Sample:
    """One image and its labels."""

    path: Path
    id: int | str  # its `image_id` in a results file
    labels: list[Label]
    size: tuple[int, int] | None = None  # the width and height that the dataset states


@dataclass
class Dataset:
    """Labelled images. A dataset's classes are called categories, to tell them from a model's."""

    path: Path
    categories: dict[int, str]  # names by id
    samples: list[Sample]
    relative: bool = False
    sigmas: list[float] | None = None  # how far each keypoint may be off, if the dataset says
    named: bool = True  # false if the dataset only says how many categories it has

    def labels(self) -> list[Label]:
        """The labels of all images."""
        return [label for sample in self.samples for label in sample.labels]
