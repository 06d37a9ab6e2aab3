"""What makes a folder of YOLO labels a dataset that Ultralytics trains on: data.yaml, a list of images, and the images.

Ultralytics finds an image's label by its path: it changes the last folder called `images` to `labels`, if there is one,
and the suffix to .txt. So each label needs its image at a path that leads to it. That is the first of these that does:

1. The user's own file, as for dataset/images and dataset/labels.
2. A file beside the label: a link to the user's, or a JPEG for a frame and for a format that Ultralytics cannot read.
3. Such a file in .training/images, with a link to the label in .training/labels. A name that the list cannot hold
   is changed there.

The list names exactly these, so that drawings and unlabelled images in the same folders are not trained on.
"""

# ruff: noqa: PTH118, PTH120, PTH122, PTH206
# Paths stay strings: with pathlib, 100,000 of them would take seconds.

import hashlib
import os
import re
from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.outputs.folders import frame_name
from pipeline.outputs.formats.base import FormatContext
from pipeline.outputs.formats.yolo_folder import is_label
from pipeline.outputs.owned import FileSets, Link
from pipeline.outputs.pictures import Files, PictureFolder, as_jpeg
from pipeline.ownership import read_manifest
from pipeline.results import Detections
from pipeline.video import is_video

DATA_FILE = "data.yaml"
IMAGE_LIST = "images.list"  # not .txt, which would pass for a label

_READ_ALIKE = (".jpg", ".jpeg", ".png", ".bmp", ".webp")  # by every version of Ultralytics and by us
_IMAGES = f"{os.sep}images{os.sep}"
_LABELS = f"{os.sep}labels{os.sep}"
_APART = ".training"
_UNLISTABLE = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029\udc80-\udcff]")  # line ends, and bytes that are not UTF-8


def data_yaml(context: FormatContext) -> bytes:
    """The dataset's description. It has no `path`, so Ultralytics looks beside it."""
    import yaml

    settings: dict[str, Any] = {"train": IMAGE_LIST, "val": IMAGE_LIST}
    if context.keypoints:
        settings["kpt_shape"] = [context.keypoints, 3]
    settings["names"] = dict(enumerate(context.class_names))
    remark = "# Labelled by a model. To measure accuracy, point `val` at other images, whose labels you have checked.\n"
    return (remark + yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)).encode()


class TrainingImages(PictureFolder):
    """The images that go with a folder's labels. `names` has, by source, an image's label or a video's folder."""

    def __init__(self, context: FormatContext, labels: FileSets, names: dict[str, str]) -> None:
        self.folder = labels.for_other_kind()
        self._names = names
        self._top = os.path.join(labels.path.resolve(), "")
        self._working_folder = str(Path.cwd())
        self._holds_drawings = context.draw is not None and context.draw.resolve() == labels.path.resolve()
        self._usable_suffixes = (".jpg", ".jpeg") if context.bit_depth else _READ_ALIKE
        self._path_to_labels = cache(self._find_path_to_labels)

    def check(self, sources: Sequence[str]) -> None:
        if not self.folder.path.exists():
            return
        owners = {}
        for source in sources:
            name = self._names[source]
            if is_video(source):
                folder = os.path.dirname(self._image_stem(frame_name(name, 0)))
                files = dict.fromkeys(self.folder.frame_files(folder, ".jpg"))
            else:
                files = self._still_files(source)
            self.folder.claim(source, files, is_of_kind=lambda entry: not is_label(entry))
            owners.update(dict.fromkeys(files, source))
        self.folder.keep_for_owners(owners)

    def needs_pixels(self, found: Detections) -> bool:
        return found.frame is not None or not self._is_usable(str(found.source))

    def files(self, found: Detections, image: np.ndarray | None) -> Files:
        source = str(found.source)
        if found.frame is None:
            files = self._still_files(source)
        else:
            files = self._files(frame_name(self._names[source], found.frame), ".jpg", None)
        return {name: link or as_jpeg(image) for name, link in files.items()}

    def listed(self) -> bytes:
        """The list of the images of all labels that any job has written to this folder."""
        labels = []
        images = {}  # by stem and input: the image of another input with the same name is not the label's
        for entry in read_manifest(self.folder.path).values():
            if is_label(entry):
                labels.append(entry)
            else:
                stem = entry.name.rpartition(".")[0]
                for origin in entry.origins:
                    images[stem, origin] = entry.name
        lines = []
        for label in labels:
            if not os.access(self._top + label.name, os.F_OK):
                continue
            stem = label.name.removesuffix(".txt")
            line = self._in_place(label.origins[0], stem)
            if line is None:
                places = product((_apart(stem, _IMAGES), stem), label.origins)
                line = next(("./" + images[place] for place in places if place in images), None)
            if line:
                lines.append(line)
        return os.fsencode("".join(line + "\n" for line in sorted(lines)))

    def _still_files(self, source: str) -> dict[str, Link | None]:
        stem = self._names[source].removesuffix(".txt")
        if not self._is_usable(source):
            return self._files(stem, ".jpg", None)
        original = os.path.join(self._working_folder, source)
        if self._in_place(os.path.normpath(original), stem):
            return {}
        return self._files(stem, os.path.splitext(source)[1], Link(original))

    def _files(self, stem: str, suffix: str, link: Link | None) -> dict[str, Link | None]:
        """The files for the label `stem`.txt, with None for one that is to be a JPEG."""
        image_stem = self._image_stem(stem)
        files = {image_stem + suffix: link}
        if image_stem != stem:
            alias = _apart(stem, _LABELS) + ".txt"
            files[alias] = Link(os.path.relpath(stem + ".txt", os.path.dirname(alias)))
        return files

    def _image_stem(self, stem: str) -> str:
        if self._holds_drawings or _IMAGES in self._top + stem or _UNLISTABLE.search(stem):
            return _apart(stem, _IMAGES)
        return stem

    def _is_usable(self, source: str) -> bool:
        return source.lower().endswith(self._usable_suffixes)

    def _in_place(self, image: str, stem: str) -> str | None:
        """A path to the user's image from which Ultralytics finds the label `stem`.txt. `image` is absolute."""
        folder, _, name = image.rpartition(os.sep)
        label_folder, _, label = stem.rpartition(os.sep)
        path = self._path_to_labels(folder, label_folder)
        if path and name.rpartition(".")[0] == label and self._is_usable(name) and not _UNLISTABLE.search(name):
            return path + name
        return None

    def _find_path_to_labels(self, images: str, labels: str) -> str | None:
        """The folder `images` as it was named or without its symbolic links, whichever leads to the folder `labels`."""
        wanted = os.path.realpath(self._top + labels)
        for folder in (images + os.sep, os.path.join(os.path.realpath(images + os.sep), "")):
            if os.path.realpath(_LABELS.join(folder.rsplit(_IMAGES, 1))) == wanted and not _UNLISTABLE.search(folder):
                return folder
        return None


def _apart(stem: str, folder: str) -> str:
    """A name below .training/images or .training/labels, with no later folder called `images`."""
    if _UNLISTABLE.search(stem):
        stem = f"{_UNLISTABLE.sub('_', stem)}-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]}"
    *folders, last = stem.split(os.sep)
    renamed = [name + "_" if name.rstrip("_") == "images" else name for name in folders]
    return _APART + folder + os.sep.join([*renamed, last])
