"""Webcams and network streams. Each is decoded as it arrives, and the detector takes the newest frame of each."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from threading import Condition, Event, Thread
from typing import TYPE_CHECKING, Any, NamedTuple

from av import FFmpegError, Packet

from pipeline.concurrency import LastingPool, cores
from pipeline.errors import ImageError
from pipeline.images.pictures import Frame
from pipeline.results import Detections, Failure, Result
from pipeline.video.catching_up import recent_packets
from pipeline.video.colour import BgrConverter
from pipeline.video.container import DAMAGED, TRUNCATED, DecodedFrame, Video
from pipeline.video.download import Download
from pipeline.video.opening import describe
from pipeline.video.outages import CameraLost
from pipeline.video.reader import to_frame
from pipeline.video.rounds import RoundTracker
from pipeline.video.timeline import Position
from pipeline.video.urls import public_name

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu
    from pipeline.video.switching import CameraDecoders

log = logging.getLogger("pipeline")

# All in seconds.
SHORTEST_PAUSE = 0.1  # before a stream that dropped is tried again
LONGEST_PAUSE = 2.0
CLOSE_TIMEOUT = 1.0
_DECODER_CLOSE_TIMEOUT = 0.05  # more for each camera on NVDEC, whose decoders are freed one at a time
_CHECK_INTERVAL = 0.25

MANY_CAMERAS = 16  # from which their reading has to spare the GIL

# A live playlist's frames come a segment at a time. Each waits for the detector for this share of the time that it is
# shown, which leaves the rest for downloading and decoding.
PLAYLIST_PATIENCE = 0.75


class _PendingFrame(NamedTuple):
    """A frame from the CPU's decoder, which is converted only if the detector takes it."""

    decoded: DecodedFrame
    converter: BgrConverter


_News = Frame | _PendingFrame | Failure | BaseException


class _Camera:
    """One source, and the thread that reads it. `changed` guards `pending` and `running`."""

    def __init__(
        self,
        source: str,
        stride: int,
        stop: Event,
        changed: Condition,
        decoders: "CameraDecoders | None",
        among_many: bool,
    ) -> None:
        self.name = public_name(source)
        self.pending: deque[_News] = deque()  # at most one frame, then how the connection ended
        self.running = True
        self.thread = Thread(target=self._run, name="pipeline-video", daemon=True)
        self._source = source
        self._stride = stride
        self._stop = stop
        self._changed = changed
        self._decoders = decoders
        self._among_many = among_many
        self._is_recording = False  # it can wait, so none of it is dropped, and it ends
        self._patience = 0.0  # seconds for which a live frame waits to be taken, before the next replaces it
        self._first_packet: bytes | None = None  # of the latest connection to a web server that gives no length
        self._frame_count = 0  # of those that were decoded
        self._skipped_count = 0  # and of those that the decoder was too slow for
        self._last_time = 0.0  # the latest frame's time in the video
        self._last_arrival = 0.0  # and on the monotonic clock
        self._unreported_loss: str | None = None  # why the latest connection that gave frames ended

    def _run(self) -> None:
        ending: list[Failure | BaseException] = []
        try:
            self._read_and_reconnect()
        except ImageError as error:
            ending.append(Failure(self.name, str(error)))
        except BaseException as error:
            ending.append(error)
        with self._changed:
            self.pending.extend(ending)
            self.running = False
            self._changed.notify_all()

    def _read_and_reconnect(self) -> None:
        pause = 0.0
        while not self._stop.wait(pause):
            count_before = self._frame_count
            try:
                fault = self._read_connection()
            except ImageError as error:
                fault = str(error)
            except (FFmpegError, OSError) as error:
                fault = f"cannot read further: {describe(error)}"
            if not self._frame_count:  # what never worked is more likely a wrong address than an outage
                raise ImageError(fault or "the stream has no frames")
            if self._is_recording:
                if fault:
                    raise ImageError(fault)
                return

            if self._frame_count > count_before:
                pause = SHORTEST_PAUSE
                # A glitch on the way, or half a frame at the end, is not why a camera has gone.
                self._unreported_loss = "the stream ended" if fault in (None, DAMAGED, TRUNCATED) else fault
                if self._first_packet is not None and not fault:
                    continue  # the next connection shows whether this was the end of a recording
            else:
                pause = min(2 * pause, LONGEST_PAUSE)
            self._report_loss()

    def _report_loss(self) -> None:
        """Queue the record of a loss, and wait until it is taken, so that no newer frame takes its place."""
        reason = self._unreported_loss
        self._unreported_loss = None
        if reason is None or self._stop.is_set():
            return
        log.warning("warning: lost %s (%s); reconnecting", self.name, reason)
        events = [{"event": "lost", "time": self._last_time}]
        with self._changed:
            self.pending.append(CameraLost(self.name, f"lost ({reason}); reconnecting", events))
            self._changed.notify_all()
        self._wait_until_taken()

    def _read_connection(self) -> str | None:
        """Connect, and read until the connection ends. Returns what was wrong, if anything."""
        with Video(self._source, self._stop, self._among_many) as video:
            self._patience = PLAYLIST_PATIENCE * self._stride * video.timeline.interval if video.is_playlist else 0.0
            if video.is_unsized_download and not video.has_known_end:
                with closing(Download(video)) as download:
                    self._play(self._frames_of_download(video, download))
            elif video.is_playlist and video.is_camera:  # its bursts would pass for a backlog
                self._play_camera(video, video.packets())
            elif video.is_camera:
                with closing(recent_packets(video.packets(), video.timeline, self._note_skipped)) as packets:
                    self._play_camera(video, packets)
            else:
                # A camera stays one, also if a placeholder of known length stands in for it during an outage.
                self._is_recording = video.has_known_end and not self._frame_count
                self._play(video.frames())
            return video.fault

    def _play_camera(self, video: Video, packets: Iterator[Packet]) -> None:
        if self._decoders is None:
            self._play(video.frames(packets))
            return
        with closing(self._decoders.frames(video, packets, self.name)) as frames:
            self._play(frames)

    def _note_skipped(self, count: int) -> None:
        self._skipped_count += count

    def _frames_of_download(self, video: Video, download: Download) -> Iterator[DecodedFrame]:
        """The frames of what counts as a recording until its pace shows it to be live."""
        packets = iter(download.packets)
        first = next(packets, None)
        if first is None:
            return
        if bytes(first) == self._first_packet:  # a recording that is served as fast as it plays has begun again
            self._is_recording = True
            return
        self._is_recording = not self._frame_count
        self._first_packet = bytes(first)

        for decoded in video.frames(chain([first], packets)):
            yield decoded
            if download.is_falling_behind:
                if self._is_recording:
                    log.warning("warning: %s seems live and the detector cannot keep up; dropping frames", self.name)
                self._is_recording = False
                self._note_skipped(download.packets.skip_to_newest_keyframe())
        if download.has_live_pace:
            self._wait_until_taken()
            self._is_recording = False

    def _play(self, frames: Iterable[Frame | DecodedFrame]) -> None:
        converter = None
        start_time = None
        for frame in frames:
            if self._stop.is_set():
                return
            if start_time is None:
                self._report_loss()
                # The stream's own clock starts anew, so ours measures the outage.
                start_time = self._last_time + time.monotonic() - self._last_arrival if self._frame_count else 0.0
            number = self._frame_count + self._skipped_count
            self._frame_count += 1
            self._last_time = round(start_time + (frame.time if isinstance(frame, Frame) else frame.position.time), 6)
            self._last_arrival = time.monotonic()
            if number % self._stride:
                continue
            if isinstance(frame, Frame):
                self._offer(Frame(self.name, number, self._last_time, frame.pixels, None, frame.pixel_aspect))
            else:
                converter = converter or BgrConverter(frame.frame)
                self._offer(_PendingFrame(frame._replace(position=Position(number, self._last_time)), converter))

    def _offer(self, frame: Frame | _PendingFrame) -> None:
        if self._is_recording:
            self._wait_until_taken()
        elif self._patience:
            self._wait_until_taken(self._patience)
        with self._changed:
            self.pending.clear()
            self.pending.append(frame)
            self._changed.notify_all()

    def _wait_until_taken(self, timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.pending or self._stop.is_set(), timeout)


class Cameras:
    """The feed for streams and webcams. It never waits to fill a batch, and the sources' results interleave.

    A batch has at most one frame of each camera. Where there are more than fit, the cameras take turns.
    """

    live = True

    def __init__(
        self,
        sources: Iterable[str],
        stride: int,
        keep_frames: bool,
        check_open: Callable[[], None] = lambda: None,
        gpu: "Gpu | None" = None,
        tracker: RoundTracker | None = None,
    ) -> None:
        self._tracker = tracker
        self._batch_sizes: deque[int] = deque()  # of those whose results are still to come
        self._keep_frames = keep_frames
        self._check_open = check_open
        self._stop = Event()
        self._changed = Condition()
        distinct = dict.fromkeys(sources)  # twice under one name, a camera's objects would be counted twice
        self._decoders = None
        self._close_timeout = CLOSE_TIMEOUT
        if gpu is not None and not keep_frames:
            from pipeline.video import switching

            self._decoders = switching.CameraDecoders(gpu)
            self._close_timeout += _DECODER_CLOSE_TIMEOUT * len(distinct)
        many = len(distinct) >= MANY_CAMERAS
        self._cameras = deque(
            _Camera(source, stride, self._stop, self._changed, self._decoders, many) for source in distinct
        )
        self._converters = LastingPool(cores(), "pipeline-video")
        self._threads = [camera.thread for camera in self._cameras]
        for thread in self._threads:
            thread.start()

    def _has_news(self) -> bool:
        if self._stop.is_set() or any(camera.pending for camera in self._cameras):
            return True
        return not any(camera.running for camera in self._cameras)

    def batches(self, size: int) -> Iterator[list[Frame | Failure]]:
        while True:
            with self._changed:
                while not self._changed.wait_for(self._has_news, _CHECK_INTERVAL):
                    self._check_open()
                chosen = [camera for camera in self._cameras if camera.pending][:size]
                if not chosen or self._stop.is_set():
                    return
                taken = [(camera.name, camera.pending.popleft()) for camera in chosen]
                self._cameras.rotate(-1 - self._cameras.index(chosen[-1]))  # those left out go first next time
                self._changed.notify_all()
            if self._decoders:
                self._decoders.copier.wait()
            if self._tracker:
                self._batch_sizes.append(len(taken))
            yield self._to_items(taken)

    def _to_items(self, taken: list[tuple[str, _News]]) -> list[Frame | Failure]:
        """Only the CPU's frames are worth another thread, and only if there are several."""
        on_cpu = [index for index, (_, news) in enumerate(taken) if isinstance(news, _PendingFrame)]
        converting = {index: self._converters.submit(self._to_item, *taken[index]) for index in on_cpu[1:]}
        return [
            converting[index].result() if index in converting else self._to_item(name, news)
            for index, (name, news) in enumerate(taken)
        ]

    def _to_item(self, name: str, pending: _News) -> Frame | Failure:
        if isinstance(pending, BaseException):
            raise pending
        if not isinstance(pending, _PendingFrame):
            return pending
        try:
            return to_frame(name, pending.decoded, pending.converter, self._keep_frames)
        except FFmpegError as error:
            return Failure(name, f"cannot convert a frame: {describe(error)}")

    def in_order(self, results: Iterable[Result]) -> Iterator[Result]:
        """The results as they come. A batch's frames are tracked in one round."""
        results = _with_return_events(results)
        if self._tracker is None:
            yield from results
            return
        for first in results:
            batch = [first, *islice(results, self._batch_sizes.popleft() - 1)]
            yield from (result for result in batch if isinstance(result, Failure))
            yield from self._tracker.track([result for result in batch if isinstance(result, Detections)])

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        self._converters.shutdown()
        # A read cannot be interrupted. A thread whose stream is silent ends by itself, at its time-out.
        deadline = time.monotonic() + self._close_timeout
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


def _with_return_events(results: Iterable[Result]) -> Iterator[Result]:
    """Give a camera's first result after an outage the event of its return."""
    lost_at: dict[str | None, float] = {}
    for result in results:
        if isinstance(result, CameraLost):
            lost_at.setdefault(result.source, result.events[0]["time"])
        elif isinstance(result, Detections) and result.source in lost_at:
            result.events = [_return_event(result, lost_at.pop(result.source))]
        yield result


def _return_event(first: Detections, lost_at: float) -> dict[str, Any]:
    assert first.time is not None
    seconds = round(first.time - lost_at, 6)
    log.warning("%s is back after %.1f s", first.source, seconds)
    return {"event": "back", "time": first.time, "seconds": seconds}
