"""Datasets in YOLO's format: finding the images of a split, and the label file of each."""

import logging
from functools import lru_cache
from pathlib import Path

from pipeline import sources
from pipeline.errors import PipelineError, option
from pipeline.evaluation.dataset import Dataset, Sample
from pipeline.evaluation.yolo_labels import read_labels
from pipeline.evaluation.yolo_settings import as_path, is_image_list, read_settings, without_data_prefix
from pipeline.outputs.folders import image_ids
from pipeline.text import read_text

log = logging.getLogger("pipeline")

_IMAGE_FOLDERS = ("images", "Images", "JPEGImages")


def read_yolo(path: Path, images: Path | None = None, split: str | None = None) -> Dataset:
    """Read one split of the dataset that `path` describes, or the folder `images` in its place."""
    settings = read_settings(path)
    try:
        image_sources = [images] if images else settings.image_sources(split)
    except PipelineError as error:
        raise PipelineError(f"{error} Or choose other images with {option('split')} or {option('images')}.") from error
    files = _image_files(image_sources, path)
    ids = image_ids({str(file): str(file) for file in files})
    samples = []
    for file, label_file in zip(files, _label_files(files), strict=True):
        labels = read_labels(label_file, settings.categories, settings.keypoint_shape) if label_file else []
        samples.append(Sample(file, ids[str(file)], labels))
    return Dataset(path, settings.categories, samples, relative=True, sigmas=settings.sigmas, named=settings.named)


def training_images(path: Path) -> list[Path]:
    """The images of the split "train" of the dataset that `path` describes. Without that, of the one that is scored."""
    settings = read_settings(path)
    split = next((key for key in settings.fields if key.casefold() == "train" and settings.fields[key]), None)
    return _image_files(settings.image_sources(split), path)


def _image_files(image_sources: list[Path], settings_file: Path) -> list[Path]:
    """The images in some folders and lists, each once."""
    files: list[Path] = []
    for source in image_sources:
        if is_image_list(source):
            files += _listed_images(source, settings_file.parent)
        else:
            files += _folder_images(source)
    if not files:
        raise PipelineError(f"there are no images in {', '.join(map(str, image_sources))}. Correct {settings_file}.")
    return list(dict.fromkeys(file.absolute() for file in files))


def _folder_images(folder: Path) -> list[Path]:
    """The images in and below a folder. Those that `detect` wrote are drawings, unless they have a label file."""
    not_written = set(sources.images(folder))
    found = [file for file in sources.find([folder], videos=False, drawings=True).inputs if isinstance(file, str)]
    return [Path(file) for file in found if file in not_written or _label_file(Path(file).absolute())]


def _listed_images(image_list: Path, home: Path) -> list[Path]:
    """The images that a text file names. One that is missing stays among them, to be reported."""
    entries = [as_path(line) for line in read_text(image_list).splitlines() if line.strip()]
    folder = image_list.parent
    files = []
    for entry in entries:
        file = folder / entry
        if not file.is_file():
            others = [home / entry, folder / without_data_prefix(entry), folder.parent / entry, entry]
            file = next((other for other in others if other.is_file()), file)
        files.append(file)
    if files and not any(file.is_file() for file in files):
        expected = folder / without_data_prefix(entries[0])
        raise PipelineError(f"none of the images that {image_list} lists exists. Put them in place, as in {expected}.")
    return files


def _label_files(images: list[Path]) -> list[Path | None]:
    """The label file of each image. At least one must have one."""
    files = list(map(_label_file, images))
    missing = sum(file is None for file in files)
    if missing == len(images):
        expected = _label_folders(images[0].parts[:-1])[0] / f"{images[0].stem}.txt"
        raise PipelineError(f"no image has a label file. The labels of {images[0]} should be in {expected}.")
    if missing:
        log.info("%d of %d images have no label file, and count as background", missing, len(images))
    return files


def _label_file(image: Path) -> Path | None:
    """The labels of a.jpg are in a.txt, or in a.jpg.txt, as `detect` names them if there is also an a.png."""
    for name in (image.stem, image.name):
        for folder in _label_folders(image.parts[:-1]):
            file = folder / f"{name}.txt"
            if file.is_file():
                return file
    return None


@lru_cache
def _label_folders(parts: tuple[str, ...]) -> list[Path]:
    """Where the labels of a folder's images may be: under "labels" in place of the last "images", or beside them."""
    beside = Path(*parts)
    for index in reversed(range(len(parts))):
        if parts[index] in _IMAGE_FOLDERS:
            return [Path(*parts[:index], "labels", *parts[index + 1 :]), beside]
    return [beside]
