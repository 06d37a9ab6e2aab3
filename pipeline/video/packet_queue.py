"""Reading a stream's packets on a thread, so that a slow decoder does not leave them in the network's buffers."""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import av

from pipeline.prefetch import Prefetcher

MAX_BYTES = 64 << 20


class _Arrival(NamedTuple):
    packet: av.Packet
    time: float  # on the monotonic clock


def _size_of(arrival: _Arrival) -> int:
    return arrival.packet.size


class PacketQueue(Prefetcher[_Arrival]):
    """Iterate over it for the packets. Call `close` before their video is closed."""

    thread_name = "pipeline-video"
    join_seconds = None  # a video must not be closed while it is being read

    def __init__(self, packets: Iterator[av.Packet]) -> None:
        self.waited = 0.0  # seconds, of the packet that was taken last
        arrivals = (_Arrival(packet, time.monotonic()) for packet in packets)
        super().__init__(arrivals, sys.maxsize, MAX_BYTES, _size_of, nullcontext())

    def __iter__(self) -> Iterator[av.Packet]:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.ready or self.ended)
                if not self.ready:
                    break
                arrival = self._take()
            self.waited = time.monotonic() - arrival.time
            yield arrival.packet
        if self.error is not None:
            raise self.error

    def skip_to_newest_keyframe(self) -> int:
        """Drop the packets that wait before the last keyframe, if there is one. Returns their number."""
        with self.changed:
            keyframes = (index for index, arrival in enumerate(self.ready) if arrival.packet.is_keyframe)
            count = max(keyframes, default=0)
            for _ in range(count):
                self._take()
        return count

    def _take(self) -> _Arrival:
        arrival = self.ready.popleft()
        self.release(_size_of(arrival))
        return arrival
