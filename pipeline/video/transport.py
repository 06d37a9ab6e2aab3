"""What the 188-byte packets of an MPEG transport stream (ISO 13818-1) tell about lost data."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

PACKET_BYTES = 188
SYNC = 0x47
_PROGRAM_TABLE_PID = 0
_SPACINGS = (188, 192, 204)  # some variants put 4 bytes before each packet, or 16 after it
_PACKETS_PER_READ = 1 << 14


class Findings(NamedTuple):
    damaged: bool
    may_end_inside_a_frame: bool  # its last packet of video is full, while one that ends a frame nearly never is


def is_truncated(file: BinaryIO, size: int) -> bool:
    """Whether the file ends inside a packet."""
    file.seek(max(0, size - 1024))
    tail = file.read()
    last_syncs = {188: -188, 192: -188, 204: -204}
    return not any(set(tail[last_syncs[spacing] :: -spacing]) == {SYNC} for spacing in _SPACINGS)


def inspect(path: str, video_pid: int, possible_joins: Iterable[int], gaps: Sequence[range]) -> Findings:
    """Check the packets' sync bytes, error flags and continuity counters.

    Args:
        path: the file.
        video_pid: the identifier of the video's packets.
        possible_joins: the offsets at which another file may have been appended, so that a counter jumps harmlessly.
        gaps: the spans of bytes, in order, across which the video's clock skips frames.
    """
    damaged = False
    video = _Counter(video_pid)
    table = _Counter(_PROGRAM_TABLE_PID)
    with Path(path).open("rb") as file:
        start, spacing = _find_packets(file.read(1 << 16))
        join_indexes = {round((offset - start) / spacing) for offset in possible_joins}
        file.seek(start)
        for packets in _read_packets(file, spacing):
            damaged |= bool((packets[:, 0] != SYNC).any())
            damaged |= any(not jump.follows_an_end or jump.after not in join_indexes for jump in video.follow(packets))
            # The video's own counter misses one loss in 16.
            for jump in table.follow(packets):
                span = range(start + jump.before * spacing, start + jump.after * spacing)
                damaged |= not jump.repeats and _overlaps(gaps, span)
    return Findings(damaged or video.has_error_flag, may_end_inside_a_frame=not _is_padded(video.last_packet).all())


class _Jump(NamedTuple):
    """Two packets of one identifier whose counters do not follow each other."""

    before: int  # the packets' indexes in the file
    after: int
    repeats: bool  # the counter stays the same, as in the tables of some muxers
    follows_an_end: bool  # of a frame, as far as padding shows, or of a file, since the counter starts at 0 again


class _Counter:
    """Follows the continuity counter of one packet identifier through a file."""

    def __init__(self, pid: int) -> None:
        self.has_error_flag = False
        self.last_packet = np.empty((0, PACKET_BYTES), np.uint8)
        self._last_index = np.empty(0, np.intp)
        self._pid = pid
        self._packet_count = 0

    def follow(self, packets: np.ndarray) -> list[_Jump]:
        """The jumps, up to the end of the file's next packets, that the stream does not announce."""
        pids = (packets[:, 1].astype(np.uint16) & 0x1F) << 8 | packets[:, 2]
        has_payload = packets[:, 3] & 0x10 > 0
        rows = np.flatnonzero((pids == self._pid) & has_payload)
        own = np.concatenate([self.last_packet, packets[rows]])
        indexes = np.concatenate([self._last_index, self._packet_count + rows])
        self.has_error_flag |= bool((own[:, 1] & 0x80).any())
        self.last_packet = own[-1:]
        self._last_index = indexes[-1:]
        self._packet_count += len(packets)

        counters = own[:, 3] & 0x0F
        steps = (counters[1:] - counters[:-1]) & 0x0F
        announces_jump = _has_adaptation_field(own) & (own[:, 4] > 0) & (own[:, 5] & 0x80 > 0)
        follows_an_end = _is_padded(own[:-1]) | (counters[1:] == 0)
        return [
            _Jump(int(indexes[row]), int(indexes[row + 1]), bool(steps[row] == 0), bool(follows_an_end[row]))
            for row in np.flatnonzero((steps != 1) & ~announces_jump[1:])
        ]


def _overlaps(spans: Sequence[range], other: range) -> bool:
    index = bisect_right(spans, other.start, key=attrgetter("stop"))
    return index < len(spans) and spans[index].start < other.stop


def _read_packets(file: BinaryIO, spacing: int) -> Iterator[np.ndarray]:
    """The whole packets from the file's position on, as [N,188] bytes."""
    while True:
        data = file.read(_PACKETS_PER_READ * spacing)
        if len(data) < PACKET_BYTES:
            return
        windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8), PACKET_BYTES)
        yield windows[::spacing]


def _find_packets(head: bytes) -> tuple[int, int]:
    """The first packet's offset, and how far apart they are. A capture may begin inside a packet."""
    for start in range(len(head)):
        for spacing in _SPACINGS:
            if set(head[start : start + 8 * spacing : spacing]) == {SYNC}:
                # Packets that would fit before it have been destroyed, and are read too.
                return start % spacing, spacing
    return 0, PACKET_BYTES


def _has_adaptation_field(packets: np.ndarray) -> np.ndarray:
    return packets[:, 3] & 0x20 > 0


def _is_padded(packets: np.ndarray) -> np.ndarray:
    """Whether each packet is filled up with stuffing, as the last one of a frame is unless it happens to be full."""
    field_lengths = np.minimum(packets[:, 4], 183)
    last_of_field = packets[np.arange(len(packets)), 4 + field_lengths]
    return _has_adaptation_field(packets) & ((field_lengths < 2) | (last_of_field == 0xFF))
