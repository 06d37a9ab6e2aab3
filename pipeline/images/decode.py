"""Files, bytes, arrays and PIL images as upright HWC BGR uint8 arrays. Everything here is thread-safe.

Imaging libraries are imported on first use, since JPEG files on a GPU need none of them. Every function raises
`ImageError` for an input that cannot be used. `bit_depth` says how many bits are used of samples that have over 8.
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
from pipeline.images import pillow
from pipeline.images.encoded import Encoded
from pipeline.images.formats import identify
from pipeline.images.jpeg import MAX_PIXELS
from pipeline.images.samples import on_white, to_8_bits

if TYPE_CHECKING:
    from PIL import Image

MAX_BYTES = 2_000_000_000  # a file; holds the largest image uncompressed, at 16 bits in four channels
OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)  # a pipe must not block

# OpenCV's code for the flip that each EXIF orientation needs, after a transposition for those from 5 on:
# 1 is left to right, 0 top to bottom and -1 both.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}

_pixel_budget = Budget(MAX_PIXELS)
_pil_locks = [threading.Lock() for _ in range(61)]  # a prime, so that objects' addresses spread over all of them


def read(path: str) -> bytes:
    """Read an ordinary file of at most `MAX_BYTES`."""
    try:
        descriptor = os.open(path, OPEN_FLAGS)
        try:
            return _read_all(descriptor)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"cannot read it ({cause}). Check the path and its permissions") from error
    except MemoryError as error:
        raise ImageError("there is not enough memory to read it. Free some, or scale the image down") from error


def decode(data: bytes, bit_depth: int | None = None) -> np.ndarray:
    """Decode a file's content. Transparency is laid on white. Of several pictures this takes the first."""
    if not data:
        raise ImageError("it is empty. Copy or download it again")
    with damage_reported():
        return load(identify(bytes(data)), bit_depth)


def load(encoded: Encoded, bit_depth: int | None) -> np.ndarray:
    """Decode an image whose header has been read, within the limits on size and memory."""
    _check_size(encoded.width, encoded.height)
    with _pixel_budget.hold(encoded.width * encoded.height):
        return upright(_as_shown(encoded.load(), bit_depth, encoded.premultiplied), encoded.orientation)


def from_pil(image: "Image.Image", bit_depth: int | None = None) -> np.ndarray:
    """Convert a PIL image to what `decode` gives for its file: upright, and laid on white."""
    _check_size(image.width, image.height)
    lock = _pil_locks[id(image) % len(_pil_locks)]
    with lock, damage_reported():  # Pillow loads lazily, and not thread-safely
        file = getattr(image, "fp", None)
        is_deep_colour = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
        if file and is_deep_colour and image.tell() == 0:
            file.seek(0)  # Pillow would keep only the high bytes, which leaves 12-bit data black
            return decode(file.read(), bit_depth)
        pixels = _as_shown(pillow.samples(image), bit_depth)
        return upright(pixels, pillow.orientation(image))


def from_array(array: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Convert a grey, BGR or BGRA array with its channels last. A BGR uint8 array is returned as it is.

    An array's fourth channel is dropped, not taken for transparency: screen grabs and GPU buffers leave it at 0.
    """
    shape = array.shape
    if len(shape) == 2:
        array = array[:, :, None]
    if array.ndim != 3 or array.shape[2] > 4 or array.dtype.kind not in "buif":
        channels_first = len(shape) == 3 and shape[0] <= 4
        if channels_first:
            fix = "Put the channels last, with transpose(1, 2, 0)"
        else:
            fix = "Give one image as height x width x BGR"
        raise ImageError(f"an array of {array.dtype} with shape {shape} is not a grey, BGR or BGRA image. {fix}")
    height, width, channels = array.shape
    _check_size(width, height)
    if channels == 3:
        return to_8_bits(array, bit_depth)

    import cv2

    if channels == 4 and array.dtype == np.uint8:
        return cv2.cvtColor(array, cv2.COLOR_BGRA2BGR)
    if channels == 4:
        return to_8_bits(array[:, :, :3], bit_depth)
    return cv2.cvtColor(to_8_bits(array[:, :, 0], bit_depth), cv2.COLOR_GRAY2BGR)


def upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """Turn an image as an EXIF orientation says to show it."""
    if orientation == 1:
        return image

    import cv2

    if orientation >= 5:
        image = cv2.transpose(image)
    if orientation in _FLIPS:
        image = cv2.flip(image, _FLIPS[orientation])
    return image


@contextmanager
def damage_reported() -> Iterator[None]:
    """Turn whatever an imaging library raises in the block into an `ImageError`."""
    try:
        yield
    except PipelineError:
        raise
    except ImportError as error:
        raise ImageError(f"its decoder cannot be loaded ({error}). Install this package again with pip") from error
    except Exception as error:  # they answer bad data with exceptions of every type
        cause = " ".join(str(error).split())
        if isinstance(error, MemoryError) or "Insufficient memory" in cause:
            raise ImageError("there is not enough memory to decode it. Free some, or scale the image down") from error
        raise ImageError(f"it is truncated or damaged ({cause}). Copy or save it again") from error


def _read_all(descriptor: int) -> bytes:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise ImageError(f"it is {kind}, not a file. Name an image file")
    if status.st_size > MAX_BYTES:
        raise ImageError(f"it has {status.st_size:,} bytes, over the limit of {MAX_BYTES:,}. Cut it into tiles")
    data = b""
    while len(data) < status.st_size:
        more = os.read(descriptor, status.st_size - len(data))
        if not more:
            break
        data += more
    return data


def _as_shown(samples: np.ndarray, bit_depth: int | None, premultiplied: bool = False) -> np.ndarray:
    """A file's samples as BGR, with any transparency laid on white."""
    bgr = from_array(samples, bit_depth)
    has_alpha = samples.ndim == 3 and samples.shape[2] in (2, 4)
    if has_alpha:
        return on_white(bgr, np.ascontiguousarray(samples[:, :, -1]), premultiplied)
    return bgr


def _check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ImageError(f"it has no pixels ({width}x{height}). Check what made it")
    if width * height > MAX_PIXELS:
        raise ImageError(
            f"it has {width}x{height} pixels, over the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down or cut it into tiles"
        )
