"""From video sources to batches of frames."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Protocol

from pipeline.errors import require
from pipeline.images.pictures import Frame
from pipeline.results import Failure, Result
from pipeline.video import is_live

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

FILES_AT_ONCE = 8


class Feed(Protocol):
    """The frames of several sources that are decoded together."""

    live: bool  # the newest frame wins, so a batch should be taken only when it can run at once

    def batches(self, size: int) -> Iterator[list[Frame | Failure]]:
        """The frames, up to `size` at a time. A source that cannot be read any further gives a `Failure`."""

    def in_order(self, results: Iterable[Result]) -> Iterator[Result]:
        """Sort `results`, which has one for each item of `batches`, into the order in which they are reported."""

    def close(self) -> None:
        """Stop decoding."""


def open_feeds(
    sources: Iterable[str], *, stride: int, keep_frames: bool, gpu: "Gpu | None", bit_depth: int | None = None
) -> Iterator[Feed]:
    """A feed for each run of files, and for each run of live sources. The caller closes each before the next."""
    require("av", "video")
    from pipeline.video.live import Cameras
    from pipeline.video.reader import Reader
    from pipeline.video.recorded import Recordings

    # Results that carry their frames are too large to wait on disk, so those files take turns.
    at_once = 1 if keep_frames else FILES_AT_ONCE
    for live, group in groupby(sources, is_live):
        if live:
            yield Cameras(group, stride, keep_frames)
        else:
            yield Recordings(group, Reader(stride, keep_frames, gpu), at_once)
