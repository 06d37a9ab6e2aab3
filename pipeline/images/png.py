"""PNG files. libpng prints its complaints, so it gets only the chunks that make the picture, and only intact ones."""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from pipeline.images.encoded import Encoded, load_with_opencv
from pipeline.images.jpeg import exif_orientation
from pipeline.images.samples import with_colour_key

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_CHUNK_HEAD = struct.Struct(">I4s")  # the length of the body, and the kind
_BODY = slice(8, -4)  # of a chunk, which ends with its checksum
_PICTURE = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_CHECKED = (*_PICTURE, b"tRNS", b"fcTL", b"fdAT")  # with transparency, and an animation's frames
_INVERT = bytes(range(255, -1, -1))

# Colour types
_GREY = 0
_RGB = 2
_PALETTE = 3


def identify(data: bytes) -> Encoded:
    """Read the header, and verify the checksums."""
    chunks = list(_chunks(data))
    if not _checksums_match([chunk for kind, chunk in chunks if kind in _CHECKED]):
        raise ValueError("a PNG checksum is wrong")
    if data[12:16] != b"IHDR":
        raise ValueError("the PNG header is missing")
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    bodies = {kind: chunk[_BODY] for kind, chunk in chunks}
    transparency = bytes(bodies.get(b"tRNS", b""))

    wanted: tuple[bytes, ...] = _PICTURE
    if colour_type == _PALETTE and 0 < len(transparency) <= len(bodies.get(b"PLTE", b"")) // 3:
        wanted += (b"tRNS",)
    key = _colour_key(transparency, colour_type, bits)

    def load() -> np.ndarray:
        samples = load_with_opencv(b"".join([SIGNATURE, *(chunk for kind, chunk in chunks if kind in wanted)]))
        return with_colour_key(samples, key) if key else samples

    return Encoded(width, height, load, exif_orientation(bytes(bodies.get(b"eXIf", b""))))


def has_animation_chunk(file: BinaryIO) -> bool:
    """Whether a PNG file announces frames, which it has to do before its pixels."""
    file.seek(len(SIGNATURE))
    while True:
        length, kind = _CHUNK_HEAD.unpack(file.read(_CHUNK_HEAD.size).ljust(_CHUNK_HEAD.size))
        if kind == b"acTL":
            return True
        if kind == b"IDAT" or not kind.isalpha():
            return False
        file.seek(length + 4, os.SEEK_CUR)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's kind, and the whole chunk."""
    view = memoryview(data)
    start = len(SIGNATURE)
    kind = b""
    while kind != b"IEND":
        length, kind = _CHUNK_HEAD.unpack(data[start : start + _CHUNK_HEAD.size].ljust(_CHUNK_HEAD.size))
        end = start + _CHUNK_HEAD.size + length + 4
        if end > len(data):
            raise ValueError("the PNG data stops before its end marker")
        yield kind, view[start:end]
        start = end


def _checksums_match(chunks: list[memoryview]) -> bool:
    """Verify all CRCs in one call to zlib, since each call gives up the GIL. docs/inputs.md has what that gains.

    A CRC's register ends at zero if the data is followed by its inverted CRC, lowest byte first. From zero, inverting
    the next four bytes is the same as starting afresh.
    """
    parts: list[bytes | memoryview] = []
    for chunk in chunks:
        kind = bytes(chunk[4:8])
        checksum = bytes(chunk[-4:])
        parts += [kind.translate(_INVERT), chunk[_BODY], checksum[::-1].translate(_INVERT)]
    return zlib.crc32(b"".join(parts), 0xFFFFFFFF) == 0xFFFFFFFF  # zlib inverts the register on the way in and out


def _colour_key(transparency: bytes, colour_type: int, bits: int) -> list[int]:
    """The grey or BGR colour that stands for transparent, as it is decoded. Empty if there is none."""
    if colour_type == _RGB and len(transparency) == 6:
        red, green, blue = struct.unpack(">HHH", transparency)
        return [blue, green, red]
    if colour_type == _GREY and len(transparency) == 2:
        grey = int.from_bytes(transparency, "big")
        return [grey * 255 // (2**bits - 1)] if bits in (1, 2, 4) else [grey]
    return []
