"""An H.264 MP4 of a video's frames with their detections drawn on."""

from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from pipeline.errors import ImageError, PipelineError
from pipeline.files import atomic
from pipeline.outputs.drawing.annotate import annotate
from pipeline.results import Detections
from pipeline.video import colour, is_live
from pipeline.video.container import Video

TICKS = 360_000  # a second; whole for 24, 25, 30, 60, 23.976, 29.97 and 59.94 fps, and for milliseconds


class _Original(NamedTuple):
    """What results do not tell about their video."""

    rate: Fraction | None = None
    pixel_shape: Fraction | None = None  # width over height, as stored
    width: int = 0
    frames: int = 0
    seconds: float = 0.0


def _survey(source: str | None) -> _Original:
    if source is None or is_live(source) or not Path(source).is_file():
        return _Original()
    with suppress(ImageError), Video(source) as video:
        frames = 0
        spans: list[list[int]] = []  # the first and last tick of each run of the clock, which restarts in joined files
        for packet in video.packets():
            if packet.pts is not None and not packet.is_discard:
                frames += 1
                start, end = packet.pts, packet.pts + (packet.duration or 0)
                if not spans or (packet.is_keyframe and end < spans[-1][1]):
                    spans.append([start, end])
                spans[-1] = [min(spans[-1][0], start), max(spans[-1][1], end)]
        stream = video.stream
        seconds = 0.0 if video.fault else float(sum(end - start for start, end in spans) * (stream.time_base or 0))
        return _Original(stream.guessed_rate, stream.sample_aspect_ratio, stream.width, frames, seconds)
    return _Original()


class VideoDrawer:
    """Give `add` one video's results in order, each with its `.image`. The file appears, whole, on `close`.

    Each frame is shown from its own time until the next one's, so any rate and any stride keep the video's length.
    """

    def __init__(self, path: Path, stride: int = 1) -> None:
        self._path, self._stride = path, stride
        self._files = ExitStack()
        self._stream: av.VideoStream | None = None
        self._reformatter = VideoReformatter()
        self._held: av.VideoFrame | None = None  # the latest frame, whose duration is not known yet
        self._durations: dict[int | None, int] = {}  # of the frames inside the encoder, by their start
        self._start = self._gap = self._number = 0

    def add(self, found: Detections) -> None:
        if found.image is None or found.time is None or found.frame is None:
            raise ValueError("drawing a video needs results from stream(..., keep_frames=True)")
        if self._stream is None:
            self._stream = self._open(found)
        start = round(found.time * TICKS)
        if self._held is not None:
            start = max(start, self._start + 1)
            self._gap = start - self._start
            self._encode(self._stream, self._held)
        picture = _fit(annotate(found.image, found), self._stream.width, self._stream.height)
        self._held = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(picture, format="bgr24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range="MPEG",
        )
        self._start, self._number = start, found.frame

    def _open(self, found: Detections) -> av.VideoStream:
        if "libx264" not in av.codecs_available:
            raise PipelineError("this PyAV cannot write H.264. Install its wheel: pip install --only-binary av -U av")
        self._original = original = _survey(found.source)
        rate = Fraction(original.rate or 25) / self._stride
        self._gap = round(TICKS / rate)
        draft = self._files.enter_context(atomic(self._path))
        # The second option keeps the file's overall length from being rounded to milliseconds.
        options = {"movflags": "faststart", "movie_timescale": str(TICKS)}
        self._output = self._files.enter_context(av.open(f"file:{draft}", "w", "mp4", container_options=options))
        # With B-frames, MP4 derives the length from decoding times, which is wrong at a variable rate.
        stream = self._output.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20", "bf": "0"})
        stream.width, stream.height = found.width + found.width % 2, found.height + found.height % 2
        codec = stream.codec_context
        codec.pix_fmt, codec.thread_type = "yuv420p", "AUTO"
        stream.time_base = codec.time_base = Fraction(1, TICKS)
        codec.colorspace = codec.color_primaries = codec.color_trc = colour.BT709
        codec.color_range = colour.LIMITED
        if original.pixel_shape:
            turned = found.width != original.width
            codec.sample_aspect_ratio = 1 / Fraction(original.pixel_shape) if turned else original.pixel_shape
        return stream

    def _encode(self, stream: av.VideoStream, frame: av.VideoFrame | None) -> None:
        if frame is not None:
            frame.pts, frame.time_base = self._start, Fraction(1, TICKS)
            self._durations[self._start] = self._gap
        self._held = None
        for packet in stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._output.mux(packet)

    def close(self) -> None:
        """Finish the file. Without a frame, none is written."""
        stream, self._stream = self._stream, None
        with self._files:
            if stream is None:
                return
            if self._held is not None:
                rest = round(self._original.seconds * TICKS) - self._start
                if rest > 0 and self._number + self._stride >= self._original.frames:
                    self._gap = rest
                self._encode(stream, self._held)
            self._encode(stream, None)

    def discard(self) -> None:
        """Leave no file, and any earlier one as it was."""
        self._stream = None
        with suppress(InterruptedError, av.FFmpegError), self._files:
            raise InterruptedError


def _fit(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """H.264 needs even sides, and one size throughout: repeat the last row or column, or scale and add bars."""
    rows, columns = image.shape[:2]
    if 0 <= width - columns <= 1 and 0 <= height - rows <= 1:
        return cv2.copyMakeBorder(image, 0, height - rows, 0, width - columns, cv2.BORDER_REPLICATE)
    gain = min(width / columns, height / rows)
    columns, rows = max(1, round(columns * gain)), max(1, round(rows * gain))
    left, top = (width - columns) // 2, (height - rows) // 2
    image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA)
    return cv2.copyMakeBorder(image, top, height - rows - top, left, width - columns - left, cv2.BORDER_CONSTANT)
