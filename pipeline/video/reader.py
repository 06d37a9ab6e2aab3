"""The frames of one video file, from NVDEC where it can give them and from the CPU otherwise."""

import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from threading import Event, Thread, current_thread
from typing import TYPE_CHECKING

from av import FFmpegError

from pipeline.images.pictures import Frame
from pipeline.video.bitstream import UnsupportedError
from pipeline.video.colour import BgrConverter, upright_pixel_aspect
from pipeline.video.container import DecodedFrame, Video
from pipeline.video.opening import describe

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu
    from pipeline.gpu.memory import BufferPool

log = logging.getLogger("pipeline")


class FallbackWarnings:
    """Warns once for each reason to leave NVDEC, whichever threads meet it."""

    def __init__(self) -> None:
        self._first_callers: dict[str, object] = {}

    def warn(self, name: str, reason: str) -> None:
        caller = object()
        if self._first_callers.setdefault(reason, caller) is caller:
            log.warning("warning: decoding %s and any like it on the CPU, not on NVDEC: %s", name, reason)


class VideoReader:
    """Reads files with FFmpeg, each in the thread that asks for it."""

    def __init__(self, stride: int, keep_frames: bool, gpu: "Gpu | None") -> None:
        self._stride = stride
        self._keep_frames = keep_frames
        self._warnings = FallbackWarnings()
        self._gpu = gpu
        self._reading: set[Thread] = set()  # one for each file that is open on NVDEC
        self._pool: BufferPool | None = None
        if gpu is not None and not keep_frames:
            from pipeline.gpu import memory

            self._pool = memory.BufferPool(gpu)

    def read(self, path: str, stop: Event) -> Generator[list[Frame], None, None]:
        """The wanted frames in order, a few at a time. Raises ImageError after them if anything was wrong."""
        next_number = 0
        if self._gpu is not None and self._pool is not None:
            from pipeline.video import nvdec_files

            with self._counted_as_open(), Video(path, stop) as video:
                open_files = len(self._reading)
                try:
                    for chunk in nvdec_files.read_chunks(video, self._stride, self._gpu, self._pool, open_files):
                        next_number = chunk[-1].number + 1
                        yield chunk
                    video.raise_fault()
                    return
                except UnsupportedError as error:
                    reason = str(error)
                except FFmpegError as error:
                    reason = describe(error)
            if stop.is_set():
                return
            self._warnings.warn(path, reason)
        yield from self._read_on_cpu(path, stop, next_number)

    @contextmanager
    def _counted_as_open(self) -> Iterator[None]:
        self._reading.add(current_thread())
        try:
            yield
        finally:
            self._reading.discard(current_thread())

    def _read_on_cpu(self, path: str, stop: Event, first_number: int) -> Generator[list[Frame], None, None]:
        with Video(path, stop) as video:
            converter = None
            for decoded in video.frames():
                converter = converter or BgrConverter(decoded.frame)
                number = decoded.position.number
                if number >= first_number and number % self._stride == 0:
                    yield [to_frame(path, decoded, converter, self._keep_frames)]
            video.raise_fault()


def to_frame(name: str, decoded: DecodedFrame, converter: BgrConverter, keep_image: bool) -> Frame:
    """A frame from the CPU's decoder, as the detector takes it."""
    image = converter.to_bgr(decoded.frame)
    return Frame(
        source=name,
        number=decoded.position.number,
        time=decoded.position.time,
        pixels=image,
        image=image if keep_image else None,
        pixel_aspect=upright_pixel_aspect(decoded.pixel_aspect, converter.orientation),
    )
