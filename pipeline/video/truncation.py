"""Whether a file is shorter than its own structure says. FFmpeg reports the end of a cut file as any other end."""

import os
from collections.abc import Iterable
from typing import BinaryIO

import av


def is_truncated(path: str, container: str) -> bool:
    """`container` is FFmpeg's name for the format. False where the format declares no length."""
    check = {"mov": _mp4, "matroska": _matroska, "avi": _avi, "mpegts": _transport}.get(container.split(",")[0])
    if check is None:
        return False
    with open(path, "rb") as file:  # noqa: PTH123
        return check(file, os.fstat(file.fileno()).st_size)


def may_end_inside_a_frame(path: str, pid: int) -> bool:
    """Whether a transport stream's last packet of video is full. One that ends a frame nearly always has padding."""
    with open(path, "rb") as file:  # noqa: PTH123
        tail = _read(file, max(0, os.fstat(file.fileno()).st_size - (1 << 16)), 1 << 16)
    step = 188 if set(tail[-188::-188]) == {0x47} else 192
    for at in range(len(tail) - 188, -1, -step):
        if tail[at] == 0x47 and int.from_bytes(tail[at + 1 : at + 3], "big") & 0x1FFF == pid:
            return not (tail[at + 3] & 0x20 and (tail[at + 4] < 2 or tail[at + 4 + min(tail[at + 4], 183)] == 0xFF))
    return False


def last_is_partial(decoder: str, packets: Iterable[bytes]) -> bool:
    """Decode strictly, from a keyframe on. With threads, or without `explode`, FFmpeg may hide the error."""
    codec = av.CodecContext.create(decoder, "r")
    codec.thread_count, codec.options = 1, {"err_detect": "explode"}
    failed = False
    for packet in packets:
        try:
            codec.decode(av.Packet(packet))  # type: ignore[attr-defined]
            failed = False
        except av.FFmpegError:
            failed = True
    return failed


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def _mp4(file: BinaryIO, size: int) -> bool:
    at, kind = 0, b""
    while at + 8 <= size:
        head = _read(file, at, 16)
        length, kind = int.from_bytes(head[:4], "big"), head[4:8]
        length = int.from_bytes(head[8:], "big") if length == 1 else length
        if length < 8:  # 0 means "to the end of the file"
            return False
        at += length
    # Cameras append trailers that are not boxes, so only the boxes that hold the video count.
    return kind == b"moof" or (at > size and kind in (b"mdat", b"moov"))


def _matroska(file: BinaryIO, size: int) -> bool:
    at = 0
    for _ in ("header", "segment"):  # each has an identifier of 4 bytes, then a length that states its own width
        head = _read(file, at + 4, 8)
        width = 9 - head[0].bit_length() if head else 0
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[:width], "big") & unknown
        if length == unknown:  # written as a stream, as by a browser
            return False
        at += 4 + width + length
    return at > size


def _avi(file: BinaryIO, size: int) -> bool:
    at = 0
    while (head := _read(file, at, 8))[:4] == b"RIFF":
        length = int.from_bytes(head[4:], "little")
        if length in (0, 0xFFFFFFFF):  # written to a pipe
            return False
        if at + 8 + length > size:
            return True
        at += 8 + length + length % 2
    return False


def _transport(file: BinaryIO, size: int) -> bool:
    """Whole packets end the file: 188 bytes from a sync byte, in some variants with 4 before or 16 after them."""
    tail = _read(file, max(0, size - 1024), 1024)
    layouts = ((188, 188), (188, 192), (204, 204))
    return not any(set(tail[-last::-step]) == {0x47} for last, step in layouts)
