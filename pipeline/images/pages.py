"""Image files that hold several pictures: animations, and TIFFs with pages."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import numpy as np

from pipeline.images import decode, formats, gif, pillow, png, tiff
from pipeline.images.encoded import Encoded

# Files with these names are taken for single pictures without a look, so that an ordinary photo costs no system call.
_SINGLE_PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".dib", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".hif", ".jp2", ".j2k"),
)
_WEBP_FLAGS = 20  # the byte that holds them
_WEBP_ANIMATION = 0x02
_WEBP_ALPHA = 0x10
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
    kind = _animation_format(file)
    if kind is None:
        return False
    file.seek(0)
    with suppress(Exception):  # Pillow answers bad data with exceptions of every type
        if getattr(pillow.open_image(kind, file), "is_animated", False):
            return True
    return kind == "GIF" and gif.is_cut(file)  # then nobody knows how many frames it had


def read_pages(path: str, bit_depth: int | None = None) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each picture's time, and its pixels as `decode.decode` gives them.

    The time is in seconds from an animation's first frame, or the number of a TIFF's page, from 0.

    Raises:
        ImageError: the file or a page cannot be used. The pages before that one have been yielded.
    """
    data = decode.read(path)
    with decode.damage_reported():
        if data.startswith(tiff.SIGNATURES):
            pages = map(partial(decode.decode, bit_depth=bit_depth), tiff.split(data))
            for number, pixels in enumerate(pages):
                yield float(number), pixels
        else:
            yield from _frames(data, bit_depth)


def _frames(data: bytes, bit_depth: int | None) -> Iterator[tuple[float, np.ndarray]]:
    kind = _animation_format(io.BytesIO(data))
    if kind is None:
        yield 0.0, decode.decode(data, bit_depth)
        return
    orientation = formats.identify(data).orientation  # this also verifies a PNG's checksums
    file = io.BytesIO(data)
    if kind == "WEBP":  # what no frame covers is transparent, but without this flag Pillow makes it black
        file.getbuffer()[_WEBP_FLAGS] |= _WEBP_ALPHA
    image = pillow.open_image(kind, file)
    first = 1 if image.info.get("default_image") else 0  # a PNG's picture for viewers that cannot animate
    milliseconds = 0.0
    for number in range(first, getattr(image, "n_frames", 1)):
        image.seek(number)
        frame = Encoded(image.width, image.height, partial(pillow.samples, image), orientation)
        yield milliseconds / 1000, decode.load(frame, bit_depth)
        delay = image.info.get("duration", 0)
        milliseconds += delay if delay > _SHORTEST_DELAY else _DEFAULT_DELAY
    if kind == "GIF" and gif.is_cut(file):
        raise ValueError("the GIF data stops before its last frame")


def _animation_format(file: BinaryIO) -> str | None:
    """Pillow's name for the file's format, if its header allows for more than one frame."""
    file.seek(0)
    head = file.read(256).ljust(256, b"\0")
    if head.startswith(gif.SIGNATURES):
        return "GIF"
    if head.startswith(b"WEBPVP8X", 8) and head[_WEBP_FLAGS] & _WEBP_ANIMATION:
        return "WEBP"
    if b"avis" in formats.brands(head):
        return "AVIF"
    if head.startswith(png.SIGNATURE) and png.has_animation_chunk(file):
        return "PNG"
    return None
