"""From video sources to results, by way of the detector's batching."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import TYPE_CHECKING

from pipeline.errors import require
from pipeline.images.pictures import Frame
from pipeline.results import Failure, Result
from pipeline.video import is_live

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

# Gives one result for each item, in order. With True it may take batches ahead of the results that it has given.
Run = Callable[[Iterable[list[Frame | Failure]], bool], Iterator[Result]]
FILES_AT_ONCE = 8


def detect(
    sources: Iterable[str], run: Run, *, batch: int, stride: int, keep_frames: bool, gpu: "Gpu | None"
) -> Iterator[Result]:
    """A result for every `stride`-th frame: file after file, while consecutive live sources interleave."""
    require("av", "video")
    from pipeline.video.live import Cameras
    from pipeline.video.reader import Reader
    from pipeline.video.recorded import Recordings

    # Results that carry their frames are too large to wait on disk, so those files take turns.
    at_once = 1 if keep_frames else FILES_AT_ONCE
    for live, group in groupby(sources, is_live):
        feed: Cameras | Recordings
        if live:
            feed = Cameras(group, stride, keep_frames)
        else:
            feed = Recordings(group, Reader(stride, keep_frames, gpu), at_once)
        with closing(feed):
            results = run(feed.batches(batch), not live)
            try:
                yield from feed.in_order(results) if isinstance(feed, Recordings) else results
            finally:
                if isinstance(results, Generator):
                    results.close()
