"""What a caller can ask of an evaluation."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.classes import Conf

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """What is scored, and how the models run."""

    images: PathLike | None = None  # the images' folder, in place of where the dataset has them
    split: str | None = None  # of a YOLO dataset; by default the validation split, or the only one
    classes: Sequence[str] | None = None  # the dataset's classes to score; by default all that have labels
    by_order: bool = False  # match the model's classes to the dataset's by position, not by name
    out: Sequence[PathLike] = ()  # a COCO results file for each model
    draw: PathLike | None = None  # a folder for the report, index.html
    overwrite: bool = False  # also replace files that we did not write, or that have been changed
    # As for `Detector`. By default mAP is measured at 0.001, or what an engine has baked in, and precision and recall
    # at the model's own threshold.
    conf: Conf = None
    max_det: int | None = None  # by default 300 or what the labels need, as far as an engine allows
    # As for `Detector`.
    iou: float | None = None
    device: str | int = "auto"
    batch: int | None = None
    decoder: str = "auto"
    tile: bool | int | None = None
    tile_overlap: float | None = None
