"""Putting detections on the pixel grid that an image's labels were drawn on.

Detections refer to the upright image. Some labelling tools ignore EXIF rotation, and state the stored size.
"""

from dataclasses import replace

import numpy as np

from pipeline import rle
from pipeline.errors import ImageError
from pipeline.evaluation.dataset import Sample
from pipeline.results import Detections

# The EXIF orientations that swap the axes. Each is undone by a transposition, and then by mirroring x, y or both.
_MIRRORS_X_AND_Y = {5: (False, False), 6: (False, True), 7: (True, True), 8: (True, False)}
_OVERHANG = 1.05  # how far a label may reach, as a share of the image's side


def align_with_labels(sample: Sample, found: Detections) -> Detections:
    """The detections in the coordinates of the sample's labels.

    Raises:
        ImageError: the labels are for an image of another size.
    """
    width, height = sample.size or (found.width, found.height)
    if (width, height) != (found.width, found.height):
        swapped = (height, width) == (found.width, found.height)
        orientation = _exif_orientation(sample)
        if not (swapped and orientation in _MIRRORS_X_AND_Y):
            raise ImageError(
                f"it is {found.width}x{found.height}, but its labels are for {width}x{height}: "
                "use the images that were labelled"
            )
        _check_labels_fit(sample, width, height)
        found = _undo_orientation(found, orientation)
    for label in sample.labels:
        if isinstance(label.mask, dict) and label.mask["size"] != [height, width]:
            raise ImageError(f"it is {width}x{height}, but one of its masks has another size: correct the dataset")
    return found


def pixels_as_labelled(sample: Sample, upright: np.ndarray) -> np.ndarray:
    """The sample's upright image in the coordinates of its labels."""
    height, width = upright.shape[:2]
    if sample.size in (None, (width, height)):
        return upright
    return _as_stored(upright, _exif_orientation(sample))


def _as_stored(upright: np.ndarray, orientation: int) -> np.ndarray:
    """An image or a mask before an orientation that swaps its axes."""
    if orientation not in _MIRRORS_X_AND_Y:
        return upright
    mirror_x, mirror_y = _MIRRORS_X_AND_Y[orientation]
    stored = upright.swapaxes(0, 1)
    if mirror_x:
        stored = stored[:, ::-1]
    if mirror_y:
        stored = stored[::-1]
    return stored


def _exif_orientation(sample: Sample) -> int:
    from PIL import Image  # slow to import, and seldom needed

    from pipeline.images import pillow

    try:
        with Image.open(sample.path) as image:
            return pillow.orientation(image)
    except (OSError, ValueError, Image.DecompressionBombError):
        return 1


def _check_labels_fit(sample: Sample, width: int, height: int) -> None:
    """Refuse labels that were drawn on the upright image, although the dataset states the stored size."""
    for label in sample.labels:
        left, top, box_width, box_height = label.box
        if left + box_width > width * _OVERHANG or top + box_height > height * _OVERHANG:
            raise ImageError(
                f"the dataset gives its size before EXIF rotation, {width}x{height}, but labels lie outside that: "
                "swap its width and height in the dataset if they were drawn on the upright image"
            )


def _undo_orientation(found: Detections, orientation: int) -> Detections:
    """The detections on the image as it is stored."""
    mirror_x, mirror_y = _MIRRORS_X_AND_Y[orientation]
    stored_size = np.array([found.height, found.width])

    def move_points(points: np.ndarray) -> np.ndarray:
        transposed = points[..., ::-1]
        return np.where([mirror_x, mirror_y], stored_size - transposed, transposed).astype(np.float32)

    def move_mask(text: str) -> str:
        mask = _as_stored(rle.decode(text, found.height, found.width), orientation)
        edges = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=False))
        return rle.encode(edges, np.array([len(edges)]), np.array([mask.size]))[0]

    opposite_corners = move_points(found.xyxy.reshape(-1, 2, 2))
    boxes = np.sort(opposite_corners, axis=1).reshape(-1, 4)
    stored = replace(found, xyxy=boxes, width=found.height, height=found.width)
    if found.keypoints is not None:
        stored.keypoints = np.concatenate([move_points(found.keypoints[..., :2]), found.keypoints[..., 2:]], axis=-1)
    if found.corners is not None:
        stored.corners = move_points(found.corners)
    if found.rle is not None:
        stored.rle = [move_mask(text) for text in found.rle]
    return stored
