"""A video file on NVDEC. A GPU may have several decoding engines, and then parts of the file decode side by side."""

from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from typing import NamedTuple

from pipeline.concurrency import LastingPool, look_ahead
from pipeline.gpu.cuda import Gpu
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage, Frame
from pipeline.video import colour, nvdec
from pipeline.video.bitstream import Bitstream
from pipeline.video.container import TRUNCATED, Video
from pipeline.video.frame_order import FrameOrder
from pipeline.video.parts import RUN_PACKETS, SHORTEST_PART, Run, runs

MOST_DECODERS = 4  # more would be faster than one interpreter takes their frames
# The frames of later parts wait on the GPU, in this much memory and at most this share of what is free.
_WAITING_BYTES = 2 << 30
_SHARE_OF_FREE_MEMORY = 1 / 8
_MOST_WAITING_FRAMES = 1024


class _DecodedRun(NamedTuple):
    run: Run
    pictures: list[tuple[int, DeviceImage]]  # each after its timestamp


class _DecoderThread:
    """A decoder, which is made when it is first needed, and the thread that gives it its runs."""

    def __init__(self, bitstream: Bitstream, gpu: Gpu, pool: BufferPool, is_first: bool) -> None:
        self._bitstream = bitstream
        self._layout = nvdec.SurfaceLayout(bitstream.first_frame)
        self._gpu = gpu
        self._pool = pool
        self._has_first_frame = is_first
        self._decoder: nvdec.Decoder | None = None
        self._thread = LastingPool(1, "pipeline-video")
        self._latest: list[Future[_DecodedRun]] = []

    def submit(self, run: Run, timestamps: list[int]) -> Future[_DecodedRun]:
        future = self._thread.submit(self._decode, run, timestamps, self._latest)
        self._latest = [future]
        return future

    def _decode(self, run: Run, timestamps: list[int], before: list[Future[_DecodedRun]]) -> _DecodedRun:
        wait(before)  # only once Python is exiting, when this runs on the caller's thread
        feed: list[tuple] = list(zip(run.packets, timestamps, strict=True))
        if run.flush:
            feed.append((None, 0))
        pictures = []
        with self._gpu.current():
            decoder = self._decoder = self._decoder or nvdec.Decoder(self._gpu, self._bitstream.codec)
            for packet, timestamp in feed:
                for frame in decoder(packet, timestamp):
                    surface = frame.GetPtrToPlane(0)
                    if self._has_first_frame:
                        self._has_first_frame = False
                        decoder.compare(surface, self._bitstream.first_frame)
                    pictures.append((frame.timestamp, self._layout.copy(surface, self._pool, decoder.stream)))
            decoder.stream.synchronize()
        return _DecodedRun(run, pictures)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        if self._decoder is not None:
            with self._gpu.current():
                self._decoder.close()


def read_chunks(video: Video, stride: int, gpu: Gpu, pool: BufferPool, open_files: int) -> Iterator[list[Frame]]:
    """Every `stride`-th frame, complete in GPU memory, a few at a time. Raises `UnsupportedError` at any point.

    The file gets its share of the GPU's engines and memory, as one of `open_files`.
    """
    nvdec.import_library()
    bitstream = Bitstream(video)
    layout = nvdec.SurfaceLayout(bitstream.first_frame)
    pixel_aspect = colour.upright_pixel_aspect(video.pixel_aspect(), layout.orientation)
    decoders, waiting_runs = _share_of_gpu(gpu, layout.frame_bytes, open_files)
    order = FrameOrder(video.timeline)
    with ExitStack() as stack:
        threads = [
            stack.enter_context(closing(_DecoderThread(bitstream, gpu, pool, is_first=number == 0)))
            for number in range(decoders)
        ]
        futures = (
            threads[run.decoder].submit(run, list(map(order.timestamp, run.packets)))
            for run in runs(bitstream, decoders)
        )
        for run, pictures in stack.enter_context(closing(look_ahead(futures, waiting_runs, keep_full=True))):
            for packet in run.packets:
                order.expect(packet)
            chunk = []
            for timestamp, pixels in pictures:
                position = order.place(timestamp, truncated=run.is_last and video.fault == TRUNCATED)
                if position is not None and position.number % stride == 0:
                    chunk.append(Frame(video.source, position.number, position.time, pixels, None, pixel_aspect))
            order.check_none_is_overdue(run.flush)
            if chunk:
                yield chunk


def _share_of_gpu(gpu: Gpu, frame_bytes: int, open_files: int) -> tuple[int, int]:
    """How many decoders a file gets, and by how many runs they may be ahead."""
    free_bytes, _ = gpu.memory()
    room = min(_WAITING_BYTES, int(free_bytes * _SHARE_OF_FREE_MEMORY)) // open_files
    frames = min(room // BufferPool.lent_size(frame_bytes), _MOST_WAITING_FRAMES)
    decoders = min(nvdec.engine_count(gpu) // open_files, MOST_DECODERS, frames // SHORTEST_PART)
    if decoders < 2:
        return 1, 1
    return decoders, frames // RUN_PACKETS
