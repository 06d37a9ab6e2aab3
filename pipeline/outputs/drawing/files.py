"""Writing a job's drawings: a picture for each image and a video for each video."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import cv2

from pipeline.concurrency import Budget, LastingPool, cores, finished, in_groups, look_ahead
from pipeline.errors import ImageError
from pipeline.files import write_whole
from pipeline.images.jpeg import MAX_PIXELS
from pipeline.outputs.drawing.annotate import annotate
from pipeline.outputs.pictures import MAX_JPEG_SIDE, as_jpeg, image_of
from pipeline.results import Detections, Failure, Result
from pipeline.video import is_live
from pipeline.video.outages import is_of_video

if TYPE_CHECKING:
    from pipeline.outputs.drawing.video import VideoDrawer

_MAX_THREADS = 32
# On small pictures, more threads than these mostly pass the GIL around.
_SMALL_PICTURE_PIXELS = 1 << 20
_SMALL_PICTURE_THREADS = 8
GPU_THREADS = 4
_GPU_GROUP = 32  # pictures that are given to the GPU together

# Gives JPEG files, by index, for those of the results that it can draw.
GpuDrawer = Callable[[Sequence[Detections]], dict[int, bytes]]


def _is_named_jpeg(found: Detections) -> bool:
    return str(found.source).lower().endswith((".jpg", ".jpeg"))


class Drawings:
    """Draws results as they pass through.

    Args:
        folder: where the drawings go.
        names: for each source, its drawing's path within the folder.
        bit_depth: as the detector was given it, since images are decoded once more.
        stride: how many frames of a video there are for each result.
        on_saved: is given the source and the content of each picture, on any thread.
        gpu_drawer: is offered the results of JPEG files, before the CPU.
    """

    def __init__(
        self,
        folder: Path,
        names: dict[str, str],
        bit_depth: int | None,
        stride: int,
        on_saved: Callable[[str, bytes], None] = lambda source, content: None,
        gpu_drawer: GpuDrawer | None = None,
    ) -> None:
        self._folder = folder
        self._prefix = f"{folder}{os.sep}"
        self._on_saved = on_saved
        self._gpu_drawer = gpu_drawer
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
        gpu_threads = LastingPool(GPU_THREADS, "pipeline-draw-gpu")
        try:
            for are_frames, run in groupby(results, is_of_video):
                if are_frames:
                    yield from self._draw_frames(run, stream_thread)
                else:
                    futures = (
                        finished(result) if is_drawn else pool.submit(self._draw_picture, result)
                        for result, is_drawn in self._offer_to_gpu(run, gpu_threads)
                    )
                    yield from look_ahead(futures, depth=4 * threads)
        finally:
            gpu_threads.shutdown(cancel_futures=True)
            pool.shutdown(cancel_futures=True)
            stream_thread.shutdown()
            with ExitStack() as endings:  # a stream has no other end than this, while half a file is of no use
                for source, video in self._videos.items():
                    endings.callback(video.close if is_live(source) else video.discard)

    def _offer_to_gpu(self, results: Iterable[Result], threads: LastingPool) -> Iterator[tuple[Result, bool]]:
        """Each result, and whether its picture has been saved."""
        if self._gpu_drawer is None:
            yield from ((result, False) for result in results)
            return
        futures = (threads.submit(self._draw_on_gpu, group) for group in in_groups(results, _GPU_GROUP))
        with closing(look_ahead(futures, depth=2 * GPU_THREADS)) as groups:
            for group in groups:
                yield from group

    def _draw_on_gpu(self, results: list[Result]) -> list[tuple[Result, bool]]:
        assert self._gpu_drawer
        jpegs = [found for found in results if isinstance(found, Detections) and _is_named_jpeg(found)]
        saved = set()
        for index, content in self._gpu_drawer(jpegs).items():
            self._save(jpegs[index], content)
            saved.add(id(jpegs[index]))
        return [(result, id(result) in saved) for result in results]

    def _draw_picture(self, found: Result) -> Result:
        if isinstance(found, Failure):
            return found
        pixels = found.width * found.height
        thread_limit = self._small_pictures if pixels < _SMALL_PICTURE_PIXELS else nullcontext()
        try:
            with thread_limit, self._pixel_budget.hold(pixels):
                content = self._encoded_picture(found)
        except ImageError as error:
            return Failure(str(found.source), f"cannot draw it: {error}")
        self._save(found, content)
        return found

    def _encoded_picture(self, found: Detections) -> bytes:
        is_png = self._names[str(found.source)].lower().endswith(".png")  # all other drawings are JPEG
        if max(found.width, found.height) > MAX_JPEG_SIDE and not is_png:
            raise ImageError(f"JPEG holds at most {MAX_JPEG_SIDE} pixels a side. Convert it to PNG")
        image = annotate(image_of(found, self._bit_depth), found, copy=False)
        return cv2.imencode(".png", image)[1].tobytes() if is_png else as_jpeg(image)

    def _save(self, found: Detections, content: bytes) -> None:
        source = str(found.source)
        write_whole(self._prefix + self._names[source], content)
        self._on_saved(source, content)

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
