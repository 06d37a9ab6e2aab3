"""Decoding on NVDEC. PyAV reads the container, so times, colour and truncation are judged as on the CPU."""

import heapq
import re
from collections.abc import Iterator
from itertools import chain
from types import ModuleType
from typing import Any

import av
import numpy as np
from av.bitstream import BitStreamFilterContext

from pipeline.gpu.cuda import Gpu, call, driver
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage, Frame, Yuv
from pipeline.video import colour
from pipeline.video.container import Video

# FFmpeg's name -> NVIDIA's name, the filter that gives NVDEC its form of packets, and the part of a keyframe
# that sets size and colour (the sequence parameters).
CODECS = {
    "h264": ("H264", "h264_mp4toannexb", re.compile(rb"\0\0\x01[\x27\x47\x67].*?\0\0[\0\x01]", re.S)),
    "hevc": ("HEVC", "hevc_mp4toannexb", re.compile(rb"\0\0\x01\x42\x01.*?\0\0[\0\x01]", re.S)),
    "vp9": ("VP9", None, re.compile(rb"\x49\x83\x42.{4}", re.S)),
    "av1": ("AV1", None, re.compile(rb"\A(?:\x12\0)?\x0a.{12}", re.S)),
}
SAMPLE_BYTES = {"yuv420p": 1, "yuvj420p": 1, "yuv420p10le": 2}
CHUNK_FRAMES, CHUNK_BYTES = 8, 32 << 20  # frames share a buffer and one wait for their copies
MAX_DELAY = 48  # packets that a decoder may swallow before it shows a frame


class Unsuited(Exception):
    """Why NVDEC cannot take this video, or the rest of it."""


def library() -> ModuleType:
    try:
        import PyNvVideoCodec
    except ModuleNotFoundError:
        raise Unsuited("PyNvVideoCodec is not installed (pip install pynvvideocodec)") from None
    except (ImportError, OSError, RuntimeError) as error:
        hint = "a container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        raise Unsuited(f"PyNvVideoCodec does not load ({str(error).splitlines()[0]}; {hint})") from None
    return PyNvVideoCodec


def _first_frame(codec: Any, packet: av.Packet) -> av.VideoFrame:
    try:
        return [*codec.decode(packet), *codec.decode(None)][0]
    except (av.FFmpegError, IndexError):
        raise Unsuited("a keyframe does not decode on its own") from None


def _format(decoder: str, keyframe: av.Packet) -> tuple[object, ...]:
    frame = _first_frame(av.CodecContext.create(decoder, "r"), keyframe)
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range, frame.interlaced_frame


class Bitstream:
    """A video's packets as NVDEC takes them, and its first frame from the CPU, which says what to expect."""

    def __init__(self, video: Video) -> None:
        self._video, self._packets = video, video.packets()
        name = video.stream.codec_context.codec.canonical_name
        if name not in CODECS:
            raise Unsuited(f"the codec is {name}")
        self.codec, self._filter, self._header = CODECS[name]
        start = next(self._packets, None)
        if start is None:
            raise Unsuited("it has no keyframe")
        self._start = start
        shown = av.Packet(bytes(start))  # without the flag by which an edit list hides it
        self.first = first = _first_frame(video.stream.codec_context, shown)
        if first.format.name not in SAMPLE_BYTES:
            raise Unsuited(f"the pixel format is {first.format.name}")
        if first.interlaced_frame or first.width % 2 or first.height % 2:
            raise Unsuited("it is interlaced" if first.interlaced_frame else "its width or height is odd")

    def __iter__(self) -> Iterator[av.Packet]:
        stream = self._video.stream
        packets: Iterator[av.Packet] = chain([self._start], self._packets)
        if self._filter:
            packets = chain.from_iterable(map(BitStreamFilterContext(self._filter, stream).filter, packets))
        opening, header, floor = None, None, None
        for packet in packets:
            if packet.pts is None or (floor is not None and packet.pts < floor):
                raise Unsuited("frames lack a time, or come before the first keyframe")
            if packet.is_keyframe:
                floor = packet.pts if opening is None else None
                opening = opening or packet
                found = self._header.search(memoryview(packet)[:4096])
                if found and found[0] != header:
                    # NVIDIA's decoder would silently scale the new size to the old one.
                    name = stream.codec_context.name
                    if header is not None and _format(name, packet) != _format(name, opening):
                        raise Unsuited("its size or format changes midway")
                    header = found[0]
            yield packet


class Decoder:
    """NVIDIA's decoder for one video. Its frames last until the next call, and are written on `stream`."""

    def __init__(self, gpu: Gpu, codec: str) -> None:
        nvc = library()
        self.stream = gpu.stream()
        self._packet = nvc.PacketData()
        try:
            self._decoder = nvc.CreateDecoder(
                gpuid=gpu.ordinal,
                codec=getattr(nvc.cudaVideoCodec, codec),
                cudacontext=int(gpu.context),
                cudastream=int(self.stream.handle),
                usedevicememory=True,
            )
        except Exception as error:  # its errors have no narrower base
            raise Unsuited(" ".join(str(error).split())) from None

    def __call__(self, packet: av.Packet | None, pts: int = 0) -> list[Any]:
        """The frames that are ready, in the order shown; after None, the rest. Releases the GIL."""
        data = self._packet
        data.bsl_data, data.bsl = (0, 0) if packet is None else (packet.buffer_ptr, packet.size)
        data.pts = pts
        try:
            return self._decoder.Decode(data)
        except Exception as error:  # its errors have no narrower base
            raise Unsuited(" ".join(str(error).split())) from None

    def close(self) -> None:
        self.stream.synchronize()
        del self._decoder  # before its stream goes


def _surfaces(video: Video, bitstream: Bitstream, decoder: Decoder) -> Iterator[tuple[int, int | None]]:
    """Each decoded frame's address and stamp, which is None if an edit list hides it."""
    waiting: list[tuple[int, int, bool]] = []  # frames come out in the order of their stamps
    run, latest, shift = 0, None, 0
    for packet in chain(bitstream, [None]):
        pts = 0
        if packet is not None and packet.pts is not None:
            if latest is None:
                shift = 1 - packet.pts  # edit lists give negative stamps
            elif packet.is_keyframe and packet.pts < latest:
                run += 1  # the clock restarts
            latest, pts = packet.pts, packet.pts + shift
            heapq.heappush(waiting, (run, latest, packet.is_discard))
        for frame in decoder(packet, pts):
            if not waiting:
                raise Unsuited("the decoder gave more frames than the video has")
            _, stamp, hidden = heapq.heappop(waiting)
            own = frame.timestamp - shift
            if own != stamp and video.reordered and any(own == other[1] for other in waiting):
                raise Unsuited("the decoder skipped frames")
            yield frame.GetPtrToPlane(0), None if hidden else stamp
        if len(waiting) > (0 if packet is None else MAX_DELAY):
            raise Unsuited("the decoder skipped frames")


def _check(pointer: int, first: av.VideoFrame, depth: int, decoder: Decoder) -> None:
    """These codecs decode exactly, so any difference from the CPU's frame is a layout or a crop we do not expect."""
    found = np.empty((first.height, first.width), f"<u{depth}")
    call(driver.cuMemcpyDtoHAsync, found.ctypes.data, pointer, found.nbytes, decoder.stream.handle)
    decoder.stream.synchronize()
    wanted = np.frombuffer(bytes(first.planes[0]), found.dtype).reshape(first.height, -1)[:, : first.width]
    if not np.array_equal(found >> 6 if depth == 2 else found, wanted):
        raise Unsuited("its first frame differs from the CPU's")


def chunks(video: Video, stride: int, gpu: Gpu, pool: BufferPool) -> Iterator[list[Frame]]:
    """Every `stride`-th frame, complete in GPU memory, a few at a time. Raises `Unsuited` at any point."""
    library()
    bitstream = Bitstream(video)
    first = bitstream.first
    width, height, depth = first.width, first.height, SAMPLE_BYTES[first.format.name]
    luma = width * height * depth
    size, high = luma * 3 // 2, depth - 1  # deep samples fill 16 little-endian bits from the top
    count = max(1, min(CHUNK_FRAMES, CHUNK_BYTES // size))
    layout = (width, height, width * depth, depth, 0, colour.orientation(first))
    conversion = (*colour.WEIGHTS[colour.matrix(first)], colour.is_full_range(first))
    with gpu.current():
        decoder = Decoder(gpu, bitstream.codec)
        try:
            chunk: list[Frame] = []
            for index, (surface, stamp) in enumerate(_surfaces(video, bitstream, decoder)):
                if index == 0:
                    _check(surface, first, depth, decoder)
                at = None if stamp is None else video.place(stamp)
                if at is None or at[0] % stride:
                    continue
                if not chunk:
                    lease = pool.borrow(count * size)
                target = lease.pointer + len(chunk) * size
                call(driver.cuMemcpyDtoDAsync, target, surface, size, decoder.stream.handle)
                pixels = DeviceImage(target + high, *layout, Yuv(target + luma + high, *conversion), lease)
                chunk.append(Frame(video.source, *at, pixels))
                if len(chunk) == count:
                    decoder.stream.synchronize()
                    yield chunk
                    chunk = []
            if chunk:
                decoder.stream.synchronize()
                yield chunk
        finally:
            decoder.close()
