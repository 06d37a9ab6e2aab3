"""TIFF files: their chain of directories, each of which describes one picture."""

import io
import os
import struct
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

if TYPE_CHECKING:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Tags
_NEW_SUBFILE_TYPE = 254
_SUBFILE_TYPE = 255
_WIDTH = 256
_HEIGHT = 257
_TILE_WIDTH = 322

# Bits of the new subfile type, and a value of the old one
_REDUCED = 1
_MASK = 4
_OLD_REDUCED = 2


class Directory(NamedTuple):
    tags: "ImageFileDirectory_v2"
    start: int
    end: int  # just past its last field, which points to the next directory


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


def _pointer_format(head: bytes) -> struct.Struct:
    """How the file stores a position. Its header has twice that size, and ends with that of the first directory."""
    order = "<" if head.startswith(b"II") else ">"
    big = b"+" in head[2:4]
    return struct.Struct(order + ("Q" if big else "I"))


def _directories(file: BinaryIO) -> Iterator[Directory]:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(16)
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
