"""Image files that hold several pictures: animations, and TIFFs with pages."""

import io
import os
import stat
import struct
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import BinaryIO

import numpy as np

from pipeline.images import decode, tiff
from pipeline.images.formats import Encoded, from_pillow, identify, open_with_pillow

# Files with these names are taken for single pictures without a look, so that an ordinary photo costs no system call.
_SINGLE_PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".dib", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".hif", ".jp2", ".j2k"),
)
_WEBP_ANIMATION_FLAG = 0x02
# In milliseconds. Browsers show a frame that asks for the shortest delay, or less, for the default one.
_SHORTEST_DELAY = 10
_DEFAULT_DELAY = 100


def has_pages(path: str) -> bool:
    """Whether a file is an animation (GIF, WebP, PNG, AVIF) or a TIFF with several pages.

    Thumbnails, pyramid levels, depth maps and the second picture of a phone's MPO are no pages. A file that cannot be
    read has none either: reading it as a single picture says what is wrong.
    """
    if path.lower().endswith(_SINGLE_PICTURE_SUFFIXES):
        return False
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, decode.OPEN_FLAGS)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return False
            return holds_pages(file)
    except (OSError, ValueError):
        return False


def holds_pages(file: BinaryIO) -> bool:
    """`has_pages` for an open file, which is read from its start."""
    if file.read(4) in tiff.SIGNATURES:
        return tiff.has_pages(file)
    try:
        kind = _animation_format(file)
        if kind is None:
            return False
        file.seek(0)
        return bool(getattr(open_with_pillow(kind, file), "is_animated", False))
    except Exception:  # Pillow answers bad data with exceptions of every type
        return False


def read_pages(path: str, bit_depth: int | None = None) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each picture's time, and its pixels as `decode.decode` gives them.

    The time is in seconds from an animation's first frame, or the number of a TIFF's page, from 0.

    Raises:
        ImageError: the file or a page cannot be used. The pages before that one have been yielded.
    """
    data = decode.read(path)
    with decode.damage_reported():
        if data.startswith(tiff.SIGNATURES):
            for number, pixels in enumerate(map(partial(decode.decode, bit_depth=bit_depth), tiff.split(data))):
                yield float(number), pixels
        else:
            yield from _frames(data, bit_depth)


def _frames(data: bytes, bit_depth: int | None) -> Iterator[tuple[float, np.ndarray]]:
    kind = _animation_format(io.BytesIO(data))
    if kind is None:
        yield 0.0, decode.decode(data, bit_depth)
        return
    orientation = identify(data).orientation  # this also verifies a PNG's checksums
    image = open_with_pillow(kind, io.BytesIO(data))
    numbers = range(getattr(image, "n_frames", 1))
    fallbacks = 1 if image.info.get("default_image") else 0  # a picture for viewers that cannot animate a PNG
    milliseconds = 0.0
    for number in islice(numbers, fallbacks, None):
        image.seek(number)
        frame = Encoded(image.width, image.height, partial(from_pillow, image), orientation)
        yield milliseconds / 1000, decode.load(frame, bit_depth)
        delay = image.info.get("duration", 0)
        milliseconds += delay if delay > _SHORTEST_DELAY else _DEFAULT_DELAY


def _animation_format(file: BinaryIO) -> str | None:
    """Pillow's name for the file's format, if its header allows for more than one frame."""
    file.seek(0)
    head = file.read(64)
    if head.startswith(b"GIF8"):
        return "GIF"
    if head.startswith(b"WEBPVP8X", 8) and int.from_bytes(head[20:21], "big") & _WEBP_ANIMATION_FLAG:
        return "WEBP"
    if head.startswith(b"ftyp", 4) and b"avis" in head[8 : int.from_bytes(head[:4], "big")]:
        return "AVIF"
    if head.startswith(b"\x89PNG") and _has_animation_chunk(file):
        return "PNG"
    return None


def _has_animation_chunk(png: BinaryIO) -> bool:
    png.seek(8)
    while True:
        length, kind = struct.unpack(">I4s", png.read(8))
        if kind == b"acTL":
            return True
        if kind == b"IDAT" or not kind.isalpha():
            return False
        png.seek(length + 4, os.SEEK_CUR)
