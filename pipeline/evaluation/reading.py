"""Reading a dataset, in whichever format it has."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import PipelineError, option
from pipeline.evaluation.coco import read_coco
from pipeline.evaluation.dataset import Dataset
from pipeline.evaluation.yolo import read_yolo
from pipeline.evaluation.yolo_settings import is_settings_file


def read_dataset(path: Path, images: Path | None = None, split: str | None = None) -> Dataset:
    """Read a COCO or a YOLO dataset, told apart by the file's name. The arguments are those of `EvalOptions`."""
    if images and not images.is_dir():
        raise PipelineError(f"{option('images', str(images))} is not a folder. Name the folder that holds the images.")
    if split and images:
        raise PipelineError(f"{option('split')} cannot be used with {option('images')}. Leave it out.")
    if path.suffix.lower() == ".json":
        if split:
            raise PipelineError(f"{option('split')} cannot be used with COCO JSON. Leave it out.")
        with _without_garbage_collection():
            return read_coco(path, images)
    if is_settings_file(path):
        with _without_garbage_collection():
            return read_yolo(path, images, split)
    raise PipelineError(
        f"{option('data', str(path))} is neither a COCO .json file nor a YOLO dataset's data.yaml, obj.data or "
        "classes.txt. Name one of those."
    )


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A dataset is a great many lists without a cycle among them, which the collector would search again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
