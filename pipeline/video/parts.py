"""Dealing a file's packets out to several decoders, in parts that each decode on their own. This needs no GPU."""

from collections.abc import Iterator
from typing import NamedTuple

import av

from pipeline.video.bitstream import Bitstream

RUN_PACKETS = 8  # that are decoded in one go, with one wait for their frames' copies
SHORTEST_PART = 32  # packets; a decoder idles at the start and the end of each part


class Run(NamedTuple):
    """Consecutive packets for one decoder."""

    decoder: int
    packets: list[av.Packet]
    flush: bool  # its part ends here, so the decoder has to give the frames that it holds
    is_last: bool


def runs(bitstream: Bitstream, decoders: int) -> Iterator[Run]:
    """All packets, in order. The last run has none, so its frames are only those that a cut may have affected."""
    decoder = 0
    part_length = 0
    packets: list[av.Packet] = []
    for packet in bitstream:
        if decoders > 1 and part_length >= SHORTEST_PART and bitstream.starts_afresh(packet):
            yield Run(decoder, packets, flush=True, is_last=False)
            decoder = (decoder + 1) % decoders
            part_length = 0
            packets = []
        packets.append(packet)
        part_length += 1
        if len(packets) == RUN_PACKETS:
            yield Run(decoder, packets, flush=False, is_last=False)
            packets = []
    yield Run(decoder, packets, flush=False, is_last=False)
    yield Run(decoder, [], flush=True, is_last=True)
