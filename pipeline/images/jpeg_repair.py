"""Decoding JPEGs on the CPU, and telling the harmless flaws that cameras leave from lost or garbled data.

libjpeg complains of both, and only of the first that it meets. So a file that draws a complaint is put together anew,
without the flaws that its structure shows. What remains is surplus bytes before markers. Those are harmless if no run
of compressed data is too short, which shows when filler is added to each: the picture must not change.
"""

import io
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.images import huffman, jpeg, pillow

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker")
_FIRST_RESTART = 0xD0
_TABLES = (jpeg.HUFFMAN_TABLES, 0xCC, 0xDB, 0xDD)  # also arithmetic conditioning, quantisation, restart interval
_SEQUENTIAL = (jpeg.BASELINE, jpeg.EXTENDED)
_FIRST_ARITHMETIC = 0xC9  # frame markers from here on
_FILLER = bytes(range(0xA5, 0x25, -3))  # any bytes but zeros, which libjpeg itself fills in, and markers
_SECTOR = 512
_KEPT_ZEROS = 4  # of those at a file's end; the compressed data may end in a few of its own
_INCOMPLETE = "the JPEG data stops before the picture is complete"


class Scan(NamedTuple):
    tables: bytes  # the segments between the previous scan and this one
    header: bytes
    intervals: list[bytes]  # the compressed data, split at its restart markers


def decode(data: bytes, layout: jpeg.Layout) -> np.ndarray:
    """Decode a JPEG to BGR, as stored.

    Raises:
        ValueError: part of the picture is missing or garbled.
    """
    try:
        return _decode_strictly(data, layout)
    except ValueError:
        scans = _scans(data, layout)
    head = _head(data, layout)
    repaired = _assemble(head, scans)
    try:
        return _decode_strictly(repaired, layout)
    except ValueError as error:
        complaint = str(error)
    surplus = _SURPLUS.search(complaint)
    odd_sampling = "subsampling" in complaint  # factors that only simplejpeg has no name for
    if not (surplus or odd_sampling):
        raise ValueError(complaint)

    in_one_piece = layout.process in _SEQUENTIAL and len(scans) == 1 and len(scans[0].intervals) == 1
    if surplus and in_one_piece and int(surplus[1]) > huffman.READ_AHEAD:
        if huffman.is_garbled(repaired, scans[0].intervals[0], int(surplus[1])):
            raise ValueError(complaint)
    elif _has_hole(scans):
        raise ValueError("the JPEG data has a hole")

    by_pillow = odd_sampling or _is_cmyk(layout)
    with_filler = zlib.crc32(_decode_leniently(_assemble(head, scans, _FILLER), by_pillow).data)
    pixels = _decode_leniently(repaired, by_pillow)
    if zlib.crc32(pixels.data) != with_filler:
        raise ValueError(_INCOMPLETE)
    return pixels


def _decode_strictly(data: bytes, layout: jpeg.Layout) -> np.ndarray:
    import simplejpeg  # the same libjpeg-turbo as in OpenCV, but its warnings are raised, not printed

    if not _is_cmyk(layout):
        return simplejpeg.decode_jpeg(data, "BGR")
    simplejpeg.decode_jpeg(data, "CMYK")  # only as a check
    return _decode_leniently(data, by_pillow=True)


def _decode_leniently(data: bytes, by_pillow: bool) -> np.ndarray:
    import simplejpeg

    if by_pillow:
        return pillow.samples(pillow.open_image("JPEG", io.BytesIO(data)))
    return simplejpeg.decode_jpeg(data, "BGR", strict=False)


def _is_cmyk(layout: jpeg.Layout) -> bool:
    return len(layout.components[::3]) == 4


def _head(data: bytes, layout: jpeg.Layout) -> bytes:
    """What precedes the first scan's header, without stray bytes and metadata."""
    parts = [data[:2]]
    for marker, start, end in layout.segments[:-1]:
        segment = data[start:end]
        if marker == jpeg.JFIF and segment.startswith(b"JFIF\0", 4) and len(segment) > 9:
            parts.append(segment[:9] + b"\1" + segment[10:])  # the only major version that libjpeg knows
        elif marker <= jpeg.JFIF or marker == jpeg.ADOBE:
            parts.append(segment)
    return b"".join(parts)


def _scans(data: bytes, layout: jpeg.Layout) -> list[Scan]:
    """The scans that make up the picture. Whatever follows them is ignored, and no end marker is needed."""
    _, at, _ = layout.segments[-1]
    if layout.process >= _FIRST_ARITHMETIC and data.find(jpeg.END, at) < 0:
        raise ValueError(_INCOMPLETE)  # any part of an arithmetic code is a valid one
    unfinished = {(component, coefficient) for component in layout.components[::3] for coefficient in range(64)}
    scans: list[Scan] = []
    tables: list[bytes] = []
    while unfinished:
        found = _MARKER.search(data, at)
        if found is None:
            raise ValueError(_INCOMPLETE)
        if found[0] == jpeg.END:
            break
        marker = found[0][1]
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2], "big")
        segment = data[found.start() : at]
        if at > len(data):
            raise ValueError(_INCOMPLETE)
        if marker == jpeg.SCAN:
            if layout.process in _SEQUENTIAL:
                segment = segment[:-3] + jpeg.WHOLE_BLOCKS  # some phones write zeros there
            intervals, at = _intervals(data, at)
            scans.append(Scan(b"".join(tables), segment, intervals))
            tables = []
            unfinished.difference_update(_finished_by(segment, layout))
        elif marker in _TABLES:
            tables.append(segment)
        elif marker < jpeg.JFIF:  # the others are metadata
            raise ValueError(f"the JPEG data is interrupted by marker {marker:#x}")

    # A broken download is filled up with zeros, which would pass for compressed data.
    last = scans[-1].intervals
    last[-1] = last[-1][: len(last[-1].rstrip(b"\0")) + _KEPT_ZEROS]
    return scans


def _intervals(data: bytes, start: int) -> tuple[list[bytes], int]:
    """A scan's data and where it ends, which is at the first marker other than the restart marker that is due."""
    intervals: list[bytes] = []
    while True:
        found = _MARKER.search(data, start)
        end = found.start() if found else len(data)
        due = _restart_marker(len(intervals))
        intervals.append(data[start:end].rstrip(b"\xff"))
        if not data.startswith(due, end):
            return intervals, end
        start = end + len(due)


def _restart_marker(interval: int) -> bytes:
    """The marker that follows a scan's interval of this number."""
    return bytes([0xFF, _FIRST_RESTART + interval % 8])


def _finished_by(scan_header: bytes, layout: jpeg.Layout) -> Iterator[tuple[int, int]]:
    """The components and coefficients whose last bit is in a scan."""
    progressive = layout.process & 3 == jpeg.PROGRESSIVE & 3  # with Huffman or arithmetic codes
    first, last, bits = scan_header[-3:] if progressive else jpeg.WHOLE_BLOCKS
    if bits & 0x0F == 0:
        for component in scan_header[5:-3:2]:
            for coefficient in range(first, last + 1):
                yield component, coefficient


def _assemble(head: bytes, scans: list[Scan], filler: bytes = b"") -> bytes:
    """A JPEG file. A filler follows each interval, and also stands in for one more interval after each scan."""
    parts = [head]
    for scan in scans:
        parts += [scan.tables, scan.header]
        for number, interval in enumerate(scan.intervals):
            parts += [interval, filler, _restart_marker(number)]
        if filler:
            parts.append(filler)
        else:
            parts.pop()
    parts.append(jpeg.END)
    return b"".join(parts)


def _has_hole(scans: list[Scan]) -> bool:
    """Whether the data holds a sector of zeros, as a broken download or disk leaves."""
    for scan in scans:
        last_coefficient = scan.header[-2]
        if last_coefficient == 0:  # a scan of the blocks' averages has zeros wherever the picture is flat
            continue
        if any(bytes(_SECTOR) in interval for interval in scan.intervals):
            return True
    return False
