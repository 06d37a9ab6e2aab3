"""One open video: its packets, its frames on the CPU, their numbers and times, and what is wrong with it."""

import ssl
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from threading import Event

import av
from av.container import InputContainer

from pipeline.concurrency import cores
from pipeline.errors import ImageError
from pipeline.video import is_live, is_webcam
from pipeline.video.truncation import is_truncated, last_is_partial, may_end_inside_a_frame

OPEN_TIMEOUT, READ_TIMEOUT = 10.0, 5.0  # seconds, for streams and webcams
MAX_PIXELS = 8192 * 8192
MAX_GROUP = 1000  # frames after a keyframe that are kept to check the end of a transport stream
TRUNCATED = "the video is cut short: the frames after this point are missing"
DAMAGED = "the video is damaged: some frames are missing or partly wrong"

# FFmpeg goes by content, not by suffix. None of these formats can name another file or an address.
_FILE_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,mxf,ogg,h264,hevc,m4v,mjpeg,ivf,dhav,gif"
_NETWORK_PROTOCOLS = "tcp,udp,tls,rtp,srtp,http,https,httpproxy,crypto,rtmp,rtmps,srt"


def _open(source: str) -> InputContainer:
    timeout = (OPEN_TIMEOUT, READ_TIMEOUT)
    if is_webcam(source):
        device = "/dev/video" + source.removeprefix("/dev/video")
        return av.open(device, format="v4l2", timeout=timeout)
    if is_live(source):
        scheme, rest = source.split("://", 1)
        options = {
            "protocol_whitelist": _NETWORK_PROTOCOLS,
            "rtsp_flags": "prefer_tcp",  # UDP loses packets, and so smears frames
            "analyzeduration": "1000000",
            "tls_verify": "1",
        }
        if authorities := ssl.get_default_verify_paths().cafile:  # PyAV's wheel looks where its build machine has them
            options["ca_file"] = authorities
        url = f"{scheme.lower()}://{rest}"
        return av.open(url, container_options=options, timeout=timeout, metadata_errors="replace")
    options = {"protocol_whitelist": "file", "format_whitelist": _FILE_FORMATS}
    return av.open(f"file:{source}", container_options=options, metadata_errors="replace")


def _reason(error: Exception) -> str:
    """An error's own text would quote the URL, password included."""
    if isinstance(error, av.error.ExitError):
        return "no answer in time"
    return getattr(error, "strerror", None) or type(error).__name__


class Video:
    """Raises ImageError if the source cannot be opened. Later faults end the frames and are left in `fault`."""

    def __init__(self, source: str, stop: Event | None = None) -> None:
        self.source, self._stop = source, stop or Event()
        try:
            self._container = _open(source)
        except (av.FFmpegError, OSError, ValueError) as error:
            if is_live(source) or isinstance(error, OSError):
                raise ImageError(f"cannot open the video: {_reason(error)}") from None
            raise ImageError("not a video, or one whose index is missing, as after an interrupted recording") from None
        try:
            self.stream = self._choose_stream()
        except ImageError:
            self._container.close()
            raise
        self.fault: str | None = None
        self.count = 0  # frames placed so far
        self.reordered = False  # the stamps show that frames are stored out of order
        self.interval = 1 / float(self.stream.guessed_rate or self.stream.average_rate or 25)
        self._tick = float(self.stream.time_base or self.interval)
        self._origin: int | None = None  # the stamp that stands for the time `_base`
        self._base, self._time = 0.0, -self.interval
        self._last_dts: int | None = None
        self._stored = 0  # whole packets so far that are meant to be shown

    def _choose_stream(self) -> av.VideoStream:
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
            raise ImageError("it holds no video")
        if stream.codec_context is None:
            raise ImageError("its codec is unknown to FFmpeg")
        if stream.width * stream.height > MAX_PIXELS:
            raise ImageError(f"frames of {stream.width}x{stream.height} are over the limit of {MAX_PIXELS:,} pixels")
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        return stream

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    @property
    def is_finite(self) -> bool:
        """Whether it has a known end, as a recording on a web server has."""
        return not is_live(self.source) or bool(self._container.duration) or (self._container.size or 0) > 0

    def packets(self) -> Iterator[av.Packet]:
        """The packets from the first keyframe on. `fault` tells of a truncation once they end."""
        name = self._container.format.name
        previous, started, cut, held = None, False, False, None
        group: deque[bytes] = deque(maxlen=MAX_GROUP)
        try:
            local = not is_live(self.source) and Path(self.source).is_file()
            cut = local and is_truncated(self.source, name)
            # A transport stream does not state how long a frame is, so its last one may be partial unflagged.
            doubtful = local and name == "mpegts" and (cut or may_end_inside_a_frame(self.source, self.stream.id))
            for index, packet in enumerate(self._container.demux(self.stream)):
                if self._stop.is_set():
                    return
                started = started or packet.is_keyframe
                if not packet.size or not started:
                    continue
                if held is not None:
                    yield self._note(held)
                    held = None
                if name == "avi":  # it stores no presentation times, and FFmpeg's guesses are out of order
                    packet.pts = packet.dts
                elif name in ("h264", "hevc"):
                    packet.pts = round(index * self.interval / self._tick)
                if packet.pts is not None:
                    self.reordered |= previous is not None and packet.pts < previous
                    previous = packet.pts
                if doubtful:
                    if packet.is_keyframe:
                        group.clear()
                    group.append(bytes(packet))
                # The flag marks a short read at the end, but elsewhere also the harmless seam of two joined files.
                if packet.is_corrupt or doubtful:
                    held = packet
                else:
                    yield self._note(packet)
            if held is not None:
                decoder = self.stream.codec_context.name
                cut = cut or held.is_corrupt or (len(group) < MAX_GROUP and last_is_partial(decoder, group))
                if not cut:
                    yield self._note(held)
        except (av.FFmpegError, OSError) as error:
            self.fault = f"cannot read further: {_reason(error)}"
        if cut:
            self.fault = TRUNCATED

    def _note(self, packet: av.Packet) -> av.Packet:
        self._last_dts = packet.dts
        self._stored += not packet.is_discard
        return packet

    def place(self, pts: int | None) -> tuple[int, float] | None:
        """The number and time of the next frame shown. None for one that follows frames lost to a truncation."""
        time = self._time + self.interval
        if pts is not None:
            if self._origin is None or self._base + (pts - self._origin) * self._tick < self._time - 1e-9:
                self._origin, self._base = pts, time  # the start, or a clock that restarts, as in joined files
            time = self._base + (pts - self._origin) * self._tick
            if self.fault == TRUNCATED and self._may_follow_a_gap(pts, time):
                return None
        self._time = time
        self.count += 1
        return self.count - 1, round(time, 6)

    def _may_follow_a_gap(self, pts: int, time: float) -> bool:
        """B-frames are stored after a frame that they precede, so a cut can take them and leave that one."""
        if not self.reordered:  # the stamps cannot tell
            return self.count >= self._stored - self.stream.codec_context.reorder_depth
        return self._last_dts is not None and pts > self._last_dts and time - self._time > 1.5 * self.interval

    def frames(self) -> Iterator[tuple[int, float, av.VideoFrame]]:
        """Decode on the CPU: each frame with its number and time."""
        codec = self.stream.codec_context
        # Threads that work on whole frames add a frame of delay each.
        codec.thread_type, codec.thread_count = "AUTO" if self.is_finite else "SLICE", min(4, cores())
        stamps: deque[int | None] = deque(maxlen=64)
        for packet in chain(self.packets(), [None]):
            if packet is not None and not packet.is_discard:
                stamps.append(packet.pts)
            try:
                decoded = codec.decode(packet)
            except av.FFmpegError:
                self.fault = self.fault or DAMAGED
                continue
            for frame in decoded:
                # Where B-frames are stamped in stored order, the n-th frame shown takes the n-th stamp.
                stamp = stamps.popleft() if stamps else None
                pts = stamp if codec.has_b_frames and not self.reordered else frame.pts
                if frame.is_corrupt:
                    if packet is None:
                        self.fault = TRUNCATED
                        return
                    self.fault = self.fault or DAMAGED
                if at := self.place(pts):
                    yield *at, frame
