"""Whether a GIF file is whole. Pillow takes most cuts near the start of a frame for the end of the animation."""

import os
from typing import BinaryIO

SIGNATURES = (b"GIF87a", b"GIF89a")

_EXTENSION = b"!"
_FRAME = b","
_END = b";"


def is_cut(file: BinaryIO) -> bool:
    """Whether the file ends inside a frame or before one that it has announced. Some whole files have no end marker."""
    try:
        file.seek(10)
        _skip_palette(file, unread=2)
        previous = _FRAME
        while True:
            kind = file.read(1)
            if kind == _END:
                return False
            if not kind:
                return previous == _EXTENSION
            if kind == _FRAME:
                file.seek(8, os.SEEK_CUR)  # its position and size
                _skip_palette(file)
            elif kind != _EXTENSION:
                continue  # a stray byte
            file.seek(1, os.SEEK_CUR)  # a frame's code size, or an extension's label
            _skip_data(file)
            previous = kind
    except IndexError:
        return True


def _skip_palette(file: BinaryIO, unread: int = 0) -> None:
    """Read a byte of flags, then pass over `unread` bytes and the palette that the flags announce."""
    flags = file.read(1)[0]
    colours = 2 << (flags & 7) if flags & 0x80 else 0
    file.seek(unread + 3 * colours, os.SEEK_CUR)


def _skip_data(file: BinaryIO) -> None:
    size = file.read(1)[0]
    while size:
        size = file.read(size + 1)[size]
