"""Decoding on NVDEC. PyAV reads the container, so times, colour and faults are judged as on the CPU.

PyNvVideoCodec does not say whether a picture decoded cleanly: it only prints a line to the process's standard output.
"""

import heapq
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import av
import numpy as np

from pipeline.gpu.cuda import Gpu, call, driver, quick_call
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage, Frame, Yuv
from pipeline.video import colour
from pipeline.video.bitstream import SAMPLE_BYTES, Bitstream, NeverSupportedError, UnsupportedError
from pipeline.video.container import Video
from pipeline.video.timeline import Position

# The frames of a chunk share a buffer, and one wait for their copies.
CHUNK_FRAMES = 8
CHUNK_BYTES = 32 << 20
MAX_DELAY = 48  # packets that a decoder may swallow before it shows a frame


def _import_library() -> ModuleType:
    try:
        import PyNvVideoCodec
    except ModuleNotFoundError:
        raise NeverSupportedError("PyNvVideoCodec is not installed (pip install pynvvideocodec)") from None
    except (ImportError, OSError, RuntimeError) as error:
        hint = "a container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        raise NeverSupportedError(f"PyNvVideoCodec does not load ({str(error).splitlines()[0]}; {hint})") from None
    return PyNvVideoCodec


class Decoder:
    """NVIDIA's decoder for one video. Its frames last until the next call, and are written on `stream`.

    With `no_delay`, each packet must be one whole picture, which comes back from the same call.
    """

    def __init__(self, gpu: Gpu, codec: str, no_delay: bool = False) -> None:
        nvc = _import_library()
        self.stream = gpu.stream(urgent=no_delay)
        self._packet = nvc.PacketData()
        options = {}
        if no_delay:
            # LOW still holds back as many frames as the stream's header allows for, which may be many.
            options["latency"] = nvc.DisplayDecodeLatencyType.ZERO
            self._packet.decode_flag = nvc.VideoPacketFlag.ENDOFPICTURE  # or a picture ends when the next begins
        try:
            self._decoder = nvc.CreateDecoder(
                gpuid=gpu.ordinal,
                codec=getattr(nvc.cudaVideoCodec, codec),
                cudacontext=int(gpu.context),
                cudastream=int(self.stream.handle),
                usedevicememory=True,
                **options,
            )
        except Exception as error:  # its errors have no narrower base
            raise UnsupportedError(" ".join(str(error).split())) from None

    def __call__(self, packet: av.Packet | None, pts: int = 0) -> list[Any]:
        """The frames that are ready, in the order shown; after None, the rest. Releases the GIL."""
        data = self._packet
        data.bsl_data = 0 if packet is None else packet.buffer_ptr
        data.bsl = 0 if packet is None else packet.size
        data.pts = pts
        try:
            return self._decoder.Decode(data)
        except Exception as error:  # its errors have no narrower base
            raise UnsupportedError(" ".join(str(error).split())) from None

    def close(self) -> None:
        self.stream.synchronize()
        del self._decoder  # before its stream goes


class _ExpectedFrame(NamedTuple):
    """A frame that the decoder has yet to give. They come out in the order of these fields."""

    clock_restarts: int
    pts: int
    hidden: bool  # by an edit list


def _decode_at_once(video: Video, bitstream: Bitstream, decoder: Decoder) -> Iterator[tuple[int, Position | None]]:
    """Each decoded frame's address and position. A packet that was damaged on its way may give no frame."""
    fruitless_packets = 0
    for number, packet in enumerate(bitstream, 1):
        fruitless_packets += 1
        for frame in decoder(packet, number):
            fruitless_packets = 0
            yield frame.GetPtrToPlane(0), video.place(packet.pts)
        if fruitless_packets > MAX_DELAY:
            raise UnsupportedError("the decoder skipped frames")


def _decode_in_order(video: Video, bitstream: Bitstream, decoder: Decoder) -> Iterator[tuple[int, Position | None]]:
    """Each decoded frame's address and position, which is None if it is not to be shown."""
    expected: list[_ExpectedFrame] = []  # a heap
    clock_restarts = 0
    last_pts = None
    shift = 0  # makes the timestamps positive for the decoder; edit lists give negative ones
    for packet in chain(bitstream, [None]):
        shifted_pts = 0
        if packet is not None and packet.pts is not None:
            if last_pts is None:
                shift = 1 - packet.pts
            elif packet.is_keyframe and packet.pts < last_pts:
                clock_restarts += 1
            last_pts = packet.pts
            shifted_pts = packet.pts + shift
            heapq.heappush(expected, _ExpectedFrame(clock_restarts, packet.pts, packet.is_discard))
        for frame in decoder(packet, shifted_pts):
            if not expected:
                raise UnsupportedError("the decoder gave more frames than the video has")
            due = heapq.heappop(expected)
            pts = frame.timestamp - shift
            if pts != due.pts and video.timeline.reordered and any(pts == later.pts for later in expected):
                raise UnsupportedError("the decoder skipped frames")
            yield frame.GetPtrToPlane(0), None if due.hidden else video.place(due.pts)
        if len(expected) > (0 if packet is None else MAX_DELAY):
            raise UnsupportedError("the decoder skipped frames")


def _compare_with_cpu(surface: int, frame: av.VideoFrame, decoder: Decoder) -> None:
    """These codecs decode exactly, so any difference from the CPU's frame is a layout or a crop we do not expect."""
    sample_bytes = SAMPLE_BYTES[frame.format.name]
    luma = np.empty((frame.height, frame.width), f"<u{sample_bytes}")
    call(driver.cuMemcpyDtoHAsync, luma.ctypes.data, surface, luma.nbytes, decoder.stream.handle)
    decoder.stream.synchronize()
    if sample_bytes == 2:
        luma >>= 6
    cpu_luma = np.frombuffer(bytes(frame.planes[0]), luma.dtype).reshape(frame.height, -1)[:, : frame.width]
    if not np.array_equal(luma, cpu_luma):
        raise UnsupportedError("its first frame differs from the CPU's")


class _SurfaceLayout:
    """How NVDEC stores the frames of one video: the luma plane, and then one of interleaved U and V."""

    def __init__(self, frame: av.VideoFrame) -> None:
        self._width = frame.width
        self._height = frame.height
        self._sample_bytes = SAMPLE_BYTES[frame.format.name]
        self._luma_bytes = frame.width * frame.height * self._sample_bytes
        self._red_weight, self._blue_weight = colour.WEIGHTS[colour.matrix(frame)]
        self._full_range = colour.is_full_range(frame)
        self.orientation = colour.orientation(frame)
        self.frame_bytes = self._luma_bytes * 3 // 2

    def image_at(self, pointer: int, owner: object) -> DeviceImage:
        pointer += self._sample_bytes - 1  # deep samples fill 16 little-endian bits from the top
        return DeviceImage(
            pointer=pointer,
            width=self._width,
            height=self._height,
            row_stride=self._width * self._sample_bytes,
            pixel_stride=self._sample_bytes,
            channel_stride=0,
            orientation=self.orientation,
            yuv=Yuv(pointer + self._luma_bytes, self._red_weight, self._blue_weight, self._full_range),
            owner=owner,
        )


class Surfaces:
    """A video's frames in NVDEC's own memory. Use it on one thread, with the GPU current, and close it.

    Raises `UnsupportedError` at any point. `packets` are as for `Bitstream`.
    """

    def __init__(self, video: Video, gpu: Gpu, packets: Iterator[av.Packet] | None = None) -> None:
        _import_library()
        self._video = video
        self._bitstream = Bitstream(video, packets)
        self._layout = _SurfaceLayout(self._bitstream.first_frame)
        self.frame_bytes = self._layout.frame_bytes
        self.pixel_aspect = colour.upright_pixel_aspect(video.pixel_aspect(), self._layout.orientation)
        self._decoder = Decoder(gpu, self._bitstream.codec, self._bitstream.no_delay)

    def __iter__(self) -> Iterator[tuple[int, Position]]:
        """Each frame's address, which holds until the next is asked for, and its position."""
        decode = _decode_at_once if self._bitstream.no_delay else _decode_in_order
        for index, (surface, position) in enumerate(decode(self._video, self._bitstream, self._decoder)):
            if index == 0:
                _compare_with_cpu(surface, self._bitstream.first_frame, self._decoder)
            if position is not None:
                yield surface, position

    def copy(self, surface: int, target: int, owner: object) -> DeviceImage:
        """Start to copy a frame to the address `target`, in memory that `owner` keeps."""
        quick_call("cuMemcpyDtoDAsync_v2", target, surface, self.frame_bytes, self._decoder.stream.handle)
        return self._layout.image_at(target, owner)

    def wait_for_copies(self) -> None:
        self._decoder.stream.synchronize()

    def close(self) -> None:
        self._decoder.close()


def read_chunks(video: Video, stride: int, gpu: Gpu, pool: BufferPool) -> Iterator[list[Frame]]:
    """Every `stride`-th frame, complete in GPU memory, a few at a time. Raises `UnsupportedError` at any point."""
    with gpu.current(), closing(Surfaces(video, gpu)) as surfaces:
        chunk_frames = max(1, min(CHUNK_FRAMES, CHUNK_BYTES // surfaces.frame_bytes))
        chunk: list[Frame] = []
        for surface, position in surfaces:
            if position.number % stride:
                continue
            if not chunk:
                buffer = pool.borrow(chunk_frames * surfaces.frame_bytes)
            pixels = surfaces.copy(surface, buffer.pointer + len(chunk) * surfaces.frame_bytes, owner=buffer)
            chunk.append(Frame(video.source, position.number, position.time, pixels, None, surfaces.pixel_aspect))
            if len(chunk) == chunk_frames:
                surfaces.wait_for_copies()
                yield chunk
                chunk = []
        if chunk:
            surfaces.wait_for_copies()
            yield chunk
