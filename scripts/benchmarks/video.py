"""Pieces of the video benchmark: a long clip from a short one, and the speed of NVDEC with nothing around it."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av

from pipeline.backends.tensorrt.engine import open_gpu
from pipeline.video.bitstream import Bitstream
from pipeline.video.container import Video


def loop(clip: Path, times: int, out: Path) -> int:
    """Write the clip's video `times` times over, without encoding it again. Returns the number of frames."""
    frames = 0
    offset = 0
    with av.open(str(out), "w") as output:
        with av.open(str(clip)) as source:
            stream = output.add_stream_from_template(source.streams.video[0])
        for _ in range(times):
            length = 0
            with av.open(str(clip)) as source:
                for packet in source.demux(video=0):
                    if packet.pts is None or packet.dts is None:
                        continue
                    length += packet.duration or 0
                    packet.pts += offset
                    packet.dts += offset
                    packet.stream = stream
                    output.mux(packet)
                    frames += 1
            offset += length
    return frames


def loops_in_an_hour(clip: Path) -> int:
    with av.open(str(clip)) as container:
        if not container.duration:
            raise RuntimeError(f"{clip} does not say how long it is")
        return math.ceil(3600 * av.time_base / container.duration)


def nvdec_alone(clip: Path, copies: int) -> float:
    """Frames per second over `copies` of a clip, a thread for each. Packets are read beforehand; frames go unused."""
    from pipeline.video.nvdec import Decoder

    gpu = open_gpu(0)
    with Video(str(clip)) as video:
        bitstream = Bitstream(video)
        all_packets = list(bitstream)

    def decode(packets: list[av.Packet]) -> int:
        with gpu.current():
            decoder = Decoder(gpu, bitstream.codec)
            frames = sum(len(decoder(packet, packet.pts or 0)) for packet in packets)
            frames += len(decoder(None))
            decoder.close()
        return frames

    decode(all_packets[:8])  # loads NVIDIA's libraries
    with ThreadPoolExecutor(copies) as threads:
        start = time.perf_counter()
        total = sum(threads.map(decode, [all_packets] * copies))
        return total / (time.perf_counter() - start)
