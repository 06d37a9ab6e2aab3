"""Pieces of the video benchmark: a long clip from a short one, and the speed of NVDEC with nothing around it."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av

from pipeline.gpu.cuda import Gpu
from pipeline.video.container import Video
from pipeline.video.nvdec import Bitstream, Decoder


def loop(clip: Path, times: int, out: Path) -> Path:
    """Write the clip's video `times` times over, without encoding it again."""
    with av.open(str(out), "w") as output:
        stream, offset = None, 0
        for _ in range(times):
            with av.open(str(clip)) as source:
                stream = stream or output.add_stream_from_template(source.streams.video[0])
                length = 0
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        length += packet.duration or 0
                        packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                        output.mux(packet)
            offset += length
    return out


def decoder_alone(paths: Sequence[Path | str], ordinal: int = 0) -> float:
    """Frames per second over all files, a thread for each. Packets are read beforehand, and frames are not used."""
    gpu = Gpu(ordinal)

    def load(path: Path | str) -> tuple[str, list[av.Packet]]:
        with Video(str(path)) as video:
            bitstream = Bitstream(video)
            return bitstream.codec, list(bitstream)

    def decode(codec: str, packets: list[av.Packet]) -> int:
        with gpu.current():
            decoder = Decoder(gpu, codec)
            frames = sum(len(decoder(packet, packet.pts or 0)) for packet in packets) + len(decoder(None))
            decoder.close()
        return frames

    loaded = {path: load(path) for path in set(paths)}
    codec, packets = loaded[paths[0]]
    decode(codec, packets[:8])  # loads NVIDIA's libraries
    with ThreadPoolExecutor(len(paths)) as threads:
        start = time.perf_counter()
        frames = sum(threads.map(lambda path: decode(*loaded[path]), paths))
        return frames / (time.perf_counter() - start)
