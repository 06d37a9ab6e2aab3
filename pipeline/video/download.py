"""Video from a web server that gives no length. Only its pace tells a recording from a live stream."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import av

from pipeline.video.container import Video
from pipeline.video.packet_queue import PacketQueue

MAX_LAG = 10.0  # seconds that the detector may fall behind what may be live, before frames are dropped
BURST_SECONDS = 0.5  # a live server starts by sending its latest frames at once
PACE_SECONDS = 2.0  # the least time over which the pace is measured

# Seconds of video for each second of waiting, in a live stream. Without timestamps, 25 frames count as a second.
_LIVE_PACE = (0.8, 1.25)
_LIVE_PACE_WITHOUT_TIMESTAMPS = (0.0, 2.5)
_FORMATS_WITHOUT_TIMESTAMPS = ("h264", "hevc", "mjpeg", "jpeg_pipe")


class _Progress(NamedTuple):
    arrival: float  # on the monotonic clock
    video_seconds: float


class Download:
    """Reads a video's packets in a thread, so that their pace is the server's and not the detector's."""

    def __init__(self, video: Video) -> None:
        self._video = video
        self._after_burst: _Progress | None = None
        self._latest: _Progress | None = None
        self.packets = PacketQueue(self._timed_packets())

    @property
    def has_live_pace(self) -> bool:
        """Whether the video has been arriving about as fast as it plays."""
        if self.packets.was_full or self._after_burst is None or self._latest is None:
            return False
        waited = self._latest.arrival - self._after_burst.arrival
        played = self._latest.video_seconds - self._after_burst.video_seconds
        slowest, fastest = _LIVE_PACE
        if self._video.format_name in _FORMATS_WITHOUT_TIMESTAMPS:
            slowest, fastest = _LIVE_PACE_WITHOUT_TIMESTAMPS
        return waited >= PACE_SECONDS and slowest <= played / waited <= fastest

    @property
    def is_falling_behind(self) -> bool:
        """Whether it seems live and the detector cannot keep up, so that keeping every frame would never end."""
        return self.packets.waited > MAX_LAG and not self.packets.ended and self.has_live_pace

    def close(self) -> None:
        """Stop reading. Call it before the video is closed."""
        self.packets.close()

    def _timed_packets(self) -> Iterator[av.Packet]:
        start = time.monotonic()
        for packet in self._video.packets():
            self._latest = _Progress(time.monotonic(), self._video.timeline.stored_seconds)
            if self._after_burst is None and self._latest.arrival - start >= BURST_SECONDS:
                self._after_burst = self._latest
            yield packet
