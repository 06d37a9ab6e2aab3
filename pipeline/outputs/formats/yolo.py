"""A folder of YOLO labels to train on. Its results file holds only the failures and the truncated results."""

import logging

import numpy as np

from pipeline.errors import PipelineError, option
from pipeline.outputs.folders import frame_name, label_names
from pipeline.outputs.formats.base import Format, FormatContext
from pipeline.outputs.formats.yolo_dataset import DATA_FILE, IMAGE_LIST, TrainingImages, data_yaml
from pipeline.outputs.formats.yolo_folder import LabelFolder
from pipeline.outputs.polygons import box_polygon, polygons
from pipeline.outputs.records import VISIBLE, json_line, record, truncation_record
from pipeline.outputs.resume import Progress
from pipeline.results import Detections, Failure, Result

log = logging.getLogger("pipeline")

CLASSES_FILE = "classes.txt"
ERRORS_FILE = "errors.jsonl"


class YoloLabels(Format):
    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        assert context.out is not None
        self.path = context.out / ERRORS_FILE
        self.errors_path = self.path
        self._context = context
        self._begun = False
        self._folder = LabelFolder(context.out, context.inputs, context.overwrite)
        self._names = label_names(context.inputs.relative, reserved=(CLASSES_FILE, ERRORS_FILE, DATA_FILE, IMAGE_LIST))
        self._classes = "".join(" ".join(name.split()) + "\n" for name in context.class_names).encode()
        self._classes_differ = True
        self._images = TrainingImages(context, self._folder, self._names)

    def prepare(self, progress: Progress) -> None:
        remaining = (entry for entry in progress.remaining if isinstance(entry, str))
        self._folder.check_labels(self._names, remaining, progress.resumed)
        self._check_classes()
        began_without_images = progress.kept and not (self._folder.path / DATA_FILE).exists()
        if not (self._context.labels_only or began_without_images):
            self.pictures = self._images

    def _check_classes(self) -> None:
        path = self._folder.path / CLASSES_FILE
        self._classes_differ = not (path.is_file() and path.read_bytes() == self._classes)
        if not self._classes_differ or not self._folder.check(CLASSES_FILE):
            return
        other_label = self._folder.label_that_stays()
        if other_label and not self._context.overwrite:
            raise PipelineError(
                f"{path} lists other classes than the model's, and labels such as {other_label} depend on it. "
                f"Write to another folder, or replace the list with {option('overwrite', True)}."
            )

    def begin(self) -> None:
        self._folder.open()
        if self._classes_differ:
            self._folder.write(CLASSES_FILE, self._classes)
        if self._context.tracks:
            log.info("Tracked labels end in the track's number, so they cannot be trained on and get no %s", DATA_FILE)
        if self.pictures:
            self._describe(DATA_FILE, data_yaml(self._context))
        self._begun = True

    def encode(self, result: Result) -> bytes:
        if isinstance(result, Failure):
            return json_line(record(result))
        source = str(result.source)
        name = self._names[source]
        if result.frame is not None:
            name = frame_name(name, result.frame) + ".txt"
        self._folder.write_label(name, label_lines(result), source)
        if result.truncated:
            return json_line(truncation_record(source, result.frame))
        return b""

    def close(self) -> None:
        try:
            # Without new images, the list of an earlier job still has to follow the labels.
            if self._begun and (self.pictures or self._folder.is_unchanged(IMAGE_LIST)):
                self._describe(IMAGE_LIST, self._images.listed())
        finally:
            self._folder.close()

    def _describe(self, name: str, content: bytes) -> None:
        """Write a file about the dataset, unless the user has made it their own, as for a validation split."""
        path = self._folder.path / name
        if self._folder.may_replace(name):
            self._folder.write(name, content)
        elif not (path.is_file() and path.read_bytes() == content):
            log.warning("warning: kept your own %s. Delete it to get a new one.", path)


def label_lines(found: Detections) -> bytes:
    """A label file: the class, then a box (and keypoints), four corners or an outline, all scaled from 0 to 1.

    A track's number comes last, where Ultralytics puts it.
    """
    if not len(found):
        return b""
    size = (found.width, found.height)
    if found.rle is not None:
        outlines = (_outline(mask, box, found) for mask, box in zip(found.rle, found.xyxy, strict=True))
        rows = [(outline / size).ravel().tolist() for outline in outlines]
    elif found.corners is not None:
        rows = np.clip(found.corners / size, 0, 1).reshape(-1, 8).tolist()
    else:
        rows = _boxes(found)
    if found.keypoints is not None:
        seen = found.keypoints[..., 2:] >= VISIBLE
        points = np.concatenate([found.keypoints[..., :2] / size * seen, 2 * seen], axis=2)
        rows = [row + more for row, more in zip(rows, points.reshape(len(found), -1).tolist(), strict=True)]
    lines = []
    for class_id, row in zip(found.class_id.tolist(), rows, strict=True):
        lines.append(("%d" + " %.6g" * len(row)) % (class_id, *row))
    if found.track_id is not None:
        lines = [f"{line} {track_id}" for line, track_id in zip(lines, found.track_id.tolist(), strict=True)]
    return ("\n".join(lines) + "\n").encode()


def _boxes(found: Detections) -> list[list[float]]:
    """Each box as its centre, width and height. For the few boxes of an image, this is quicker than NumPy."""
    rows = []
    for left, top, right, bottom in found.xyxy.tolist():
        centre_x = (left + right) / 2 / found.width
        centre_y = (top + bottom) / 2 / found.height
        rows.append([centre_x, centre_y, (right - left) / found.width, (bottom - top) / found.height])
    return rows


def _outline(mask: str, box: np.ndarray, found: Detections) -> np.ndarray:
    """One polygon [P,2] for a mask, whose parts are joined by lines without area. An empty mask gives its box."""
    parts = polygons(mask, found).parts
    if not parts:
        return box_polygon(box)
    # Go round each part in turn, then return to the first through the starting points of those in between.
    way_there = [np.concatenate([part, part[:1]]) for part in parts]
    way_back = [part[:1] for part in reversed(parts[1:-1])]
    return np.concatenate(way_there + way_back)
