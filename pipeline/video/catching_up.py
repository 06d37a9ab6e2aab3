"""Keeping a camera's frames recent when its decoder is too slow for all of them.

A decoder needs every packet since the last keyframe, so the only way to catch up is to skip to a later one.
"""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import av

from pipeline.video.packet_queue import PacketQueue
from pipeline.video.timeline import Timeline

# Both in seconds.
MAX_LAG = 1.0
_CAUGHT_UP = 0.25


class _LagMeter:
    """Compares the packets' timestamps with the time at which they are taken."""

    def __init__(self, tick: float) -> None:
        self._tick = tick
        self._least_offset = math.inf

    def lag(self, packet: av.Packet) -> float:
        """Seconds by which this packet is later than the most punctual one so far."""
        if packet.pts is None:
            return 0.0
        offset = time.monotonic() - packet.pts * self._tick
        self._least_offset = min(self._least_offset, offset)
        return offset - self._least_offset


def recent_packets(
    packets: Iterator[av.Packet], timeline: Timeline, on_skip: Callable[[int], None]
) -> Generator[av.Packet, None, None]:
    """The packets, without those that the caller is too slow for. `on_skip` is told how many are left out.

    A camera's clock may be wrong, so a lag only starts a thread that reads ahead. Packets are skipped if they pile
    up there. Close this generator before the video.
    """
    meter = _LagMeter(timeline.tick)
    for packet in packets:
        is_late = meter.lag(packet) > MAX_LAG
        yield packet
        if not is_late:
            continue
        with closing(PacketQueue(packets)) as queue:
            for queued in queue:
                if meter.lag(queued) < _CAUGHT_UP:
                    queue.stop()
                yield queued
                backlog = max(len(queue.ready) * timeline.interval, queue.waited)  # the interval may be a guess
                if backlog > MAX_LAG and (count := queue.skip_to_newest_keyframe()):
                    on_skip(count)
