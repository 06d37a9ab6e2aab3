"""A COCO dataset file, with categories, annotations and images, for labelling tools and for training.

The annotations are written as they come. The list of images follows at the end, from notes that the journal keeps too.
"""

# ruff: noqa: PTH100, PTH112, PTH118
# Paths stay strings: with pathlib, 100,000 of them would take seconds.

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.classes import coco_category_ids
from pipeline.errors import PipelineError, option
from pipeline.files import is_regular
from pipeline.outputs.folders import InputNames, frame_name, label_names, path_from
from pipeline.outputs.formats.base import FormatContext
from pipeline.outputs.formats.coco import list_items
from pipeline.outputs.formats.errors_beside import ErrorsBeside
from pipeline.outputs.owned import FileSets
from pipeline.outputs.pictures import Files, PictureFolder, as_jpeg
from pipeline.outputs.polygons import box_polygon, polygons
from pipeline.outputs.records import PIXEL_STEPS, VISIBLE, coco_entries, json_line, rounded
from pipeline.outputs.resume import Progress
from pipeline.results import Detections
from pipeline.video import is_video


class _Image(NamedTuple):
    id: int
    path: str  # of a still: its source. Of a frame: its name within the folder of frames
    is_frame: bool
    width: int
    height: int
    last_annotation: int  # the highest id so far


class CocoDataset(ErrorsBeside):
    separator = b","
    piece_ending = b"}"

    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        self._category_ids = coco_category_ids(context.class_names)
        if 0 in self._category_ids:  # which many tools take for the background
            self._category_ids = [category + 1 for category in self._category_ids]
        self.head = b'{"categories":%b,"annotations":[' % json_line(self._categories())
        self._images: list[_Image] = []
        self._frames: _Frames | None = None
        if context.out and is_regular(context.out):
            self._frames_folder = context.out.with_name(f"{context.out.stem}_frames")
        elif context.has_video:
            raise PipelineError(f"a video's frames are saved beside the dataset file. Name that with {option('out')}.")
        if context.has_video:
            self._frames = _Frames(self._frames_folder, context.inputs, context.overwrite)
        if not context.labels_only:
            self.pictures = self._frames

    def prepare(self, progress: Progress) -> None:
        super().prepare(progress)
        self._images = [_Image(*step.note) for step in progress.steps() if step.note]

    def encode_objects(self, found: Detections) -> bytes:
        image_id = 1
        last_annotation = 0
        if self._images:
            image_id = self._images[-1].id + 1
            last_annotation = self._images[-1].last_annotation
        entries = _annotations(found, image_id, self._category_ids, first_id=last_annotation + 1)
        is_frame = found.frame is not None
        path = self._frames.name(found) if self._frames and is_frame else str(found.source)
        self._images.append(_Image(image_id, path, is_frame, found.width, found.height, last_annotation + len(found)))
        self.note = tuple(self._images[-1])
        return list_items(entries)

    def finish(self) -> None:
        super().finish()
        working_folder = str(Path.cwd())
        paths = []
        for image in self._images:
            path = os.path.join(self._frames_folder, image.path) if image.is_frame else image.path
            paths.append(os.path.normpath(os.path.join(working_folder, path)))
        top = self._image_folder(paths)
        skipped = len(os.path.join(top, ""))
        entries = [
            {
                "id": image.id,
                "file_name": path[skipped:].replace(os.sep, "/"),
                "width": image.width,
                "height": image.height,
            }
            for image, path in zip(self._images, paths, strict=True)
        ]
        home = self.path.absolute().parent.resolve() if self.path else working_folder
        info = {"description": "Labelled by a model", "image_folder": path_from(home, top or os.curdir)}
        self.tail = b'\n],"images":%b,"info":%b,"licenses":[]}\n' % (json_line(entries), json_line(info))

    def _image_folder(self, paths: list[str]) -> str:
        """The folder that file names start from: the one that the user named, or else the lowest that holds all."""
        folders = set(map(os.path.dirname, paths))
        if not all(image.is_frame for image in self._images):
            folders.update(os.path.abspath(source) for source in self._context.inputs.sources if os.path.isdir(source))
        if any(image.is_frame for image in self._images):
            folders.add(os.path.abspath(self._frames_folder))
        try:
            return os.path.commonpath(list(folders))
        except ValueError:  # there are none, or they are on two Windows drives
            return ""

    def _categories(self) -> list[dict[str, Any]]:
        categories = []
        for category_id, name in zip(self._category_ids, self._context.class_names, strict=True):
            category: dict[str, Any] = {"id": category_id, "name": name, "supercategory": ""}
            if self._context.keypoints:
                category["keypoints"] = [str(number) for number in range(self._context.keypoints)]
                category["skeleton"] = []
            categories.append(category)
        return categories


def _annotations(found: Detections, image_id: int, category_ids: Sequence[int], first_id: int) -> list[dict[str, Any]]:
    annotations = []
    for index, entry in enumerate(coco_entries(found, image_id, category_ids)):
        width, height = entry["bbox"][2:]
        area = width * height
        parts: list[np.ndarray] = []
        if found.rle is not None:
            outlines = polygons(found.rle[index], found)
            parts = outlines.parts or [box_polygon(found.xyxy[index])]
            area = outlines.area or area
        elif found.corners is not None:
            corners = found.corners[index]
            parts = [corners]
            area = float(np.linalg.norm(corners[1] - corners[0]) * np.linalg.norm(corners[2] - corners[1]))
        entry["segmentation"] = [rounded(part, PIXEL_STEPS).ravel().tolist() for part in parts]
        if found.keypoints is not None:
            seen = found.keypoints[index, :, 2] >= VISIBLE
            points = rounded(found.keypoints[index], PIXEL_STEPS).tolist()
            marks = [(x, y, 2) if is_seen else (0, 0, 0) for (x, y, _), is_seen in zip(points, seen, strict=True)]
            entry["keypoints"] = [value for mark in marks for value in mark]
            entry["num_keypoints"] = int(seen.sum())
        annotations.append({"id": first_id + index, **entry, "area": round(area, 2), "iscrowd": 0})
    return annotations


class _Frames(PictureFolder):
    """The frames of all videos, as JPEGs."""

    def __init__(self, path: Path, inputs: InputNames, overwrite: bool) -> None:
        self.folder = FileSets(path, inputs, overwrite)
        self._names = label_names(inputs.relative, reserved=())

    def name(self, found: Detections) -> str:
        assert found.frame is not None
        return frame_name(self._names[str(found.source)], found.frame) + ".jpg"

    def check(self, sources: Sequence[str]) -> None:
        for video in filter(is_video, sources):
            existing = self.folder.frame_files(self._names[video], ".jpg")
            self.folder.claim(video, dict.fromkeys(existing), is_of_kind=lambda _: True)

    def needs_pixels(self, found: Detections) -> bool:
        return found.frame is not None

    def files(self, found: Detections, image: np.ndarray | None) -> Files:
        if found.frame is None:
            return {}
        return {self.name(found): as_jpeg(image)}
