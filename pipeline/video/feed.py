"""From video sources to batches of frames."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Protocol

from pipeline.errors import require
from pipeline.images.pictures import Frame
from pipeline.results import Failure, Result
from pipeline.video.animations import PageReader
from pipeline.video.kinds import Kind, kind_of
from pipeline.video.recorded import Recordings
from pipeline.video.rounds import RoundTracker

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
    sources: Iterable[str],
    *,
    stride: int,
    keep_frames: bool,
    gpu: "Gpu | None",
    bit_depth: int | None = None,
    tracker: RoundTracker | None = None,
    check_open: Callable[[], None] = lambda: None,
) -> Iterator[Feed]:
    """Yield a feed for each run of sources of one kind: video files, animations, or streams and webcams.

    The caller closes each feed before it asks for the next.

    Args:
        sources: paths, URLs and webcams for which `is_video` holds.
        stride: every `stride`-th frame is used.
        keep_frames: each frame carries its pixels in `Frame.image`.
        gpu: where NVDEC decodes, or None for the CPU.
        bit_depth: the bits in use in the 16-bit samples of a TIFF's pages.
        tracker: `in_order` puts the frames' results through it, while the decoders are still busy.
        check_open: called now and then while all cameras are silent. It ends the wait by raising.

    Raises:
        PipelineError: a source needs PyAV, which is not installed.
    """
    # Results that carry their frames are too large to wait on disk, so those files take turns.
    at_once = 1 if keep_frames else FILES_AT_ONCE
    for kind, group in groupby(sources, kind_of):
        if kind in (Kind.PAGES, Kind.OTHER):  # OTHER: the file has changed or gone since `is_video` was asked
            yield Recordings(group, PageReader(stride, keep_frames, bit_depth).read, at_once, tracker)
            continue

        require("av", "video")
        from pipeline.video.live import Cameras
        from pipeline.video.reader import VideoReader

        if kind is Kind.LIVE:
            yield Cameras(group, stride, keep_frames, check_open, gpu, tracker)
        else:
            yield Recordings(group, VideoReader(stride, keep_frames, gpu).read, at_once, tracker)
