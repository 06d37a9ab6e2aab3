"""A JPEG file's structure, read without decoding it. Both decoders take size and orientation from here."""

import re
import struct
from typing import NamedTuple

MAX_PIXELS = 250_000_000  # for every format; above the photos of 200-megapixel phones
START, END = b"\xff\xd8\xff", b"\xff\xd9"

_BASELINE, _EXTENDED, _HUFFMAN, _SCAN, _JFIF, _EXIF, _ADOBE = 0xC0, 0xC1, 0xC4, 0xDA, 0xE0, 0xE1, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {_HUFFMAN, 0xC8, 0xCC}
_NO_LENGTH = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xDA)})
_MAX_SEGMENTS = 20_000
_WHOLE_BLOCKS = b"\x00\x3f\x00"  # how a sequential scan's header ends: coefficients 0 to 63, all bits
_ORDINARY_SAMPLING = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # 4:4:4, 4:2:2, 4:2:0
_GPU_SIDES = range(16, 16385)
_SECTOR = 512
_ANY_MARKER, _END = re.compile(b"\xff"), re.compile(END)


class JpegHeader(NamedTuple):
    width: int  # as stored, before `orientation`
    height: int
    orientation: int  # as in EXIF, 1 to 8


class Layout(NamedTuple):
    """What precedes the first scan's data."""

    header: JpegHeader
    process: int  # the frame's marker
    precision: int
    components: bytes  # id, sampling factors and quantisation table of each
    segments: list[tuple[int, int, int]]  # marker, start and end; the last is the scan's header


def layout(data: bytes | memoryview) -> Layout | None:
    """None if the data ends, or makes no sense, before the first scan."""
    segments, at, orientation = [], 2, 0
    frame: tuple | None = None
    try:
        for _ in range(_MAX_SEGMENTS):
            if data[at] != 0xFF:  # like libjpeg, pass over stray bytes
                at = found.start() if (found := _ANY_MARKER.search(data, at)) else len(data)
            marker = data[at + 1]
            if marker in _NO_LENGTH:
                at += 1
                continue
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
            segments.append((marker, at, end))
            if marker == _SCAN:
                if frame is None or end > len(data):
                    return None
                process, precision, height, width, components = frame
                return Layout(JpegHeader(width, height, orientation or 1), process, precision, components, segments)
            if marker in _FRAMES:
                if frame:
                    return None
                frame = (marker, *struct.unpack_from(">BHH", data, at + 4), bytes(data[at + 10 : end]))
            elif marker == _EXIF and not orientation and data[at + 4 : at + 9] == b"Exif\0":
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
            if tag == 0x0112:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def gpu_header(data: bytes | memoryview) -> JpegHeader | None:
    """The header of a complete baseline grey or YCbCr JPEG, which the hardware decodes as libjpeg does; else None."""
    found = layout(data) if data[:3] == START else None
    if found is None:
        return None
    header, process, precision, components, segments = found
    if process != _BASELINE or precision != 8 or header.width * header.height > MAX_PIXELS:
        return None
    if header.width not in _GPU_SIDES or header.height not in _GPU_SIDES:
        return None
    ids, sampling = components[::3], components[1::3]
    if sampling != b"\x11" and (sampling not in _ORDINARY_SAMPLING or ids not in (b"\1\2\3", b"\0\1\2")):
        return None

    expected, has_tables = 2, False
    for marker, start, end in segments:
        if start != expected or (marker == _ADOBE and len(ids) == 3 and data[start + 15 : start + 16] != b"\1"):
            return None  # stray bytes, or colours that are not YCbCr
        expected = end
        has_tables = has_tables or marker == _HUFFMAN  # frames cut from Motion JPEG have none
    if not has_tables or data[start + 5 : end - 3 : 2] != ids or data[end - 3 : end] != _WHOLE_BLOCKS:
        return None
    return header if (len(data) > end + 2 and data[-2:] == END) or _END.search(data, end + 1) else None


def has_hole(data: bytes, start: int, end: int) -> bool:
    """Is there a kilobyte of zeros, as a broken download or disk leaves?"""
    samples = data[start:end:_SECTOR]
    at = samples.find(b"\0\0")
    while at >= 0 and not data.startswith(bytes(_SECTOR), start + at * _SECTOR):
        at = samples.find(b"\0\0", at + 1)
    return at >= 0


def tidied(data: bytes, found: Layout) -> bytes:
    """The same picture without the harmless flaws that cameras leave in headers.

    libjpeg reports only its first complaint, so a harmless one would hide the damage that follows it.
    """
    parts = [data[:2]]
    for marker, start, end in found.segments:
        segment = data[start:end]
        if marker == _JFIF and segment.startswith(b"JFIF\0", 4) and len(segment) > 9:
            segment = segment[:9] + b"\1" + segment[10:]  # the major version
        elif marker == _SCAN and found.process in (_BASELINE, _EXTENDED):
            segment = segment[:-3] + _WHOLE_BLOCKS
        elif marker > _JFIF and marker != _ADOBE:
            continue  # metadata
        parts.append(segment)
    scans = data[end : data.rfind(END)]
    return b"".join([*parts, scans[: len(scans.rstrip(b"\0")) + 4], END])  # some pad their data with zeros
