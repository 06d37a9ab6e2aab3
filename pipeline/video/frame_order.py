"""Which of a video's frames each picture from NVDEC is. The decoder silently skips those that it cannot make."""

import heapq
from typing import NamedTuple

import av

from pipeline.video.bitstream import UnsupportedError
from pipeline.video.timeline import Position, Timeline

MAX_DELAY = 48  # packets that a decoder may swallow before it shows a frame


class _ExpectedFrame(NamedTuple):
    """A frame that the decoder has yet to give. They come out in the order of these fields."""

    clock_restarts: int
    pts: int
    hidden: bool  # by an edit list


class FrameOrder:
    """Follows a decoder. Tell it each packet that has gone in, and then each picture that has come out."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._expected: list[_ExpectedFrame] = []  # a heap
        self._clock_restarts = 0
        self._last_pts: int | None = None
        self._shift: int | None = None

    def timestamp(self, packet: av.Packet) -> int:
        """The packet's timestamp for the decoder, which takes no negative ones. Edit lists give those."""
        assert packet.pts is not None
        if self._shift is None:
            self._shift = 1 - packet.pts
        return packet.pts + self._shift

    def expect(self, packet: av.Packet) -> None:
        assert packet.pts is not None
        if packet.is_keyframe and self._last_pts is not None and packet.pts < self._last_pts:
            self._clock_restarts += 1
        self._last_pts = packet.pts
        heapq.heappush(self._expected, _ExpectedFrame(self._clock_restarts, packet.pts, packet.is_discard))

    def place(self, timestamp: int, truncated: bool) -> Position | None:
        """The position of the decoder's next picture, or None if it is not to be shown.

        `truncated` says that the packets have ended, and that the video was cut short there.
        """
        if not self._expected or self._shift is None:
            raise UnsupportedError("the decoder gave more frames than the video has")
        due = heapq.heappop(self._expected)
        pts = timestamp - self._shift
        if pts != due.pts and self._timeline.reordered and any(pts == later.pts for later in self._expected):
            raise UnsupportedError("the decoder skipped frames")
        return None if due.hidden else self._timeline.place(due.pts, truncated)

    def check_none_is_overdue(self, flushed: bool) -> None:
        """A decoder that has been `flushed` has given all that it will."""
        if len(self._expected) > (0 if flushed else MAX_DELAY):
            raise UnsupportedError("the decoder skipped frames")
