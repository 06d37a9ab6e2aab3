"""Webcams and network streams. Each is decoded as it arrives, and the detector takes the newest frame of each."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from threading import Condition, Event, Thread
from typing import NamedTuple

from av import VideoFrame

from pipeline.errors import ImageError
from pipeline.images.pictures import Frame
from pipeline.results import Failure, Result
from pipeline.video import public_name
from pipeline.video.colour import Converter
from pipeline.video.container import Video

log = logging.getLogger("pipeline")
PATIENCE = 30.0  # seconds for which a stream that dropped is tried again


class _Shot(NamedTuple):
    """A frame that is converted only if the detector takes it."""

    number: int
    time: float
    frame: VideoFrame
    convert: Converter


class _Camera:
    def __init__(self, source: str) -> None:
        self.source, self.name = source, public_name(source)
        self.waiting: deque[_Shot | Failure | BaseException] = deque()  # at most one frame, then how it ended
        self.running = True
        self.count, self.time, self.seen = 0, 0.0, 0.0  # frames so far; the last one's time, and when it came


class Cameras:
    """`batches` never waits to fill a batch. Results need no sorting: those of different sources interleave."""

    live = True

    def __init__(self, sources: Iterable[str], stride: int, keep_frames: bool) -> None:
        self._stride, self._keep_frames = stride, keep_frames
        self._stop, self._changed = Event(), Condition()
        self._cameras = deque(map(_Camera, sources))
        self._threads = [
            Thread(target=self._watch, args=(camera,), name="pipeline-video", daemon=True) for camera in self._cameras
        ]
        for thread in self._threads:
            thread.start()

    def _watch(self, camera: _Camera) -> None:
        ending: list[Failure | BaseException] = []
        try:
            self._follow(camera)
        except ImageError as error:
            ending.append(Failure(camera.name, str(error)))
        except BaseException as error:
            ending.append(error)
        with self._changed:
            camera.waiting.extend(ending)
            camera.running = False
            self._changed.notify_all()

    def _follow(self, camera: _Camera) -> None:
        pause = 0.0
        while not self._stop.wait(pause):
            before = camera.count
            try:
                with Video(camera.source, self._stop) as video:
                    finite = video.is_finite
                    self._play(camera, video, finite)
                if finite and camera.count > before and not video.fault:
                    return
                reason = video.fault or ("the stream ended" if camera.count else "the stream has no frames")
            except ImageError as error:
                finite, reason = False, str(error)
            if finite or not camera.count:  # what never worked is more likely a wrong address than an outage
                raise ImageError(reason)
            if camera.count > before and not self._stop.is_set():
                log.warning("warning: lost %s (%s); reconnecting", camera.name, reason)
            if time.monotonic() - camera.seen > PATIENCE:
                raise ImageError(f"lost, and not back within {PATIENCE:g} s ({reason})")
            pause = 0.1 if camera.count > before else min(2 * pause, 2.0)

    def _play(self, camera: _Camera, video: Video, finite: bool) -> None:
        convert, start = None, 0.0
        for _, seconds, frame in video.frames():
            if convert is None:
                convert = Converter(frame)
                if camera.count:  # the stream's own clock starts anew, so ours measures the outage
                    start = camera.time + time.monotonic() - camera.seen
            number = camera.count
            camera.count, camera.time, camera.seen = number + 1, round(start + seconds, 6), time.monotonic()
            if number % self._stride:
                continue
            with self._changed:
                if finite:  # a recording can wait, so none of it is dropped
                    self._changed.wait_for(lambda: not camera.waiting or self._stop.is_set())
                camera.waiting.clear()
                camera.waiting.append(_Shot(number, camera.time, frame, convert))
                self._changed.notify_all()

    def _ready(self) -> bool:
        return any(camera.waiting for camera in self._cameras) or not any(camera.running for camera in self._cameras)

    def batches(self, size: int) -> Iterator[list[Frame | Failure]]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready() or self._stop.is_set())
                chosen = [camera for camera in self._cameras if camera.waiting][:size]
                if not chosen or self._stop.is_set():
                    return
                taken = [(camera.name, camera.waiting.popleft()) for camera in chosen]
                self._cameras.rotate(-1 - self._cameras.index(chosen[-1]))  # those left out go first next time
                self._changed.notify_all()
            yield [self._item(name, shot) for name, shot in taken]

    def _item(self, name: str, shot: _Shot | Failure | BaseException) -> Frame | Failure:
        if isinstance(shot, BaseException):
            raise shot
        if isinstance(shot, Failure):
            return shot
        image = shot.convert(shot.frame)
        return Frame(name, shot.number, shot.time, image, image if self._keep_frames else None)

    def in_order(self, results: Iterable[Result]) -> Iterator[Result]:
        return iter(results)

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        # A read cannot be interrupted. A thread whose stream is silent ends by itself, at its time-out.
        deadline = time.monotonic() + 1
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
