"""A JPEG file's header, read without decoding. The CPU and GPU decoders both take size and orientation from here."""

import re
import struct
from typing import NamedTuple

MAX_PIXELS = 250_000_000  # for every format; above the photos of 200-megapixel phones
START = b"\xff\xd8\xff"
END = b"\xff\xd9"
WHOLE_BLOCKS = b"\x00\x3f\x00"  # how a sequential scan's header ends: coefficients 0 to 63, all bits

# Markers
BASELINE = 0xC0
EXTENDED = 0xC1
PROGRESSIVE = 0xC2
HUFFMAN_TABLES = 0xC4
SCAN = 0xDA
JFIF = 0xE0
EXIF = 0xE1
ADOBE = 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {HUFFMAN_TABLES, 0xC8, 0xCC}
_NO_LENGTH = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xDA)})

_MAX_SEGMENTS = 20_000
_ORIENTATION_TAG = 0x0112
_LONG = 4  # EXIF's type for 32 bits
_ORDINARY_SAMPLING = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # 4:4:4, 4:2:2, 4:2:0
_YCBCR_IDS = (b"\1\2\3", b"\0\1\2")
_GPU_SIDES = range(16, 16385)
# Patterns, since a memoryview has no `find`.
_ANY_MARKER = re.compile(b"\xff")
_END = re.compile(END)


class JpegHeader(NamedTuple):
    width: int  # as stored, before `orientation`
    height: int
    orientation: int  # as in EXIF, 1 to 8


class Layout(NamedTuple):
    """What precedes the first scan's data."""

    header: JpegHeader
    process: int  # the frame's marker, such as BASELINE
    precision: int
    components: bytes  # id, sampling factors and quantisation table of each
    segments: list[tuple[int, int, int]]  # marker, start and end; the last is the scan's header


def layout(data: bytes | memoryview) -> Layout | None:
    """Parse a file up to its first scan. None if the data ends, or makes no sense, before that."""
    segments = []
    at = 2
    orientation = 0
    frame: tuple | None = None
    try:
        for _ in range(_MAX_SEGMENTS):
            if data[at] != 0xFF:  # like libjpeg, pass over stray bytes
                found = _ANY_MARKER.search(data, at)
                if found is None:
                    return None
                at = found.start()
            marker = data[at + 1]
            if marker in _NO_LENGTH:
                at += 1
                continue
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
            segments.append((marker, at, end))
            if marker == SCAN:
                if frame is None or end > len(data):
                    return None
                process, precision, height, width, components = frame
                return Layout(JpegHeader(width, height, orientation or 1), process, precision, components, segments)
            if marker in _FRAMES:
                if frame:
                    return None
                frame = (marker, *struct.unpack_from(">BHH", data, at + 4), bytes(data[at + 10 : end]))
            elif marker == EXIF and not orientation and data[at + 4 : at + 9] == b"Exif\0":
                orientation = exif_orientation(bytes(data[at + 10 : end]))
            at = end
    except (IndexError, struct.error):
        pass
    return None


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block, or 1 where it is absent or invalid, as image viewers have it."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), exif, at + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def gpu_header(data: bytes | memoryview) -> JpegHeader | None:
    """The header of a complete baseline grey or YCbCr JPEG, which the hardware decodes as libjpeg does; else None.

    This runs for every file on the way to the GPU, so it calls as little as it can.
    """
    if data[:3] != START:
        return None
    found = layout(data)
    if found is None:
        return None
    header, process, precision, components, segments = found
    if process != BASELINE or precision != 8 or header.width * header.height > MAX_PIXELS:
        return None
    if header.width not in _GPU_SIDES or header.height not in _GPU_SIDES:
        return None
    ids = components[::3]
    sampling = components[1::3]
    grey = sampling == b"\x11"
    if not grey and (sampling not in _ORDINARY_SAMPLING or ids not in _YCBCR_IDS):
        return None

    previous_end = 2
    has_tables = False  # frames cut from Motion JPEG have none
    for marker, start, end in segments:
        if start != previous_end:  # stray bytes
            return None
        previous_end = end
        if marker == HUFFMAN_TABLES:
            has_tables = True
        elif marker == ADOBE and not grey and data[start + 15 : start + 16] != b"\1":  # not YCbCr
            return None

    # `start` and `end` are now those of the scan's header, which has to name every component.
    if not has_tables or data[start + 5 : end - 3 : 2] != ids or data[end - 3 : end] != WHOLE_BLOCKS:
        return None
    if (len(data) > end + 2 and data[-2:] == END) or _END.search(data, end + 1):
        return header
    return None
