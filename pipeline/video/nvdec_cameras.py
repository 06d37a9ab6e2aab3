"""A camera on NVDEC: each frame is handed on as soon as the decoder gives it."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain

import av

from pipeline.gpu.cuda import Gpu
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage, Frame
from pipeline.video import colour, nvdec
from pipeline.video.bitstream import Bitstream, UnsupportedError
from pipeline.video.container import TRUNCATED, Video
from pipeline.video.frame_order import MAX_DELAY, FrameOrder
from pipeline.video.timeline import Position

# Each frame's address in the decoder's memory, and its position if it is to be shown.
_Surfaces = Iterator[tuple[int, Position | None]]


class FrameCopier:
    """Copies the frames of many cameras out of their decoders, so that one wait serves a whole batch of them.

    All copies are on one stream. So the buffer of a dropped frame can be lent again before its copy has ended.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._pool = BufferPool(gpu)
        self._stream = gpu.stream(urgent=True)

    def start(self, decoder: nvdec.Decoder, surface: int, layout: nvdec.SurfaceLayout) -> DeviceImage:
        """A frame that is complete after the next `wait`. The decoder may go on at once."""
        self._stream.wait_for(decoder.stream)
        pixels = layout.copy(surface, self._pool, self._stream)
        decoder.stream.wait_for(self._stream)
        return pixels

    def wait(self) -> None:
        with self.gpu.current():
            self._stream.synchronize(spin=False)


def read_frames(video: Video, name: str, packets: Iterator[av.Packet], copier: FrameCopier) -> Iterator[Frame]:
    """The frames of a camera's packets from a keyframe on. Raises `UnsupportedError` at any point."""
    gpu = copier.gpu
    nvdec.import_library()
    bitstream = Bitstream(video, packets)
    layout = nvdec.SurfaceLayout(bitstream.first_frame)
    pixel_aspect = colour.upright_pixel_aspect(video.pixel_aspect(), layout.orientation)
    decode = _decode_at_once if bitstream.no_delay else _decode_in_order
    with gpu.current(), closing(nvdec.Decoder(gpu, bitstream.codec, bitstream.no_delay)) as decoder:
        for index, (surface, position) in enumerate(decode(video, bitstream, decoder)):
            if index == 0:
                decoder.compare(surface, bitstream.first_frame)
            if position is not None:
                pixels = copier.start(decoder, surface, layout)
                yield Frame(name, position.number, position.time, pixels, None, pixel_aspect)


def _decode_at_once(video: Video, bitstream: Bitstream, decoder: nvdec.Decoder) -> _Surfaces:
    """A packet that was damaged on its way may give no frame."""
    fruitless_packets = 0
    for number, packet in enumerate(bitstream, 1):
        fruitless_packets += 1
        for frame in decoder(packet, number):
            fruitless_packets = 0
            yield frame.GetPtrToPlane(0), video.place(packet.pts)
        if fruitless_packets > MAX_DELAY:
            raise UnsupportedError("the decoder skipped frames")


def _decode_in_order(video: Video, bitstream: Bitstream, decoder: nvdec.Decoder) -> _Surfaces:
    order = FrameOrder(video.timeline)
    for packet in chain(bitstream, [None]):
        timestamp = 0
        if packet is not None:
            timestamp = order.timestamp(packet)
            order.expect(packet)
        for frame in decoder(packet, timestamp):
            yield frame.GetPtrToPlane(0), order.place(frame.timestamp, truncated=video.fault == TRUNCATED)
        order.check_none_is_overdue(flushed=packet is None)
