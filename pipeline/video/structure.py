"""Whether a file is whole by its container's own structure.

FFmpeg reports the end of a cut file as any other end, and skips what it cannot parse without an error.
"""

import os
from collections import Counter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pipeline.video import transport

_FLV_TAG_TYPES = (8, 9, 18)  # sound, video and metadata
_FLV_TAG_OVERHEAD = 15  # a header before the content, and the tag's length after it
_EBML_MAX_HEAD = 12  # an identifier of up to 4 bytes, and a length of up to 8
_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675
_BLOCK_GROUP = 0xA0
_BLOCKS = (0xA3, 0xA1)  # SimpleBlock and Block
_BLOCK_HEAD_BYTES = 4
# What else a Matroska file holds, at the top, in a cluster and in a block group.
_OTHER_ELEMENTS = (
    *(0x1A45DFA3, 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xAF, 0xEC, 0xBF),
    *(0xA2, 0x75A1, 0x9B, 0xFA, 0xFB, 0xFD, 0xA4, 0x75A2, 0x8E, 0xC8),
)


class _Element(NamedTuple):
    """A part of a Matroska file."""

    identifier: int
    start: int  # of its content
    length: int | None  # None if it was written as a stream, as by a browser


def is_truncated(path: str, format_name: str) -> bool:
    """Whether a file is shorter than it declares. False where the format declares no length."""
    checks = {
        "mov": _mp4_is_truncated,
        "matroska": _matroska_is_truncated,
        "avi": _avi_is_truncated,
        "flv": _flv_is_truncated,
        "mpegts": transport.is_truncated,
    }
    if format_name not in checks:
        return False
    with Path(path).open("rb") as file:
        return checks[format_name](file, os.fstat(file.fileno()).st_size)


def matroska_is_damaged(path: str, packet_count: int) -> bool:
    """Whether the chain of a Matroska file's elements breaks, or no track has as many blocks as FFmpeg gave packets."""
    block_counts: Counter[bytes] = Counter()  # by the track's number
    with Path(path).open("rb") as file:
        end = os.fstat(file.fileno()).st_size
        offset = 0
        while offset < end:
            element = _read_element(file, offset)
            offset = element.start
            if element.identifier == _SEGMENT and element.length is not None:
                end = min(end, element.start + element.length)
            if element.identifier in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):
                continue  # with their children
            if element.length is None or element.identifier not in _BLOCKS + _OTHER_ELEMENTS:
                return True
            if element.identifier in _BLOCKS and element.length > _BLOCK_HEAD_BYTES:
                block_counts[_read(file, element.start, 1)] += 1
            offset += element.length
    return packet_count not in block_counts.values()


def flv_is_damaged(path: str) -> bool:
    """Whether the chain of an FLV file's tags breaks."""
    with Path(path).open("rb") as file:
        return _follow_flv_tags(file, os.fstat(file.fileno()).st_size) is None


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _mp4_is_truncated(file: BinaryIO, size: int) -> bool:
    offset = 0
    kind = b""
    while offset + 8 <= size:
        head = _read(file, offset, 16)
        kind = head[4:8]
        length = int.from_bytes(head[:4], "big")
        if length == 1:
            length = int.from_bytes(head[8:], "big")
        if length < 8:  # 0 means "to the end of the file"
            return False
        offset += length
    # Cameras append trailers that are not boxes, so only the boxes that hold the video count.
    return kind == b"moof" or (offset > size and kind in (b"mdat", b"moov"))


def _read_element(file: BinaryIO, offset: int) -> _Element:
    """Read an element's head. The leading zero bits of its identifier, and of its length, give their widths."""
    head = _read(file, offset, _EBML_MAX_HEAD).ljust(_EBML_MAX_HEAD, b"\0")
    identifier_width = 9 - head[0].bit_length()
    identifier = int.from_bytes(head[:identifier_width], "big")
    length_width = 9 - head[identifier_width].bit_length()
    head_width = identifier_width + length_width
    unknown = (1 << 7 * length_width) - 1
    length = int.from_bytes(head[identifier_width:head_width], "big") & unknown
    return _Element(identifier, offset + head_width, None if length == unknown else length)


def _matroska_is_truncated(file: BinaryIO, size: int) -> bool:
    offset = 0
    for _ in ("header", "segment"):
        element = _read_element(file, offset)
        if element.length is None:
            return False
        offset = element.start + element.length
    return offset > size


def _follow_flv_tags(file: BinaryIO, size: int) -> int | None:
    """Where the last tag ends, or None at something that is no tag."""
    offset = int.from_bytes(_read(file, 5, 4), "big") + 4
    while offset < size:
        head = _read(file, offset, 4)
        if head[0] & 0x1F not in _FLV_TAG_TYPES:
            return None
        offset += _FLV_TAG_OVERHEAD + int.from_bytes(head[1:], "big")
    return offset


def _flv_is_truncated(file: BinaryIO, size: int) -> bool:
    return (_follow_flv_tags(file, size) or 0) > size


def _avi_is_truncated(file: BinaryIO, size: int) -> bool:
    offset = 0
    while True:
        head = _read(file, offset, 8)
        length = int.from_bytes(head[4:], "little")
        if not head.startswith(b"RIFF") or length in (0, 0xFFFFFFFF):  # the end, or written to a pipe
            return False
        if offset + 8 + length > size:
            return True
        offset += 8 + length + length % 2
