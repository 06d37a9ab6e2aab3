"""A JPEG file's header, read without decoding. The CPU and GPU decoders both take size and orientation from here."""

import re
import struct
from functools import lru_cache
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
_GPU_LEAST_SIDE = 16
_GPU_MOST_SIDE = 16384
_SEGMENT_START = struct.Struct(">BBH")  # 0xFF, the marker and the length
_FRAME_START = struct.Struct(">BHH")  # precision, height and width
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
    has_stray_bytes: bool  # between the segments
    has_tables: bool  # Huffman's, which frames cut from Motion JPEG lack
    has_other_colours: bool  # an Adobe segment says that they are not YCbCr


def layout(data: bytes | memoryview) -> Layout | None:
    """Parse a file up to its first scan. None if the data ends, or makes no sense, before that."""
    segments = []
    at = 2
    orientation = 0
    process = 0
    has_stray_bytes = has_tables = has_other_colours = False
    segment_start = _SEGMENT_START.unpack_from
    try:
        for _ in range(_MAX_SEGMENTS):
            lead, marker, length = segment_start(data, at)
            if lead != 0xFF or marker in _NO_LENGTH:  # like libjpeg, pass over stray bytes
                found = _ANY_MARKER.search(data, at + 1)
                if found is None:
                    return None
                at = found.start()
                has_stray_bytes = True
                continue
            end = at + 2 + length
            segments.append((marker, at, end))
            if marker == HUFFMAN_TABLES:
                has_tables = True
            elif marker in _FRAMES:
                if process:
                    return None
                process = marker
                precision, height, width = _FRAME_START.unpack_from(data, at + 4)
                components = bytes(data[at + 10 : end])
            elif marker == SCAN:
                if not process or end > len(data):
                    return None
                header = JpegHeader(width, height, orientation or 1)
                return Layout(
                    header, process, precision, components, segments, has_stray_bytes, has_tables, has_other_colours
                )
            elif marker == EXIF and not orientation and data[at + 4 : at + 9] == b"Exif\0":
                orientation = exif_orientation(bytes(data[at + 10 : end]))
            elif marker == ADOBE and data[at + 15 : at + 16] != b"\1":
                has_other_colours = True
            at = end
    except struct.error:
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
    header, process, precision, components, segments, has_stray_bytes, has_tables, has_other_colours = found
    if process != BASELINE or precision != 8 or has_stray_bytes or not has_tables:
        return None
    width, height, _ = header
    if not (_GPU_LEAST_SIDE <= width <= _GPU_MOST_SIDE and _GPU_LEAST_SIDE <= height <= _GPU_MOST_SIDE):
        return None
    _, start, end = segments[-1]
    if width * height > MAX_PIXELS or not _is_ordinary_scan(bytes(data[start:end]), components, has_other_colours):
        return None
    if (len(data) > end + 2 and data[-2:] == END) or _END.search(data, end + 1):
        return header
    return None


@lru_cache(maxsize=64)
def _is_ordinary_scan(scan_header: bytes, components: bytes, has_other_colours: bool) -> bool:
    """Whether a scan has the whole blocks of every component, and those are grey or YCbCr with a usual sampling."""
    ids = components[::3]
    sampling = components[1::3]
    is_grey = sampling == b"\x11"
    is_ycbcr = sampling in _ORDINARY_SAMPLING and ids in _YCBCR_IDS and not has_other_colours
    return (is_grey or is_ycbcr) and scan_header[5:-3:2] == ids and scan_header.endswith(WHOLE_BLOCKS)
