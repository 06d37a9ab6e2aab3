"""The frames of one video file, from NVDEC where it can give them and from the CPU otherwise."""

import logging
from collections.abc import Generator
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from av import FFmpegError

from pipeline.errors import ImageError
from pipeline.images.pictures import Frame
from pipeline.results import Failure
from pipeline.video.colour import Converter
from pipeline.video.container import Video

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

log = logging.getLogger("pipeline")
Chunks = Generator[list[Frame] | list[Failure], None, None]


class Reader:
    """Reads files, each in the thread that asks for it."""

    def __init__(self, stride: int = 1, keep_frames: bool = False, gpu: "Gpu | None" = None) -> None:
        self.stop = Event()
        self._stride, self._keep_frames = stride, keep_frames
        self._said: dict[str, str] = {}
        self._gpu, self._pool = gpu, None
        if gpu is not None and not keep_frames:
            from pipeline.gpu.memory import BufferPool

            self._pool = BufferPool(gpu)

    def read(self, source: str) -> Chunks:
        """The wanted frames in order, a few at a time, and then a `Failure` if anything was wrong."""
        try:
            yield from self._frames(source)
        except ImageError as error:
            yield [Failure(source, str(error))]

    def _frames(self, source: str) -> Chunks:
        done = 0
        if self._gpu and self._pool and Path(source).is_file():  # a pipe could not be read again
            from pipeline.video import nvdec

            with Video(source, self.stop) as video:
                try:
                    for chunk in nvdec.chunks(video, self._stride, self._gpu, self._pool):
                        done = chunk[-1].number + 1
                        yield chunk
                    return _judge(video)
                except (nvdec.Unsuited, FFmpegError) as reason:
                    if not self.stop.is_set() and self._said.setdefault(str(reason), source) is source:
                        log.warning("warning: decoding %s and any like it on the CPU, not on NVDEC: %s", source, reason)
        with Video(source, self.stop) as video:
            convert = None
            for number, time, frame in video.frames():
                convert = convert or Converter(frame)
                if number >= done and number % self._stride == 0:
                    image = convert(frame)
                    yield [Frame(source, number, time, image, image if self._keep_frames else None)]
            return _judge(video)


def _judge(video: Video) -> None:
    if video.fault or not video.count:
        raise ImageError(video.fault or "the video has no frames")
