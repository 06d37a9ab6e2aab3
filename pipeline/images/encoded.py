"""What the reader of each file format returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Encoded(NamedTuple):
    """An image whose header has been read, so that its size can be checked before memory is spent."""

    width: int
    height: int
    load: Callable[[], np.ndarray]  # grey or BGR samples of any type, with or without alpha after them
    orientation: int = 1  # as in EXIF: what remains to be applied after `load`
    premultiplied: bool = False  # the colours have been multiplied by alpha


def load_with_opencv(data: bytes) -> np.ndarray:
    """Decode a file with the depth and the channels that it has."""
    import cv2

    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("its pixels cannot be decoded")
    return samples
