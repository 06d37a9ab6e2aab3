"""Files, bytes, arrays and PIL images as upright HWC BGR uint8 arrays. Everything here is thread-safe.

Imaging libraries are imported on first use, since JPEG files on a GPU need none of them.
"""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from pipeline.concurrency import Budget
from pipeline.errors import ImageError, PipelineError
from pipeline.images.formats import Encoded, from_pillow, identify, pillow_orientation
from pipeline.images.jpeg import MAX_PIXELS
from pipeline.images.samples import to_8_bits

if TYPE_CHECKING:
    from PIL import Image

MAX_BYTES = 2_000_000_000  # a file; holds the largest image uncompressed, at 16 bits in four channels
OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)  # a pipe must not block


_decoding = Budget(MAX_PIXELS)
_loading = [threading.Lock() for _ in range(61)]


def read(path: str) -> bytes:
    try:
        descriptor = os.open(path, OPEN_FLAGS)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
                raise ImageError(f"it is {kind}, not a file. Name an image file")
            if status.st_size > MAX_BYTES:
                raise ImageError(f"it has {status.st_size:,} bytes, over the limit of {MAX_BYTES:,}. Cut it into tiles")
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (more := os.read(descriptor, status.st_size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"cannot read it ({cause}). Check the path and its permissions") from error
    except MemoryError as error:
        raise ImageError("there is not enough memory to read it. Free some, or scale the image down") from error


def decode(data: bytes, bit_depth: int | None = None) -> np.ndarray:
    """An encoded image; of an animation or a file with pages, the first. `bit_depth` concerns samples over 8 bits."""
    if not data:
        raise ImageError("it is empty. Copy or download it again")
    with damage_reported():
        return load(identify(bytes(data)), bit_depth)


def load(encoded: Encoded, bit_depth: int | None) -> np.ndarray:
    """Decode an image whose header has been read, within the limits on size and memory."""
    _check_size(encoded.width, encoded.height)
    with _decoding.hold(encoded.width * encoded.height):
        return upright(from_array(encoded.load(), bit_depth), encoded.orientation)


def from_pil(image: "Image.Image", bit_depth: int | None = None) -> np.ndarray:
    """What `decode` gives for the image's file: its EXIF orientation is applied."""
    _check_size(*image.size)
    with _loading[id(image) // 64 % len(_loading)], damage_reported():  # Pillow loads lazily, and not thread-safely
        file = getattr(image, "fp", None)
        if file and not image.tell() and image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", "")):
            file.seek(0)  # Pillow would keep only the high bytes, which leaves 12-bit data black
            return decode(file.read(), bit_depth)
        return upright(from_array(from_pillow(image), bit_depth), pillow_orientation(image))


def from_array(array: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """A grey, BGR or BGRA array with its channels last. A BGR uint8 array is returned as it is."""
    shape = array.shape
    if len(shape) == 2:
        array = array[:, :, None]
    if array.ndim != 3 or array.shape[2] > 4 or array.dtype.kind not in "buif":
        planar = len(shape) == 3 and shape[0] <= 4
        fix = "Put the channels last, with transpose(1, 2, 0)" if planar else "Give one image as height x width x BGR"
        raise ImageError(f"an array of {array.dtype} with shape {shape} is not a grey, BGR or BGRA image. {fix}")
    _check_size(shape[1], shape[0])
    channels = array.shape[2]
    if channels == 3:
        return to_8_bits(array, bit_depth)

    import cv2

    if channels == 4 and array.dtype == np.uint8:
        return cv2.cvtColor(array, cv2.COLOR_BGRA2BGR)
    if channels == 4:
        return to_8_bits(array[:, :, :3], bit_depth)
    return cv2.cvtColor(to_8_bits(array[:, :, 0], bit_depth), cv2.COLOR_GRAY2BGR)


def _check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ImageError(f"it has no pixels ({width}x{height}). Check what made it")
    if width * height > MAX_PIXELS:
        raise ImageError(
            f"it has {width}x{height} pixels, over the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down or cut it into tiles"
        )


@contextmanager
def damage_reported() -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except ImportError as error:
        raise ImageError(f"its decoder cannot be loaded ({error}). Install this package again with pip") from error
    except Exception as error:  # imaging libraries answer bad data with exceptions of every type
        cause = " ".join(str(error).split())
        if isinstance(error, MemoryError) or "Insufficient memory" in cause:
            raise ImageError("there is not enough memory to decode it. Free some, or scale the image down") from error
        raise ImageError(f"it is truncated or damaged ({cause}). Copy or save it again") from error


def upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """An image as an EXIF orientation says to show it."""
    if orientation == 1:
        return image

    import cv2

    if orientation > 4:
        image = cv2.transpose(image)
    if orientation == 5:
        return image
    return cv2.flip(image, {2: 1, 3: -1, 0: 0}[orientation % 4])  # left and right, both, top and bottom
