"""An H.264 MP4 of a video's frames with their detections drawn on."""

import math
import uuid
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from pipeline.errors import ImageError, PipelineError, naming
from pipeline.outputs.drawing.annotate import annotate
from pipeline.results import Detections
from pipeline.video import colour, is_live
from pipeline.video.container import Video
from pipeline.video.kinds import Kind, kind_of

MAX_FRAME_TICKS = 2**31 - 2  # the longest that FFmpeg lets an MP4 show one frame
# Ticks in a second.
FINE_TIMESCALE = 360_000  # whole for 24, 25, 30, 60, 23.976, 29.97 and 59.94 fps, and for milliseconds; 99 minutes
LIVE_TIMESCALE = 90_000  # the clock of RTP and MPEG; a frame may last 6 hours
COARSE_TIMESCALE = 1000  # a frame may last 24 days


class _Original(NamedTuple):
    """What results do not tell about their video. Zero where it is not known."""

    rate: Fraction = Fraction(25)
    frame_count: int = 0
    seconds: float = 0.0
    longest_gap: float = 0.0  # seconds; no frame is shown for longer


@dataclass
class _Run:
    """The frames of one run of a video's clock, which starts again in joined files. All in ticks."""

    first: int  # when the earliest is shown
    last: int
    last_duration: int = 0


def _survey(source: str) -> _Original:
    """Read a video file's timestamps."""
    if kind_of(source) is not Kind.FILE:
        return _Original()
    with suppress(ImageError), Video(source) as video:
        frame_count = 0
        longest_gap = 0
        runs: list[_Run] = []
        for packet in video.packets():
            if packet.pts is None or packet.is_discard:
                continue
            frame_count += 1
            if not runs or (packet.is_keyframe and packet.pts < runs[-1].last):
                runs.append(_Run(packet.pts, packet.pts))
            run = runs[-1]
            run.first = min(run.first, packet.pts)
            if packet.pts >= run.last:
                longest_gap = max(longest_gap, packet.pts - run.last, packet.duration or 0)
                run.last = packet.pts
                run.last_duration = packet.duration or 0
        tick = video.timeline.tick
        # Among B-frames, an MP4 gives the time until the next frame is decoded, which may be another frame's duration.
        longest_ending = video.timeline.interval if video.timeline.reordered else math.inf
        seconds = sum(tick * (run.last - run.first) + min(tick * run.last_duration, longest_ending) for run in runs)
        if video.fault:
            seconds = 0.0
        rate = video.stream.guessed_rate or _Original().rate
        return _Original(Fraction(rate.numerator, rate.denominator), frame_count, seconds, tick * longest_gap)
    return _Original()


class _Encoder:
    """Writes BGR pictures, one after the other, to an MP4. One that is `fragmented` plays however it is cut off."""

    def __init__(self, path: Path, first: Detections, rate: Fraction, timescale: int, fragmented: bool) -> None:
        container_options = {
            "movflags": "faststart",
            "video_track_timescale": str(timescale),
            "movie_timescale": str(timescale),  # the file's overall length would otherwise be rounded to milliseconds
        }
        # With B-frames, MP4 derives the length from decoding times, which is wrong at a variable rate.
        codec_options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        if fragmented:
            container_options["movflags"] = "frag_keyframe+empty_moov+default_base_moof"
            container_options["frag_duration"] = "500000"  # microseconds
            container_options["flush_packets"] = "1"
            codec_options["tune"] = "zerolatency"  # no frames wait inside the encoder
        self._output = av.open(f"file:{path}", "w", "mp4", container_options=container_options)
        self._stream = self._output.add_stream("libx264", rate, codec_options)
        self._tick = Fraction(1, timescale)
        self._stream.time_base = self._tick

        codec = self._stream.codec_context
        codec.width = first.width + first.width % 2
        codec.height = first.height + first.height % 2
        codec.time_base = self._tick
        codec.pix_fmt = "yuv420p"
        codec.thread_type = "SLICE" if fragmented else "AUTO"
        codec.colorspace = codec.color_primaries = codec.color_trc = colour.BT709
        codec.color_range = colour.LIMITED
        self._pixel_aspect = first.pixel_aspect
        if first.pixel_aspect != 1:
            codec.sample_aspect_ratio = Fraction(first.pixel_aspect).limit_denominator(4096)

        self._reformatter = VideoReformatter()
        self._next_pts = 0
        self._durations: dict[int | None, int] = {}  # of the frames inside the encoder, by their start
        self.has_frames = False  # in the file

    def write(self, picture: np.ndarray, pixel_aspect: float, ticks: int) -> None:
        """Add a picture of any size, to be shown for `ticks`."""
        codec = self._stream.codec_context
        picture = _resize(picture, codec.width, codec.height, pixel_aspect / self._pixel_aspect)
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(picture, format="bgr24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range="MPEG",
        )
        frame.pts = self._next_pts
        frame.time_base = self._tick
        self._durations[frame.pts] = min(ticks, MAX_FRAME_TICKS)
        self._next_pts += self._durations[frame.pts]
        self._encode(frame)

    def finish(self) -> None:
        self._encode(None)
        self._output.close()

    def abandon(self) -> None:
        with suppress(av.FFmpegError, OSError):
            self._output.close()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._output.mux(packet)
            self.has_frames = True


class _HeldFrame(NamedTuple):
    """The latest frame, whose duration is not known yet."""

    picture: np.ndarray
    pixel_aspect: float
    number: int
    start: int  # in ticks


class VideoDrawer:
    """Give `add` one video's results in order, each with its `.image`. The file at `path` appears, whole, on `close`.

    Each frame is shown from its own time until the next one's, so any rate and any stride keep the video's length.
    A stream cannot be drawn again, so its draft is a visible file that plays and stays if the process is killed.
    """

    def __init__(self, path: Path, stride: int = 1) -> None:
        self._path = path
        self._stride = stride
        self._draft: Path | None = None
        self._is_live = False
        self._original = _Original()
        self._timescale = FINE_TIMESCALE
        self._encoder: _Encoder | None = None
        self._held: _HeldFrame | None = None
        self._last_duration = 0  # in ticks

    def add(self, found: Detections) -> None:
        """Draw one frame. After an error, the drawing is over and an earlier file stays as it was."""
        if found.image is None or found.time is None or found.frame is None:
            raise ValueError("drawing a video needs results from stream(..., keep_frames=True)")
        try:
            with naming(self._path):
                if self._encoder is None:
                    self._encoder = self._start(found)
                start = round(found.time * self._timescale)
                if self._held is not None:
                    start = max(start, self._held.start + 1)
                    self._last_duration = start - self._held.start
                    self._write_held(self._encoder)
            self._held = _HeldFrame(annotate(found.image, found), found.pixel_aspect, found.frame, start)
        except Exception:  # but not a signal, after which `close` finishes a stream's drawing
            self._give_up()
            raise

    def close(self) -> None:
        """Finish the file. Without a frame, none is written."""
        if self._encoder is None or self._draft is None:
            self.discard()
            return
        try:
            with naming(self._path):
                if self._held is not None:
                    rest = round(self._original.seconds * self._timescale) - self._held.start
                    if rest > 0 and self._held.number + self._stride >= self._original.frame_count:
                        self._last_duration = rest
                    self._write_held(self._encoder)
                self._encoder.finish()
                if self._encoder.has_frames:
                    self._draft.replace(self._path)
        except BaseException:
            self._give_up()
            raise
        self.discard()

    def discard(self) -> None:
        """Leave no file, and any earlier one as it was."""
        if self._encoder is not None:
            self._encoder.abandon()
        if self._draft is not None:
            self._draft.unlink(missing_ok=True)
        self._encoder = None
        self._draft = None
        self._held = None

    def _give_up(self) -> None:
        """Like `discard`, but what has been drawn of a stream stays in its draft."""
        if self._is_live and self._encoder is not None and self._encoder.has_frames:
            self._draft = None
        self.discard()

    def _start(self, first: Detections) -> _Encoder:
        if "libx264" not in av.codecs_available:
            raise PipelineError("this PyAV cannot write H.264. Install its wheel: pip install --only-binary av -U av")
        source = first.source or ""
        self._is_live = is_live(source)
        self._original = _survey(source)
        if self._is_live:
            self._timescale = LIVE_TIMESCALE
        elif (self._original.longest_gap or 1.0) * self._stride * FINE_TIMESCALE > MAX_FRAME_TICKS:
            self._timescale = COARSE_TIMESCALE
        rate = self._original.rate / self._stride
        self._last_duration = max(1, round(self._timescale / rate))

        unique = uuid.uuid4().hex[:8]
        name = f"{self._path.stem[:50]}.unfinished-{unique}.mp4" if self._is_live else f".{unique}.part.mp4"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._draft = self._path.with_name(name)
        return _Encoder(self._draft, first, rate, self._timescale, fragmented=self._is_live)

    def _write_held(self, encoder: _Encoder) -> None:
        held = self._held
        self._held = None  # first, so that it is not written twice if a signal interrupts this
        if held is not None:
            encoder.write(held.picture, held.pixel_aspect, self._last_duration)


def _resize(image: np.ndarray, width: int, height: int, stretch: float) -> np.ndarray:
    """H.264 needs even sides, and one size throughout: repeat the last row or column, or scale and add bars.

    `stretch` is how many times wider the image's pixels are than the video's.
    """
    rows, columns = image.shape[:2]
    if stretch == 1 and 0 <= width - columns <= 1 and 0 <= height - rows <= 1:
        return cv2.copyMakeBorder(image, 0, height - rows, 0, width - columns, cv2.BORDER_REPLICATE)
    gain = min(width / (columns * stretch), height / rows)
    columns = max(1, round(columns * stretch * gain))
    rows = max(1, round(rows * gain))
    left = (width - columns) // 2
    top = (height - rows) // 2
    image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA)
    return cv2.copyMakeBorder(image, top, height - rows - top, left, width - columns - left, cv2.BORDER_CONSTANT)
