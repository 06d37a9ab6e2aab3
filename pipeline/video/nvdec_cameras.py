"""A camera on NVDEC: each frame is handed on as soon as the decoder gives it."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain

import av

from pipeline.gpu.cuda import Gpu
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import Frame
from pipeline.video import colour, nvdec
from pipeline.video.bitstream import Bitstream, UnsupportedError
from pipeline.video.container import TRUNCATED, Video
from pipeline.video.frame_order import MAX_DELAY, FrameOrder
from pipeline.video.timeline import Position

# Each frame's address in the decoder's memory, and its position if it is to be shown.
_Surfaces = Iterator[tuple[int, Position | None]]


def read_frames(video: Video, name: str, packets: Iterator[av.Packet], gpu: Gpu, pool: BufferPool) -> Iterator[Frame]:
    """The frames of a camera's packets from a keyframe on, in GPU memory. Raises `UnsupportedError` at any point."""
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
                pixels = decoder.copy(surface, layout, pool)
                decoder.stream.synchronize(spin=False)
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
