"""Decoding on NVDEC. PyAV reads the container, so times, colour and faults are judged as on the CPU.

PyNvVideoCodec does not say whether a picture decoded cleanly: it only prints a line to the process's standard output.
"""

import heapq
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import av
import numpy as np
from av.bitstream import BitStreamFilterContext

from pipeline.gpu.cuda import Gpu, call, driver, quick_call
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage, Frame, Yuv
from pipeline.video import colour
from pipeline.video.container import Video
from pipeline.video.timeline import Position


class NvdecFormat(NamedTuple):
    nvidia_name: str
    packet_filter: str | None  # gives NVDEC its form of packets
    sequence_header: re.Pattern[bytes]  # the part of a keyframe that sets size and colour


# By FFmpeg's name.
CODECS = {
    "h264": NvdecFormat("H264", "h264_mp4toannexb", re.compile(rb"\0\0\x01[\x27\x47\x67].*?\0\0[\0\x01]", re.S)),
    "hevc": NvdecFormat("HEVC", "hevc_mp4toannexb", re.compile(rb"\0\0\x01\x42\x01.*?\0\0[\0\x01]", re.S)),
    "vp9": NvdecFormat("VP9", None, re.compile(rb"\x49\x83\x42.{4}", re.S)),
    "av1": NvdecFormat("AV1", None, re.compile(rb"\A(?:\x12\0)?\x0a.{12}", re.S)),
}
SAMPLE_BYTES = {"yuv420p": 1, "yuvj420p": 1, "yuv420p10le": 2}
# The frames of a chunk share a buffer, and one wait for their copies.
CHUNK_FRAMES = 8
CHUNK_BYTES = 32 << 20
MAX_DELAY = 48  # packets that a decoder may swallow before it shows a frame
_START_CODES = (b"\0\0\x01", b"\0\0\0\x01")


class UnsupportedError(Exception):
    """Why NVDEC cannot take this video, or the rest of it."""


class NeverSupportedError(UnsupportedError):
    """A cause that will not pass, so that it is no use to try again at a later keyframe."""


def _import_library() -> ModuleType:
    try:
        import PyNvVideoCodec
    except ModuleNotFoundError:
        raise NeverSupportedError("PyNvVideoCodec is not installed (pip install pynvvideocodec)") from None
    except (ImportError, OSError, RuntimeError) as error:
        hint = "a container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        raise NeverSupportedError(f"PyNvVideoCodec does not load ({str(error).splitlines()[0]}; {hint})") from None
    return PyNvVideoCodec


def _decode_alone(codec: Any, packet: av.Packet) -> av.VideoFrame:
    try:
        return [*codec.decode(packet), *codec.decode(None)][0]
    except (av.FFmpegError, IndexError):
        raise UnsupportedError("a keyframe does not decode on its own") from None


def _picture_format(decoder_name: str, keyframe: av.Packet, with_order: bool) -> tuple[object, ...]:
    """All that has to stay the same throughout a video. `with_order` includes whether frames are reordered."""
    codec: Any = av.CodecContext.create(decoder_name, "r")
    frame = _decode_alone(codec, keyframe)
    shape = (frame.width, frame.height, codec.sample_aspect_ratio, frame.interlaced_frame)
    return *shape, frame.format.name, frame.colorspace, frame.color_range, with_order and codec.has_b_frames


def copy_of(packet: av.Packet, prefix: bytes = b"") -> av.Packet:
    """A packet with the same content, times and side data, after `prefix`."""
    copy = av.Packet(prefix + bytes(packet))
    copy.pts = packet.pts
    copy.dts = packet.dts
    copy.is_keyframe = packet.is_keyframe
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    return copy


def has_no_delay(video: Video) -> bool:
    """Whether it is a camera each of whose packets holds the next frame to show, which NVDEC can then give at once."""
    codec = video.stream.codec_context
    shows_every_picture = codec.codec.canonical_name in ("h264", "hevc")
    return video.is_camera and shows_every_picture and not codec.has_b_frames


class Bitstream:
    """A video's packets as NVDEC takes them, and its first frame from the CPU, which says what to expect.

    `packets` are the video's from a keyframe on, if the caller reads them itself.
    """

    def __init__(self, video: Video, packets: Iterator[av.Packet] | None = None) -> None:
        self._stream = video.stream
        self._is_camera = video.is_camera
        self._packets = packets or video.packets()
        name = video.stream.codec_context.codec.canonical_name
        if name not in CODECS:
            raise NeverSupportedError(f"the codec is {name}")
        self._codec = CODECS[name]
        self.codec = self._codec.nvidia_name
        first_packet = next(self._packets, None)
        if first_packet is None:
            raise UnsupportedError("it has no keyframe")
        self._first_packet = first_packet

        shown = av.Packet(bytes(first_packet))  # without the flag by which an edit list hides it
        frame = _decode_alone(video.stream.codec_context, shown)
        if frame.format.name not in SAMPLE_BYTES:
            raise NeverSupportedError(f"the pixel format is {frame.format.name}")
        if frame.interlaced_frame:
            raise NeverSupportedError("it is interlaced")
        if frame.width % 2 or frame.height % 2:
            raise NeverSupportedError("its width or height is odd")
        if frame.is_corrupt:
            raise UnsupportedError("its first frame is damaged")
        self.first_frame = frame
        self.no_delay = has_no_delay(video)

    def _converted(self) -> Iterator[av.Packet]:
        first = self._first_packet
        if not self._codec.packet_filter:
            return chain([first], self._packets)
        headers = self._stream.codec_context.extradata or b""
        if self._is_camera and headers.startswith(_START_CODES):
            # The filter would change nothing. Some cameras send their headers only while connecting.
            if not self._codec.sequence_header.search(memoryview(first)[:4096]):
                first = copy_of(first, headers)
            return chain([first], self._packets)
        packet_filter = BitStreamFilterContext(self._codec.packet_filter, self._stream)
        return chain.from_iterable(map(packet_filter.filter, chain([first], self._packets)))

    def __iter__(self) -> Iterator[av.Packet]:
        first_keyframe = None
        header = None
        earliest_pts = None  # holds until the second keyframe
        for packet in self._converted():
            if not self.no_delay and (packet.pts is None or (earliest_pts is not None and packet.pts < earliest_pts)):
                if self._is_camera and packet.pts is not None and not packet.is_keyframe:
                    continue  # it needs frames from before the camera was joined
                raise UnsupportedError("frames lack a time, or come before the first keyframe")
            if packet.is_keyframe:
                earliest_pts = None
                if first_keyframe is None:
                    first_keyframe = packet
                    earliest_pts = packet.pts
                found = self._codec.sequence_header.search(memoryview(packet)[:4096])
                if found and found[0] != header:
                    if header is not None:
                        self._check_same_format(packet, first_keyframe)
                    header = found[0]
            yield packet

    def _check_same_format(self, keyframe: av.Packet, first_keyframe: av.Packet) -> None:
        """NVIDIA's decoder would silently scale a new size to the old one."""
        name = self._stream.codec_context.name
        if _picture_format(name, keyframe, self.no_delay) != _picture_format(name, first_keyframe, self.no_delay):
            raise UnsupportedError("its size or format changes midway")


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
