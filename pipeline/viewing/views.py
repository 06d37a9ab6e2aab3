"""The work behind `Detections.plot`, `crops` and `to_dict`, which `results` reaches through its one lazy seam."""

import logging
import os
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from pipeline.backends.inputs import load_pixels, on_gpu
from pipeline.classes import no_such_class
from pipeline.errors import ImageError
from pipeline.outputs.drawing.annotate import annotate
from pipeline.outputs.records import record
from pipeline.results import Detections, Result

log = logging.getLogger("pipeline")

_NOTEBOOK_SIDE = 1280  # pixels; a notebook stores every picture that it shows


def to_dict(result: Result) -> dict[str, Any]:
    return record(result)


def plot(found: Detections, image: Any) -> np.ndarray:
    return annotate(_pixels(found, image), found)


def crops(found: Detections, image: Any) -> list[np.ndarray]:
    """Each box is rounded outwards, and holds at least one pixel."""
    pixels = _pixels(found, image)
    size = np.array([found.width, found.height])
    starts = np.clip(np.floor(found.xyxy[:, :2]), 0, size - 1).astype(int)
    stops = np.clip(np.ceil(found.xyxy[:, 2:]), starts + 1, size).astype(int)
    return [pixels[top:bottom, left:right].copy() for (left, top), (right, bottom) in zip(starts, stops, strict=True)]


def notebook_jpeg(found: Detections) -> bytes | None:
    """The drawing as a JPEG of moderate size. None if the pixels are not at hand."""
    try:
        picture = plot(found, None)
    except ImageError:
        return None
    scale = _NOTEBOOK_SIDE / max(found.width, found.height)
    if scale < 1:
        size = (max(1, round(found.width * scale)), max(1, round(found.height * scale)))
        picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", picture)[1].tobytes()


@lru_cache(256)
def warn_once_of_unknown_class(name: str, names: tuple[str, ...]) -> None:
    log.warning("warning: %s", no_such_class(name, names))


def _pixels(found: Detections, image: Any) -> np.ndarray:
    """The upright BGR image that the boxes belong to: `image`, or else the one that the result remembers."""
    bit_depth = found.original.bit_depth if found.original else None
    if image is None:
        try:
            pixels = load_pixels(_remembered(found), bit_depth)
        except ImageError as error:
            raise ImageError(
                f"the pixels of {found.source or 'this result'} are not at hand: {str(error).rstrip('.')}. "
                "You can also give the image yourself, as in plot(image) or crops(image)."
            ) from error
    elif on_gpu(image):
        raise ImageError("the image is on a GPU. Copy it to the host first, as with .cpu() or .get().")
    else:
        pixels = load_pixels(os.fsdecode(image) if isinstance(image, os.PathLike) else image, bit_depth)

    height, width = pixels.shape[:2]
    if (width, height) != (found.width, found.height):
        raise ImageError(
            f"the image is {width}x{height}, but the objects were found in one of {found.width}x{found.height}. "
            "Give that one."
        )
    return pixels


def _remembered(found: Detections) -> Any:
    if found.image is not None:
        return found.image
    if found.original:
        return found.original.image()
    if found.frame is not None:
        raise ImageError("`stream` keeps a video's frames only with keep_frames=True")
    if found.source is None:
        raise ImageError("an iterator's images are kept only with keep_frames=True, and GPU arrays never")
    return found.source
