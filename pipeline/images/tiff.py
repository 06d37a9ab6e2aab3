"""TIFF files: a chain of directories, each of which describes one picture in its tags."""

import io
import os
import struct
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from pipeline.errors import ImageError
from pipeline.images import pillow
from pipeline.images.encoded import Encoded, load_with_opencv
from pipeline.images.jpeg import MAX_PIXELS

if TYPE_CHECKING:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Tags
_NEW_SUBFILE_TYPE = 254
_SUBFILE_TYPE = 255
_WIDTH = 256
_HEIGHT = 257
_BITS = 258
_COLOUR_SPACE = 262
_STRIP_STARTS = 273
_BANDS = 277
_STRIP_SIZES = 279
_PLANES = 284
_TILE_WIDTH = 322
_TILE_STARTS = 324
_TILE_SIZES = 325
_EXTRA_BANDS = 338
_NUMBER_FORMAT = 339
_DNG_VERSION = 50706

# Their values
_REDUCED = 1  # a bit of the new subfile type
_MASK = 4  # another
_OLD_REDUCED = 2
_INVERTED_GREY = 0
_GREY = 1
_RGB = 2
_SEPARATE = 2
_NOT_ALPHA = 0
_PREMULTIPLIED_ALPHA = 1
_FLOATING_POINT = 3

_FIX = "Save it as PNG, or as a plain grey or RGB TIFF"


class Directory(NamedTuple):
    tags: "ImageFileDirectory_v2"
    start: int
    end: int  # just past its last field, which points to the next directory


def identify(data: bytes) -> Encoded:
    """Read the first directory. The libraries that decode the picture also apply its orientation."""
    from PIL import Image

    if data.startswith(b"MM\0+"):
        raise ImageError(f"big-endian BigTIFF is not supported. {_FIX}")
    first = next(_directories(io.BytesIO(data)), None)
    if first is None:
        raise ValueError("the TIFF file has no directory")
    tags = first.tags
    _check_picture(tags, data)
    width = int(tags.get(_WIDTH, 0))
    height = int(tags.get(_HEIGHT, 0))
    bits = max(tags.get(_BITS, (1,)))

    # Pillow cuts deep colour to 8 bits, and has a pixel limit of its own.
    if bits <= 8 and width * height <= (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
        return Encoded(width, height, lambda: pillow.samples(pillow.open_image("TIFF", io.BytesIO(data))))
    _check_opencv_reads(tags, bits)
    extra_band = tags.get(_EXTRA_BANDS, (None,))[0]

    def load() -> np.ndarray:
        samples = load_with_opencv(data)
        if extra_band == _NOT_ALPHA and samples.ndim == 3:  # such as near infrared
            return samples[:, :, :3]
        return samples

    # libtiff multiplies 8-bit colours by their alpha as it reads them.
    return Encoded(width, height, load, premultiplied=bits <= 8 or extra_band == _PREMULTIPLIED_ALPHA)


def has_pages(file: BinaryIO) -> bool:
    """Whether there is more than one page, or a first page that points to another which is lost."""
    count = 0
    try:
        for _ in islice(_pages(file), 2):
            count += 1
    except Exception:  # Pillow answers bad data with exceptions of every type
        return count > 0
    return count > 1


def split(data: bytes) -> Iterator[bytes]:
    """Yield for each page a TIFF file that shows only that page.

    It is the whole file with two pointers changed. Nothing is copied if each is let go before the next is asked for.
    """
    pointer = _pointer_format(data)
    file = io.BytesIO(data)
    for page in _pages(file):
        file.seek(pointer.size)
        file.write(pointer.pack(page.start))
        file.seek(page.end - pointer.size)
        file.write(pointer.pack(0))
        yield file.getvalue()


def _check_picture(tags: "ImageFileDirectory_v2", data: bytes) -> None:
    """Refuse what is incomplete, or is not the photo that a user sees."""
    starts = tags.get(_STRIP_STARTS) or tags.get(_TILE_STARTS)
    sizes = tags.get(_STRIP_SIZES) or tags.get(_TILE_SIZES, ())
    if not starts or any(start + size > len(data) for start, size in zip(starts, sizes, strict=False)):
        raise ValueError("the TIFF data stops before its last row")
    is_canon_raw = data.startswith(b"CR", 8)
    if is_canon_raw or _DNG_VERSION in tags or tags.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED:
        raise ImageError(f"it is a camera raw file, or starts with a preview. {_FIX}")
    bands = tags.get(_BANDS, 1)
    if bands > 2 and tags.get(_COLOUR_SPACE, _GREY) in (_INVERTED_GREY, _GREY):
        raise ImageError(f"it has {bands} bands and does not say which are red, green and blue. {_FIX}")


def _check_opencv_reads(tags: "ImageFileDirectory_v2", bits: int) -> None:
    """Refuse the TIFFs that OpenCV misreads without a word."""
    bands = tags.get(_BANDS, 1)
    if bands == 2:
        feature = "grey and alpha" if bits > 8 else "grey and alpha, at this size,"
    elif bits <= 8:
        return
    elif bands > 1 and tags.get(_PLANES) == _SEPARATE:
        feature = "separate colour planes"
    elif tags.get(_COLOUR_SPACE, _GREY) not in (_GREY, _RGB):
        feature = "inverted grey, CMYK or Lab colours"
    elif bits == 16 and _FLOATING_POINT in tags.get(_NUMBER_FORMAT, ()):
        feature = "half-precision numbers"
    else:
        return
    raise ImageError(f"{bits}-bit TIFF with {feature} is not supported. {_FIX}")


def _pointer_format(head: bytes) -> struct.Struct:
    """How the file stores a position. Its header has twice that size, and ends with that of the first directory."""
    order = "<" if head.startswith(b"II") else ">"
    big = b"+" in head[2:4]
    return struct.Struct(order + ("Q" if big else "I"))


def _directories(file: BinaryIO) -> Iterator[Directory]:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(16).ljust(16)
    pointer = _pointer_format(head)
    header = head[: 2 * pointer.size]
    order = pointer.format[0]
    entry_count = struct.Struct(order + ("Q" if pointer.size == 8 else "H"))
    entry_size = 4 + 2 * pointer.size

    (start,) = pointer.unpack_from(header, pointer.size)
    seen = set()
    while start and start not in seen:
        seen.add(start)
        file.seek(min(start, size))
        (entries,) = entry_count.unpack(file.read(entry_count.size).ljust(entry_count.size))
        end = start + entry_count.size + entries * entry_size + pointer.size
        if end > size:
            raise ValueError("the TIFF data stops before the end of its directory")
        tags = ImageFileDirectory_v2(header)
        file.seek(start)
        tags.load(file)
        file.seek(end - pointer.size)
        (following,) = pointer.unpack(file.read(pointer.size))
        yield Directory(tags, start, end)
        start = following


def _pages(file: BinaryIO) -> Iterator[Directory]:
    """The directories that are not a thumbnail, a pyramid level or a mask of another."""
    previous = None
    for directory in _directories(file):
        tags = directory.tags
        if tags.get(_NEW_SUBFILE_TYPE, 0) & (_REDUCED | _MASK) or tags.get(_SUBFILE_TYPE) == _OLD_REDUCED:
            continue
        if previous is not None and _is_pyramid_level(tags, previous):
            continue
        previous = tags
        yield directory


def _is_pyramid_level(tags: "ImageFileDirectory_v2", page: "ImageFileDirectory_v2") -> bool:
    """Whether a picture is a smaller copy of a tiled page. Slide scanners do not mark those."""
    if _TILE_WIDTH not in page:
        return False
    scale = tags[_WIDTH] / page[_WIDTH]
    return bool(scale < 1 and abs(tags[_HEIGHT] - scale * page[_HEIGHT]) <= 2)
