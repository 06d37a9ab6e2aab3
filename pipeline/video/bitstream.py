"""A video's packets in the form that NVDEC takes, and the reasons why it cannot take some. This needs no GPU."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import av
from av.bitstream import BitStreamFilterContext

from pipeline.video.container import Video


class NvdecFormat(NamedTuple):
    nvidia_name: str
    packet_filter: str | None  # gives NVDEC its form of packets
    sequence_header: re.Pattern[bytes]  # the part of a keyframe that sets size and colour


# By FFmpeg's name.
CODECS = {
    "h264": NvdecFormat("H264", "h264_mp4toannexb", re.compile(rb"\0\0\x01[\x27\x47\x67].*?\0\0[\0\x01]", re.S)),
    "hevc": NvdecFormat("HEVC", "hevc_mp4toannexb", re.compile(rb"\0\0\x01\x42\x01.*?\0\0[\0\x01]", re.S)),
    "vp9": NvdecFormat("VP9", None, re.compile(rb"\x49\x83\x42.{4}", re.S)),
    "av1": NvdecFormat("AV1", None, re.compile(rb"\A(?:\x12\0)?\x0a.{12}", re.S)),
}
SAMPLE_BYTES = {"yuv420p": 1, "yuvj420p": 1, "yuv420p10le": 2}
_START_CODES = (b"\0\0\x01", b"\0\0\0\x01")
# The units with which decoding can begin anew: each kind of parameter set, and an IDR picture.
_FRESH_START_UNITS = {
    "H264": (rb"[\x27\x47\x67]", rb"[\x28\x48\x68]", rb"[\x25\x45\x65]"),
    "HEVC": (rb"\x40\x01", rb"\x42\x01", rb"\x44\x01", rb"[\x26\x28]\x01"),
}


class UnsupportedError(Exception):
    """Why NVDEC cannot take this video, or the rest of it."""


class NeverSupportedError(UnsupportedError):
    """A cause that will not pass, so that it is no use to try again at a later keyframe."""


def _decode_alone(codec: Any, packet: av.Packet) -> av.VideoFrame:
    try:
        return [*codec.decode(packet), *codec.decode(None)][0]
    except (av.FFmpegError, IndexError):
        raise UnsupportedError("a keyframe does not decode on its own") from None


def _picture_format(decoder_name: str, keyframe: av.Packet, with_order: bool) -> tuple[object, ...]:
    """All that has to stay the same throughout a video. `with_order` includes whether frames are reordered."""
    codec: Any = av.CodecContext.create(decoder_name, "r")
    frame = _decode_alone(codec, keyframe)
    shape = (frame.width, frame.height, codec.sample_aspect_ratio, frame.interlaced_frame)
    return *shape, frame.format.name, frame.colorspace, frame.color_range, with_order and codec.has_b_frames


def copy_of(packet: av.Packet, prefix: bytes = b"") -> av.Packet:
    """A packet with the same content, times and side data, after `prefix`."""
    copy = av.Packet(prefix + bytes(packet))
    copy.pts = packet.pts
    copy.dts = packet.dts
    copy.is_keyframe = packet.is_keyframe
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    return copy


def has_no_delay(video: Video) -> bool:
    """Whether it is a camera each of whose packets holds the next frame to show, which NVDEC can then give at once."""
    codec = video.stream.codec_context
    shows_every_picture = codec.codec.canonical_name in ("h264", "hevc")
    return video.is_camera and shows_every_picture and not codec.has_b_frames


class Bitstream:
    """A video's packets as NVDEC takes them, and its first frame from the CPU, which says what to expect.

    `packets` are the video's from a keyframe on, if the caller reads them itself.
    """

    def __init__(self, video: Video, packets: Iterator[av.Packet] | None = None) -> None:
        self._stream = video.stream
        self._is_camera = video.is_camera
        self._packets = packets or video.packets()
        name = video.stream.codec_context.codec.canonical_name
        if name not in CODECS:
            raise NeverSupportedError(f"the codec is {name}")
        self._codec = CODECS[name]
        self.codec = self._codec.nvidia_name
        first_packet = next(self._packets, None)
        if first_packet is None:
            raise UnsupportedError("it has no keyframe")
        self._first_packet = first_packet

        shown = av.Packet(bytes(first_packet))  # without the flag by which an edit list hides it
        frame = _decode_alone(video.stream.codec_context, shown)
        if frame.format.name not in SAMPLE_BYTES:
            raise NeverSupportedError(f"the pixel format is {frame.format.name}")
        if frame.interlaced_frame:
            raise NeverSupportedError("it is interlaced")
        if frame.width % 2 or frame.height % 2:
            raise NeverSupportedError("its width or height is odd")
        if frame.is_corrupt:
            raise UnsupportedError("its first frame is damaged")
        self.first_frame = frame
        self.no_delay = has_no_delay(video)

    def _converted(self) -> Iterator[av.Packet]:
        first = self._first_packet
        if not self._codec.packet_filter:
            return chain([first], self._packets)
        headers = self._stream.codec_context.extradata or b""
        if self._is_camera and headers.startswith(_START_CODES):
            # The filter would change nothing. Some cameras send their headers only while connecting.
            if not self._codec.sequence_header.search(memoryview(first)[:4096]):
                first = copy_of(first, headers)
            return chain([first], self._packets)
        packet_filter = BitStreamFilterContext(self._codec.packet_filter, self._stream)
        return chain.from_iterable(map(packet_filter.filter, chain([first], self._packets)))

    def __iter__(self) -> Iterator[av.Packet]:
        first_keyframe = None
        header = None
        earliest_pts = None  # holds until the second keyframe
        for packet in self._converted():
            if not self.no_delay and (packet.pts is None or (earliest_pts is not None and packet.pts < earliest_pts)):
                if self._is_camera and packet.pts is not None and not packet.is_keyframe:
                    continue  # it needs frames from before the camera was joined
                raise UnsupportedError("frames lack a time, or come before the first keyframe")
            if packet.is_keyframe:
                earliest_pts = None
                if first_keyframe is None:
                    first_keyframe = packet
                    earliest_pts = packet.pts
                found = self._codec.sequence_header.search(memoryview(packet)[:4096])
                if found and found[0] != header:
                    if header is not None:
                        self._check_same_format(packet, first_keyframe)
                    header = found[0]
            yield packet

    def starts_afresh(self, packet: av.Packet) -> bool:
        """Whether another decoder can take over at this packet. After other keyframes, frames may refer back."""
        if not packet.is_keyframe or self.codec not in _FRESH_START_UNITS:
            return False
        head = memoryview(packet)[:4096]
        return all(re.search(rb"\0\0\x01" + unit, head) for unit in _FRESH_START_UNITS[self.codec])

    def _check_same_format(self, keyframe: av.Packet, first_keyframe: av.Packet) -> None:
        """NVIDIA's decoder would silently scale a new size to the old one."""
        name = self._stream.codec_context.name
        if _picture_format(name, keyframe, self.no_delay) != _picture_format(name, first_keyframe, self.no_delay):
            raise UnsupportedError("its size or format changes midway")
