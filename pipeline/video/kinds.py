"""Which sources are video: by name where that settles it, and otherwise by content."""

import enum
import functools
import os
import re
import stat
from contextlib import suppress

from pipeline.video.urls import is_live

SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"),
    *(".mxf", ".ogv", ".ts", ".webm", ".wmv", ".264", ".265", ".h264", ".h265", ".hevc"),
    *(".dav", ".dv", ".f4v", ".ivf", ".m2v", ".mjpeg", ".mjpg", ".vob", ".y4m"),
)
# Files that come by the thousand, or whose container could also hold video, are not looked into.
_NEVER_VIDEO = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".dib", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"),
    *(".heic", ".heif", ".hif", ".dng", ".cr2", ".cr3", ".nef", ".arw"),
    *(".txt", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".yml", ".npy", ".npz", ".cache"),
    *(".m4a", ".m4b", ".mka", ".oga", ".opus", ".wma", ".mp3", ".wav", ".flac", ".aac"),
)
_LONGEST_SUFFIX = max(map(len, SUFFIXES + _NEVER_VIDEO))

_HEAD_BYTES = 1024
_VIDEO_SIGNATURE = re.compile(
    rb"""
      .{4}ftyp(?!avi[fs]|he[iv][cxms]|mif[12]|msf1|crx) | .{4}(moov|mdat|wide)  # MP4 and MOV, but not HEIF or CR3
    | \x1a\x45\xdf\xa3                                                         # Matroska and WebM
    | RIFF.{4}AVI
    | (G.{187}){5} | (.{4}G.{187}){5} | (G.{203}){5}                           # transport streams
    | \0\0\x01[\xba\xb3\xb0]                                                   # MPEG program and elementary streams
    | \0?\0\0\x01([\x09\x27\x47\x67]|[\x40\x46]\x01)                           # raw H.264 and HEVC
    | \x30\x26\xb2\x75\x8e\x66\xcf\x11                                         # ASF
    | \x06\x0e\x2b\x34\x02\x05\x01\x01                                         # MXF
    | \x1f\x07\0[\x3f\xbf]                                                     # DV
    | FLV\x01 | OggS | DHAV | DAHUA | DKIF | YUV4MPEG2
    """,
    re.DOTALL | re.VERBOSE,
)
_JPEG_START = b"\xff\xd8\xff"
_MAX_JPEG_FRAME_BYTES = 4 << 20
_CACHED_FILES = 1 << 18  # a job asks about each of its files several times


class Kind(enum.Enum):
    OTHER = enum.auto()  # a single picture, or nothing that we read
    PAGES = enum.auto()  # an animation or a TIFF with pages, which Pillow reads
    FILE = enum.auto()  # a video file, which FFmpeg reads
    LIVE = enum.auto()  # a stream or a webcam


def is_video(source: str) -> bool:
    """Whether this is a video file, an animation, a TIFF with pages, a stream or a webcam.

    It never blocks, and makes no system call for a JPEG's name or a video's.
    """
    if source.endswith(".jpg") and "://" not in source:  # by far the most usual case
        return False
    return kind_of(source) is not Kind.OTHER


def needs_pyav(source: str) -> bool:
    """Whether reading this source takes FFmpeg."""
    return kind_of(source) in (Kind.FILE, Kind.LIVE)


def kind_of(source: str) -> Kind:
    if is_live(source):
        return Kind.LIVE
    ending = source[-_LONGEST_SUFFIX:].lower()
    if ending.endswith(_NEVER_VIDEO):
        return Kind.OTHER
    if ending.endswith(SUFFIXES):
        return Kind.FILE
    try:
        status = os.stat(source)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            return Kind.OTHER
        return _kind_by_content(source, hash((status.st_ino, status.st_size, status.st_mtime_ns)))
    except (OSError, ValueError):  # reading it as an image says what is wrong
        return Kind.OTHER


@functools.lru_cache(_CACHED_FILES)
def _kind_by_content(path: str, _version: int) -> Kind:
    """`_version` is part of the cache's key, so that a file that has changed is looked into again."""
    from pipeline.images.pages import holds_pages

    with open(path, "rb") as file:  # noqa: PTH123
        head = file.read(_HEAD_BYTES)
        if head.startswith(_JPEG_START):
            return Kind.FILE if _is_motion_jpeg(head + file.read(_MAX_JPEG_FRAME_BYTES)) else Kind.OTHER
        if _VIDEO_SIGNATURE.match(head):
            return Kind.OTHER if _is_sound_only(path) else Kind.FILE
        file.seek(0)
        return Kind.PAGES if holds_pages(file) else Kind.OTHER


def _is_motion_jpeg(data: bytes) -> bool:
    """Whether a JPEG is followed by one with the same header. A photo declares its further pictures (MPF, or XMP)."""
    second = re.search(rb"\xff\xd9\0*" + re.escape(data[:12]), data)
    if second is None:
        return False
    first = data[: second.start()]
    return b"MPF\0" not in first and b"http://ns.adobe.com/xap/" not in first


def _is_sound_only(path: str) -> bool:
    """MP4, Matroska, Ogg and others hold music too. Without PyAV they pass for video, whose reading asks for it."""
    with suppress(ImportError):
        from pipeline.video.opening import lacks_video

        return lacks_video(path)
    return False
