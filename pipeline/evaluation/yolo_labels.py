"""YOLO label files: a row for each object, with its class and a box, a polygon, or a box and keypoints."""

from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.errors import PipelineError
from pipeline.evaluation.dataset import Label
from pipeline.polygons import polygon_area
from pipeline.text import read_text

PERSON_SHARE = 0.53  # of its box that a person covers on average: the customary scale for keypoints without a mask
_BOX_COLUMNS = 5  # class, centre x, centre y, width, height


class KeypointShape(NamedTuple):
    """A dataset's `kpt_shape`."""

    points: int
    values: int  # for each point: x and y, and with 3 also its visibility

    @property
    def columns(self) -> int:
        """How many numbers a row has."""
        return _BOX_COLUMNS + self.points * self.values


def read_labels(path: Path, categories: Container[int], shape: KeypointShape | None) -> list[Label]:
    """The labels in a file, in shares of the image's sides. A repeated row is one object.

    Raises:
        PipelineError: a row is malformed. The message names the line.
    """
    labels: dict[tuple[float, ...], Label] = {}
    box_tracks: set[int] = set()
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = line.partition("#")[0].split()
        try:
            row = tuple(map(float, words))
            if not row or row in labels:
                continue
            values = row
            if _ends_with_track_id(words, shape):
                values = row[:-1]
                if len(values) == _BOX_COLUMNS:
                    _claim_track(int(row[-1]), box_tracks)
            labels[row] = _label(values, categories, shape)
        except (ValueError, OverflowError) as error:
            raise PipelineError(f"{path}, line {number}: {error}. Correct or remove the line.") from error
    return list(labels.values())


def _ends_with_track_id(words: list[str], shape: KeypointShape | None) -> bool:
    """Whether a row has one number too many, and that is a track id, as CVAT appends to the rows of tracked objects.

    Raises:
        ValueError: the extra number may be something else.
    """
    if shape:
        return len(words) == shape.columns + 1 and words[-1].isdecimal()
    if len(words) <= _BOX_COLUMNS or len(words) % 2 == 1:
        return False
    extras = words[_BOX_COLUMNS:]
    if len(extras) % 3 == 0 and all(float(visibility) in (0, 1, 2) for visibility in extras[2::3]):
        raise ValueError(f"its {len(words)} numbers look like a box and keypoints, which need kpt_shape in data.yaml")
    if not words[-1].isdecimal():
        raise ValueError(
            f"the last of its {len(words)} numbers, {words[-1]}, is one too many for a box or a polygon, and is not a "
            "track id. If it is a confidence, these are a model's results and not labels"
        )
    return True


def _claim_track(track: int, taken: set[int]) -> None:
    """A track has one box in an image. A number that repeats is more likely a confidence in percent, or an angle."""
    if track in taken:
        raise ValueError(f"its sixth number, {track}, is not a track id, since another box of this image has it too")
    taken.add(track)


def _label(row: Sequence[float], categories: Container[int], shape: KeypointShape | None) -> Label:
    if row[0] not in categories:
        raise ValueError(f"the dataset has no class {row[0]:g}")
    category = int(row[0])
    if shape:
        return _pose_label(category, row, shape)
    if len(row) < _BOX_COLUMNS:
        raise ValueError(f"{len(row)} numbers are neither a class and a box (5) nor a class and a polygon (7, 9, ...)")
    if len(row) == _BOX_COLUMNS:
        return _box_label(category, row[1:])
    return _polygon_label(category, row[1:])


def _box_label(category: int, box: Sequence[float]) -> Label:
    _check_relative(box, "coordinates")
    x, y, width, height = box
    if min(width, height) < 0:
        raise ValueError("the box's width or height is negative")
    return Label(category, [x - width / 2, y - height / 2, width, height], width * height)


def _polygon_label(category: int, coordinates: Sequence[float]) -> Label:
    _check_relative(coordinates, "a polygon's coordinates (keypoints need kpt_shape in data.yaml)")
    xs = coordinates[0::2]
    ys = coordinates[1::2]
    box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    area = polygon_area(np.array(coordinates).reshape(-1, 2))
    return Label(category, box, float(area), mask=[list(coordinates)])


def _pose_label(category: int, row: Sequence[float], shape: KeypointShape) -> Label:
    if len(row) != shape.columns:
        raise ValueError(f"kpt_shape {list(shape)} calls for {shape.columns} numbers, not {len(row)}")
    label = _box_label(category, row[1:_BOX_COLUMNS])
    points = np.reshape(row[_BOX_COLUMNS:], shape)
    if not np.isfinite(points).all():
        raise ValueError("keypoints must be finite numbers")
    if shape.values == 2:  # a point that is not labelled is negative, or (0, 0)
        visible = (points >= 0).all(axis=1) & points.any(axis=1)
        points = np.column_stack([points, visible])
    _check_relative(points[points[:, 2] > 0, :2].ravel().tolist(), "keypoints")
    label.keypoints = points.ravel().tolist()
    label.area *= PERSON_SHARE
    return label


def _check_relative(values: Iterable[float], what: str) -> None:
    """Refuse pixels. An object may overhang the edge, but not by half the image."""
    for value in values:
        if not -0.5 <= value <= 1.5:
            raise ValueError(f"{what} must be fractions of the image's size, from 0 to 1, not pixels")
