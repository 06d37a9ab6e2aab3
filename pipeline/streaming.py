"""One call of `Detector.stream`: it feeds images and video frames to the queue, and yields their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline import batching
from pipeline.batching import BatchQueue
from pipeline.concurrency import in_groups, look_ahead
from pipeline.gpu.neighbours import caller_state
from pipeline.prefetch import Prefetcher
from pipeline.results import Result
from pipeline.video import is_live

if TYPE_CHECKING:
    from pipeline.video.feed import Feed

_NEXT_FILE_SECONDS = 0.05  # for which a video file waits for another to be decoded beside it
_CLOSED_CHECK_SECONDS = 0.25


class VideoSource(NamedTuple):
    """An input that gives frames."""

    name: str


def copied_bytes(item: Any) -> int:
    """The size of an item that is an array's copy at its full size, as tiles and kept frames need. Else 0."""
    return item.nbytes if isinstance(item, np.ndarray) else 0


def _is_video(item: Any) -> bool:
    return isinstance(item, VideoSource)


def _is_image(item: Any) -> bool:
    return not isinstance(item, VideoSource)


@dataclass(frozen=True)
class Streamer:
    """Takes items for a back end, and `VideoSource`s."""

    queue: BatchQueue
    submit: Callable[[list[Any]], Future[Iterable[Result]]]
    open_feeds: Callable[[Iterable[str]], Iterator["Feed"]]
    batch: int  # the items that make a full batch
    group: int  # the most items to submit together
    depth: int  # submissions to keep under way

    def from_list(self, items: Iterable[Any]) -> Iterator[Result]:
        """The results of items that are all at hand."""
        for are_videos, run in groupby(items, _is_video):
            if are_videos:
                yield from self._videos(video.name for video in run)
            else:
                yield from self._in_order(in_groups(run, self.group), self.depth)

    def from_iterator(self, items: Iterator[Any]) -> Iterator[Result]:
        """The results of items that may be slow to come, each as soon as it is there."""
        inputs = Prefetcher(items, self.group, batching.MAX_COPIED_BYTES, copied_bytes, caller_state())
        try:
            while True:
                yield from self._arriving_images(inputs)
                if not inputs.ready:
                    break
                yield from self._videos(self._arriving_videos(inputs))
        finally:
            if not self.queue.is_inherited:
                inputs.close()
        if inputs.error is not None:
            raise inputs.error

    def _in_order(self, groups: Iterable[list[Any]], depth: int) -> Generator[Result, None, None]:
        with closing(look_ahead(map(self.submit, groups), depth)) as finished:
            for results in finished:
                yield from results
                self.queue.check_process()

    def _videos(self, names: Iterable[str]) -> Iterator[Result]:
        for feed in self.open_feeds(names):
            results = self._in_rounds(feed) if feed.live else self._in_order(feed.batches(self.batch), self.depth)
            with closing(feed), closing(results):
                yield from feed.in_order(results)

    def _in_rounds(self, feed: "Feed") -> Generator[Result, None, None]:
        """Run the newest frames of all cameras side by side, and take no more until their results are out."""
        for frames in feed.batches(self.batch * self.depth):
            yield from self._in_order(in_groups(frames, self.batch), self.depth)

    def _arriving_images(self, inputs: Prefetcher) -> Iterator[Result]:
        """The results of the images up to the next video, or to the end."""
        pending: deque[Future[Iterable[Result]]] = deque()

        def can_submit() -> bool:
            if not inputs.ready or _is_video(inputs.ready[0]) or len(pending) > self.depth:
                return False
            return len(inputs.ready) >= self.batch or not pending or inputs.ended

        def can_yield() -> bool:
            return bool(pending) and pending[0].done()

        def has_ended() -> bool:
            return not pending and (_is_video(inputs.ready[0]) if inputs.ready else inputs.ended)

        try:
            while True:
                self._wait(inputs, lambda: can_submit() or can_yield() or has_ended())
                if can_submit():
                    pending.append(self._submit_ready(inputs))
                elif can_yield():
                    yield from pending.popleft().result()
                else:
                    return
        finally:
            for future in pending:
                future.cancel()

    def _submit_ready(self, inputs: Prefetcher) -> Future[Iterable[Result]]:
        items = inputs.take_while(_is_image, self.group)
        size = sum(map(copied_bytes, items))
        future = self.submit(items)
        future.add_done_callback(lambda _: inputs.release(size))
        return future

    def _arriving_videos(self, inputs: Prefetcher) -> Iterator[str]:
        """The videos at the front. Consecutive live sources are watched together, however slowly they are named."""
        while videos := inputs.take_while(_is_video, 1):
            yield videos[0].name
            if is_live(videos[0].name):
                self._wait(inputs, lambda: bool(inputs.ready) or inputs.ended)
            else:
                with inputs.changed:
                    inputs.changed.wait_for(lambda: inputs.ready or inputs.ended, _NEXT_FILE_SECONDS)

    def _wait(self, inputs: Prefetcher, condition: Callable[[], bool]) -> None:
        """Wait for `condition`, but not for an input that a closed detector could not take."""
        self.queue.check_process()
        with inputs.changed:
            while not inputs.changed.wait_for(condition, _CLOSED_CHECK_SECONDS):
                self.queue.check_open()
