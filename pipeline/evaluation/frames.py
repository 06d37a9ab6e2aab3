"""Putting detections into the pixel grid that an image's labels were drawn on.

Detections refer to the upright image. Some labelling tools ignore EXIF rotation, and state the stored size.
"""

from dataclasses import replace

import numpy as np
from PIL import Image

from pipeline import rle
from pipeline.errors import ImageError
from pipeline.evaluation.dataset import Sample
from pipeline.images.formats import pillow_orientation
from pipeline.results import Detections


def in_frame_of(sample: Sample, found: Detections) -> Detections:
    width, height = sample.size or (found.width, found.height)
    if (width, height) != (found.width, found.height):
        orientation = _orientation(sample) if (height, width) == (found.width, found.height) else 1
        if orientation not in (5, 6, 7, 8):
            raise ImageError(
                f"it is {found.width}x{found.height}, but its labels are for {width}x{height}: "
                "use the images that were labelled"
            )
        reach = np.array([np.add(label.box[:2], label.box[2:]) for label in sample.labels]).reshape(-1, 2)
        if (reach > np.multiply((width, height), 1.05)).any():
            raise ImageError(
                f"the dataset gives its size before EXIF rotation, {width}x{height}, but labels lie outside that: "
                "swap its width and height in the dataset if they were drawn on the upright image"
            )
        found = _as_stored(found, orientation)
    for label in sample.labels:
        if isinstance(label.outline, dict) and label.outline["size"] != [height, width]:
            raise ImageError(f"it is {width}x{height}, but one of its masks has another size: correct the dataset")
    return found


def _orientation(sample: Sample) -> int:
    try:
        with Image.open(sample.path) as image:
            return pillow_orientation(image)
    except (OSError, ValueError, Image.DecompressionBombError):
        return 1


def _as_stored(found: Detections, orientation: int) -> Detections:
    """Undo one of the four EXIF orientations that swap the axes: a transposition, then up to two mirrorings."""
    size, mirrored = np.array([found.height, found.width]), np.array([orientation in (7, 8), orientation in (6, 7)])

    def move(points: np.ndarray) -> np.ndarray:
        return np.where(mirrored, size - points[..., ::-1], points[..., ::-1]).astype(np.float32)

    def move_mask(text: str) -> str:
        mask = np.flip(rle.decode(text, found.height, found.width).T, tuple(np.flatnonzero(mirrored[::-1])))
        edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
        return rle.encode(edges, np.array([len(edges)]), np.array([mask.size]))[0]

    boxes = np.sort(move(found.xyxy.reshape(-1, 2, 2)), axis=1).reshape(-1, 4)
    stored = replace(found, xyxy=boxes, width=found.height, height=found.width)
    if found.keypoints is not None:
        stored.keypoints = np.concatenate([move(found.keypoints[..., :2]), found.keypoints[..., 2:]], axis=-1)
    if found.corners is not None:
        stored.corners = move(found.corners)
    if found.rle is not None:
        stored.rle = [move_mask(text) for text in found.rle]
    return stored
