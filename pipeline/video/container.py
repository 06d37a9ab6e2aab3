"""One open video: its packets, its frames on the CPU, and what is wrong with it."""

import errno
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from threading import Event
from typing import NamedTuple

import av

from pipeline.concurrency import cores
from pipeline.errors import ImageError
from pipeline.video import structure, transport
from pipeline.video.damage import PacketCheck, SkipCheck
from pipeline.video.opening import PLAYLIST_FORMATS, describe, open_container, video_stream
from pipeline.video.timeline import Position, Timeline
from pipeline.video.urls import is_live

MAX_PIXELS = 8192 * 8192
MAX_PIXEL_ASPECT = 10.0  # beyond it, the tag is taken for a mistake
TRUNCATED = "the video is cut short: the frames after this point are missing"
DAMAGED = "the video is damaged: some frames are missing or partly wrong"

_JPEG_FORMATS = ("mjpeg", "mpjpeg", "jpeg_pipe")
_FORMATS_WITH_PIXEL_ASPECT = ("mov", "matroska", "avi", "mxf", "asf", "ogg", "flv", "yuv4mpegpipe")


class DecodedFrame(NamedTuple):
    position: Position
    frame: av.VideoFrame
    pixel_aspect: float  # a stored pixel's width over its height


class Video:
    """Raises ImageError if the source cannot be opened. What goes wrong later is left in `fault`."""

    def __init__(self, source: str, stop: Event | None = None, among_many: bool = False) -> None:
        self.source = source
        self.fault: str | None = None
        self._stop = stop or Event()
        self._packet_count = 0  # with those before the first keyframe
        self._is_file = not is_live(source)
        self._container = open_container(source, among_many)
        try:
            self.stream = self._choose_stream()
        except ImageError:
            self._container.close()
            raise
        self.format_name = self._container.format.name.split(",")[0]
        self.is_playlist = self.format_name in PLAYLIST_FORMATS
        self.timeline = Timeline(self.stream)
        self.is_camera = not self.has_known_end and not self.is_unsized_download  # it is certainly live

    def _choose_stream(self) -> av.VideoStream:
        stream = video_stream(self._container)
        if stream is None:
            raise ImageError("it holds no video")
        codec = stream.codec_context
        if codec is None:
            raise ImageError("its codec is unknown to FFmpeg")
        if codec.width * codec.height > MAX_PIXELS:
            raise ImageError(f"frames of {codec.width}x{codec.height} are over the limit of {MAX_PIXELS:,} pixels")
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        return stream

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    @property
    def has_known_end(self) -> bool:
        """Whether it is a file, or a recording on a server that gives its size or duration."""
        if self._is_file:
            return True
        if not self.is_playlist and (self._container.size or 0) > 0:
            return True
        if self.format_name == "mov" and not self.stream.frames:  # the duration is only that of the first fragments
            return False
        return bool(self._container.duration)

    @property
    def is_unsized_download(self) -> bool:
        """Whether it is one answer of a web server without a length, which may be a recording or a live stream."""
        if self._is_file or self.is_playlist or self.format_name == "mpjpeg":
            return False
        return self.source.lower().startswith("http") and (self._container.size or 0) <= 0

    def pixel_aspect(self) -> float:
        """A stored pixel's width over its height: the container's value, or else that of the latest decoded frames."""
        ratio = self.stream.sample_aspect_ratio
        if self.format_name not in _FORMATS_WITH_PIXEL_ASPECT or not ratio:
            ratio = self.stream.codec_context.sample_aspect_ratio or ratio
        if not ratio or not 1 / MAX_PIXEL_ASPECT <= float(ratio) <= MAX_PIXEL_ASPECT:
            return 1.0
        return float(ratio)

    def packets(self) -> Iterator[av.Packet]:
        """The packets from the first keyframe on, without a last one that is partial. They set `fault` as they end."""
        check = PacketCheck(self.stream, self.format_name, self.timeline.interval, self._is_file)
        # A packet waits for the next only if it may turn out to be the partial last one, since that delays a stream.
        holds_all = self.format_name == "mpegts" and (self._is_file or self.is_unsized_download)
        held = None
        for packet in self._demux(check):
            if held is not None:
                yield self._pass_on(held, check)
                held = None
            if holds_all or self._looks_partial(packet):
                held = packet
            else:
                yield self._pass_on(packet, check)
        if self._stop.is_set():
            return

        try:
            truncated, damaged = self._inspect_ending(held, check)
        except OSError as error:
            self.fault = f"cannot read further: {describe(error)}"
            return
        if truncated:
            self.fault = TRUNCATED
            return
        if held is not None:
            yield self._pass_on(held, check)
        check.finish()
        if damaged or check.damaged:
            self.fault = self.fault or DAMAGED

    def _demux(self, check: PacketCheck) -> Iterator[av.Packet]:
        """The container's packets from the first keyframe on, with timestamps where the format stores none."""
        started = False
        try:
            for index, packet in enumerate(self._container.demux(self.stream)):
                if self._stop.is_set():
                    return
                self._packet_count += packet.size > 0
                started = started or packet.is_keyframe
                if not started:  # as in a capture of a broadcast
                    check.damaged |= packet.is_corrupt
                if not started or not packet.size:
                    continue
                if self.format_name == "avi":  # FFmpeg's guesses are out of order
                    packet.pts = packet.dts
                elif self.format_name in ("h264", "hevc"):
                    packet.pts = round(index * self.timeline.interval / self.timeline.tick)
                elif self.format_name == "mpjpeg":  # FFmpeg flags a last part that has no Content-Length
                    packet.is_corrupt = False
                yield packet
        except (av.FFmpegError, OSError) as error:
            # A server may end an answer without a length by hanging up, which FFmpeg takes for an error.
            if not (error.errno == errno.EIO and self.is_unsized_download):
                self.fault = f"cannot read further: {describe(error)}"

    def _looks_partial(self, packet: av.Packet) -> bool:
        if self.format_name in _JPEG_FORMATS:
            return b"\xff\xd9" not in bytes(packet)[-4096:]
        return packet.is_corrupt  # after a short read

    def _pass_on(self, packet: av.Packet, check: PacketCheck) -> av.Packet:
        if not self.is_camera:  # whose damage is never reported
            check.add(packet)
        self.timeline.note_packet(packet)
        return packet

    def _inspect_ending(self, held: av.Packet | None, check: PacketCheck) -> tuple[bool, bool]:
        """Whether the video was cut short, and whether its container is damaged. For when the packets have ended."""
        truncated = held is not None and self._looks_partial(held)
        damaged = False
        may_end_inside_a_frame = True
        if self._is_file:
            truncated = truncated or structure.is_truncated(self.source, self.format_name)
            if self.format_name == "mpegts":
                findings = transport.inspect(self.source, self.stream.id, check.possible_joins, check.gaps)
                damaged = findings.damaged
                may_end_inside_a_frame = findings.may_end_inside_a_frame
            else:
                damaged = self._demuxer_skipped_data()
        elif self.is_unsized_download and self.has_known_end:
            slack = 1.0 if len(self._container.streams) == 1 else 10.0  # seconds; the sound may last longer
            truncated = truncated or self.timeline.stored_seconds < self._duration - slack
        if held is not None and may_end_inside_a_frame and not truncated:
            truncated = check.is_partial(held)
        return truncated, damaged

    def _demuxer_skipped_data(self) -> bool:
        if self.format_name == "avi":
            return self._packet_count < len(self.stream.index_entries)
        if self.format_name == "flv":
            return structure.flv_is_damaged(self.source)
        if self.format_name == "matroska":
            has_every_frame = 0 < self._duration < (self._packet_count + 0.5) * self.timeline.interval
            return not has_every_frame and structure.matroska_is_damaged(self.source, self._packet_count)
        return False

    @property
    def _duration(self) -> float:
        """In seconds, as the container declares it, or 0."""
        return (self._container.duration or 0) / av.time_base

    def place(self, pts: int | None) -> Position | None:
        """The position of the next frame shown. None for one that follows frames lost to a truncation."""
        return self.timeline.place(pts, truncated=self.fault == TRUNCATED)

    def reset_decoder(self) -> None:
        """Make the CPU's decoder ready to start from a keyframe."""
        codec = self.stream.codec_context
        if codec.is_open:
            codec.flush_buffers()
            return
        # Threads that work on whole frames add a frame of delay each.
        codec.thread_type = "AUTO" if self.has_known_end else "SLICE"
        codec.thread_count = min(4, cores())

    def frames(self, packets: Iterable[av.Packet] | None = None) -> Iterator[DecodedFrame]:
        """Decode on the CPU. `packets` are this video's, if the caller reads them itself."""
        self.reset_decoder()
        codec = self.stream.codec_context
        stored_pts: deque[int | None] = deque(maxlen=64)
        skips = SkipCheck(self.timeline.interval / self.timeline.tick)
        can_check_skips = codec.codec.canonical_name in ("h264", "hevc")  # others have packets without a frame
        pixel_aspect = None
        for packet in chain(packets or self.packets(), [None]):
            if packet is not None and not packet.is_discard:
                stored_pts.append(packet.pts)
                skips.note_packet(packet)
            try:
                decoded = codec.decode(packet)
            except av.FFmpegError:
                self.fault = self.fault or DAMAGED
                continue
            for frame in decoded:
                # Where B-frames are stamped in stored order, the n-th frame shown takes the n-th timestamp.
                pts = stored_pts.popleft() if stored_pts else None
                if self.timeline.reordered or not codec.has_b_frames:
                    pts = frame.pts
                if frame.is_corrupt:
                    if packet is None and self.fault != DAMAGED and not self.is_camera:
                        self.fault = TRUNCATED
                        return
                    self.fault = self.fault or DAMAGED
                if can_check_skips and skips.follows_skipped_frame(frame, pts):
                    self.fault = self.fault or DAMAGED
                if pixel_aspect is None or frame.key_frame:  # a broadcast changes between 4:3 and 16:9
                    pixel_aspect = self.pixel_aspect()
                position = self.place(pts)
                if position is not None:
                    yield DecodedFrame(position, frame, pixel_aspect)

    def raise_fault(self) -> None:
        """Raise ImageError if anything was wrong with the frames that have been read, or there were none."""
        if self.fault:
            raise ImageError(self.fault)
        if not self.timeline.frame_count:
            raise ImageError("the video has no frames")
