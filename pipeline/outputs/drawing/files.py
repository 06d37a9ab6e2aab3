"""`detect --draw`: a picture for each image and a video for each video."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import cv2

from pipeline.concurrency import Budget, cores
from pipeline.errors import ImageError
from pipeline.files import atomic
from pipeline.images import decode
from pipeline.images.jpeg import MAX_PIXELS
from pipeline.outputs.drawing.annotate import annotate
from pipeline.results import Detections, Failure, Result
from pipeline.video import is_live

if TYPE_CHECKING:
    from pipeline.outputs.drawing.video import VideoDrawer

_JPEG_SIDE = 65_500
_SMALL = 1 << 20  # pixels; more than eight threads on such pictures mostly pass the interpreter's lock around


class Drawings:
    """Passes results on in order. Whatever precedes a result has been drawn, which `--resume` relies on."""

    def __init__(self, folder: Path, names: dict[str, str], bit_depth: int | None, stride: int) -> None:
        self._folder, self._names, self._bit_depth, self._stride = folder, names, bit_depth, stride
        self._budget, self._few = Budget(MAX_PIXELS), threading.Semaphore(8)
        self._videos: dict[str, VideoDrawer] = {}

    def draw(self, results: Iterable[Result]) -> Generator[Result, None, None]:
        pending: deque[Future[Result]] = deque()
        threads = min(cores(), 32)
        pool = ThreadPoolExecutor(threads, "pipeline-draw")
        try:
            for result in results:
                moving = isinstance(result, Detections) and result.frame is not None
                if self._videos and not (isinstance(result, Detections) and result.frame):
                    self._end_recording()
                if not moving:
                    pending.append(pool.submit(self._picture, result))
                while pending and (moving or len(pending) > 4 * threads or pending[0].done()):
                    yield pending.popleft().result()
                if moving and isinstance(result, Detections):
                    self._frame(result)
                    yield result
            self._end_recording()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
            with ExitStack() as ending:  # a stream has no other end than this, while half a file is of no use
                for source, video in self._videos.items():
                    ending.callback(video.close if is_live(source) else video.discard)

    def _picture(self, found: Result) -> Result:
        if isinstance(found, Failure):
            return found
        source = str(found.source)
        target = self._folder / self._names[source]
        try:
            if max(found.width, found.height) > _JPEG_SIDE and target.suffix.lower() != ".png":
                raise ImageError(f"JPEG holds at most {_JPEG_SIDE} pixels a side. Convert it to PNG")
            pixels = found.width * found.height
            with self._few if pixels < _SMALL else nullcontext(), self._budget.hold(pixels):
                image = decode.decode(decode.read(source), self._bit_depth)
                if image.shape[:2] != (found.height, found.width):
                    raise ImageError("it changed during the job. Run it again")
                _, encoded = cv2.imencode(target.suffix, annotate(image, found, copy=False))
                del image
        except ImageError as error:
            return Failure(source, f"cannot draw it: {error}")
        with atomic(target) as draft:
            draft.write_bytes(encoded.data)
        return found

    def _frame(self, found: Detections) -> None:
        source = str(found.source)
        if source not in self._videos:
            from pipeline.outputs.drawing.video import VideoDrawer

            self._videos[source] = VideoDrawer(self._folder / self._names[source], self._stride)
        self._videos[source].add(found)

    def _end_recording(self) -> None:
        for source in [source for source in self._videos if not is_live(source)]:
            self._videos.pop(source).close()
