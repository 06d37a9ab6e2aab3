"""Writing a job's drawings: a picture for each image and a video for each video."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from pipeline.concurrency import Budget, LastingPool, cores, look_ahead
from pipeline.errors import ImageError
from pipeline.files import atomic
from pipeline.images.jpeg import MAX_PIXELS
from pipeline.outputs.drawing.annotate import annotate
from pipeline.outputs.pictures import MAX_JPEG_SIDE, image_of
from pipeline.results import Detections, Failure, Result
from pipeline.video import is_live
from pipeline.video.outages import is_of_video

if TYPE_CHECKING:
    from pipeline.outputs.drawing.video import VideoDrawer

_MAX_THREADS = 32
# On small pictures, more threads than these mostly pass the GIL around.
_SMALL_PICTURE_PIXELS = 1 << 20
_SMALL_PICTURE_THREADS = 8


class Drawings:
    """Draws results as they pass through.

    Args:
        folder: where the drawings go.
        names: for each source, its drawing's path within the folder.
        bit_depth: as the detector was given it, since images are decoded once more.
        stride: how many frames of a video there are for each result.
    """

    def __init__(self, folder: Path, names: dict[str, str], bit_depth: int | None, stride: int) -> None:
        self._folder = folder
        self._names = names
        self._bit_depth = bit_depth
        self._stride = stride
        self._pixel_budget = Budget(MAX_PIXELS)
        self._small_pictures = threading.Semaphore(_SMALL_PICTURE_THREADS)
        self._videos: dict[str, VideoDrawer] = {}  # those that are being written, by source

    def draw(self, results: Iterable[Result]) -> Generator[Result, None, None]:
        """Yield the results in order, with a `Failure` in place of an image that cannot be drawn.

        When a result is yielded, the drawings of all inputs before it are complete. Resuming relies on that.
        """
        threads = min(cores(), _MAX_THREADS)
        pool = LastingPool(threads, "pipeline-draw")
        # Signals interrupt only the main thread, so on this one they cannot cost a stream the frame being encoded.
        stream_thread = LastingPool(1, "pipeline-draw-streams")
        try:
            for are_frames, run in groupby(results, is_of_video):
                if are_frames:
                    yield from self._draw_frames(run, stream_thread)
                else:
                    futures = (pool.submit(self._draw_picture, result) for result in run)
                    yield from look_ahead(futures, depth=4 * threads)
        finally:
            pool.shutdown(cancel_futures=True)
            stream_thread.shutdown()
            with ExitStack() as endings:  # a stream has no other end than this, while half a file is of no use
                for source, video in self._videos.items():
                    endings.callback(video.close if is_live(source) else video.discard)

    def _draw_picture(self, found: Result) -> Result:
        if isinstance(found, Failure):
            return found
        source = str(found.source)
        target = self._folder / self._names[source]
        pixels = found.width * found.height
        thread_limit = self._small_pictures if pixels < _SMALL_PICTURE_PIXELS else nullcontext()
        try:
            with thread_limit, self._pixel_budget.hold(pixels):
                encoded = self._encoded_picture(found, target.suffix)
        except ImageError as error:
            return Failure(source, f"cannot draw it: {error}")
        with atomic(target) as draft:
            draft.write_bytes(encoded.data)
        return found

    def _encoded_picture(self, found: Detections, suffix: str) -> np.ndarray:
        if max(found.width, found.height) > MAX_JPEG_SIDE and suffix.lower() != ".png":
            raise ImageError(f"JPEG holds at most {MAX_JPEG_SIDE} pixels a side. Convert it to PNG")
        image = image_of(found, self._bit_depth)
        _, encoded = cv2.imencode(suffix, annotate(image, found, copy=False))
        return encoded

    def _draw_frames(self, frames: Iterable[Result], stream_thread: LastingPool) -> Iterator[Result]:
        """Files come one after the other, while the frames of streams come mixed."""
        from pipeline.outputs.drawing.video import VideoDrawer

        for found in frames:
            if isinstance(found, Failure):
                yield found
                continue
            if found.frame == 0:
                self._finish_video_files()
            source = str(found.source)
            if source not in self._videos:
                self._videos[source] = VideoDrawer(self._folder / self._names[source], self._stride)
            if is_live(source):
                stream_thread.submit(self._videos[source].add, found).result()
            else:
                self._videos[source].add(found)
            yield found
        self._finish_video_files()

    def _finish_video_files(self) -> None:
        for source in list(self._videos):
            if not is_live(source):
                self._videos.pop(source).close()
