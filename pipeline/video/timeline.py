"""The number and time of each frame, from timestamps that may be missing, restart, or be stored out of order."""

from typing import NamedTuple

import av


class Position(NamedTuple):
    """A frame's place in its video."""

    number: int  # from 0
    time: float  # seconds from the first frame


class Timeline:
    """Give `note_packet` the packets in stored order, and `place` the frames in the order shown."""

    def __init__(self, stream: av.VideoStream) -> None:
        self.interval = 1 / float(stream.guessed_rate or stream.average_rate or 25)  # seconds between frames
        self.tick = float(stream.time_base or self.interval)  # seconds in one unit of a timestamp
        self.frame_count = 0
        self.time = -self.interval  # of the latest frame
        self.stored_seconds = 0.0  # how long the packets so far take to play
        self.reordered = False  # the timestamps show that frames are stored out of order
        self._stream = stream
        self._packet_count = 0  # without those that an edit list hides
        self._last_pts: int | None = None
        self._highest_pts: int | None = None
        self._last_dts: int | None = None
        self._origin_pts: int | None = None  # the timestamp that stands for `_origin_time`
        self._origin_time = 0.0

    def note_packet(self, packet: av.Packet) -> None:
        if packet.pts is not None:
            if self._last_pts is not None and packet.pts < self._last_pts:
                self.reordered = True
            self._last_pts = packet.pts
            if self._highest_pts is None:
                self._highest_pts = packet.pts
            self.stored_seconds += max(0, packet.pts - self._highest_pts) * self.tick
            self._highest_pts = max(self._highest_pts, packet.pts)
        self._last_dts = packet.dts
        if not packet.is_discard:
            self._packet_count += 1

    def place(self, pts: int | None, truncated: bool) -> Position | None:
        """The position of the next frame shown. None for one that follows frames lost to a truncation."""
        time = self.time + self.interval
        if pts is not None:
            if self._origin_pts is None or self._time_of(pts) < self.time - 1e-9:
                # The start, or a clock that restarts, as in joined files.
                self._origin_pts = pts
                self._origin_time = time
            time = self._time_of(pts)
            if truncated and self._may_follow_lost_frames(pts, time):
                return None
        self.time = time
        self.frame_count += 1
        return Position(self.frame_count - 1, round(time, 6))

    def _time_of(self, pts: int) -> float:
        return self._origin_time + (pts - (self._origin_pts or 0)) * self.tick

    def _may_follow_lost_frames(self, pts: int, time: float) -> bool:
        """B-frames are stored after a frame that they precede, so a cut can take them and leave that one."""
        if not self.reordered:  # the timestamps cannot tell
            return self.frame_count >= self._packet_count - self._stream.codec_context.reorder_depth
        return self._last_dts is not None and pts > self._last_dts and time - self.time > 1.5 * self.interval
