"""Opening images with Pillow, and taking their samples out."""

import struct
from functools import cache
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from pipeline.images.samples import with_colour_key

if TYPE_CHECKING:
    from PIL import Image

_ORIENTATION_TAG = 0x0112


def open_image(kind: str, file: BinaryIO) -> "Image.Image":
    """Read the header of a file in one of Pillow's formats.

    This avoids `Image.open`, whose limit on pixels is a setting of the whole process.
    """
    opener, _ = _plugins()[kind]
    return opener(file)


def is_format(kind: str, data: bytes) -> bool:
    """Whether a file starts as those of one of Pillow's formats do."""
    _, accepts = _plugins()[kind]
    return accepts(data[:16]) is True  # a text says that this build of Pillow lacks the format


def orientation(image: "Image.Image") -> int:
    """The EXIF orientation, from 1 to 8."""
    try:
        value = image.getexif().get(_ORIENTATION_TAG, 1)
    except (SyntaxError, ValueError, struct.error):  # damaged metadata leaves the picture as it is
        return 1
    return int(value) if value in range(1, 9) else 1


def samples(image: "Image.Image") -> np.ndarray:
    """Decode to grey or BGR samples as they are stored, with alpha after them if the image has transparency."""
    image.load()
    if image.mode in ("L", "I", "F") or image.mode.startswith("I;"):
        grey = np.asarray(image)
        key = image.info.get("transparency")
        return grey if key is None else with_colour_key(grey, [key])
    if image.mode == "La":
        image = image.convert("LA")  # the only conversion that Pillow has for it
    # Many programs leave the fourth byte of a BMP's pixels at 0, and browsers show those files as opaque.
    unused_alpha = image.format == "BMP" and image.mode == "RGBA" and image.getbbox() is None
    transparent = image.has_transparency_data and not unused_alpha
    mode, order = ("RGBA", "BGRA") if transparent else ("RGB", "BGR")
    if image.mode != mode:
        image = image.convert(mode)
    writable = bytearray(image.tobytes("raw", order))
    return np.frombuffer(writable, np.uint8).reshape(image.height, image.width, len(order))


@cache
def _plugins() -> dict:
    from PIL import Image

    Image.init()
    return Image.OPEN
