"""A camera's frames from NVDEC while it can give them, and from the CPU in between, all on one connection."""

import math
import time
from collections.abc import Generator, Iterator

import av

from pipeline.errors import InternalError, OutOfMemoryError
from pipeline.gpu.cuda import Gpu
from pipeline.images.pictures import Frame
from pipeline.video import nvdec_cameras
from pipeline.video.bitstream import NeverSupportedError, UnsupportedError, copy_of, has_no_delay
from pipeline.video.container import DecodedFrame, Video
from pipeline.video.opening import describe
from pipeline.video.reader import FallbackWarnings

# Seconds on the CPU before NVDEC is tried again. They double with each failure.
SHORTEST_STAY = 2.0
LONGEST_STAY = 300.0
RESERVED_BYTES = 512 << 20  # no decoder is made with less GPU memory free, since the detector may need more


class _Packets:
    """A connection's packets, in stretches that each begin with a keyframe and go to one decoder."""

    def __init__(self, packets: Iterator[av.Packet]) -> None:
        self._packets = packets
        self._keyframe: av.Packet | None = None  # with which the next stretch begins, if it has been read already

    def next_keyframe(self) -> av.Packet | None:
        """The first packet of the next stretch, or None if the connection has ended."""
        if self._keyframe is None:
            self._keyframe = next((packet for packet in self._packets if packet.is_keyframe), None)
        return self._keyframe

    def for_nvdec(self) -> Iterator[av.Packet]:
        """All the rest. If the decoder stops at a keyframe, the next stretch begins with that one."""
        while self._keyframe is not None:
            yield copy_of(self._keyframe)  # a filter empties what it is given
            self._keyframe = None
            for packet in self._packets:
                if packet.is_keyframe:
                    self._keyframe = packet
                    break
                yield packet

    def for_cpu(self, until: float) -> Iterator[av.Packet]:
        """Those before the first later keyframe that comes after `until`, on the monotonic clock."""
        assert self._keyframe is not None
        yield self._keyframe
        self._keyframe = None
        for packet in self._packets:
            if packet.is_keyframe and time.monotonic() >= until:
                self._keyframe = packet
                return
            yield packet


class CameraDecoders:
    """Decodes the cameras of one feed, each on the thread that asks for its frames."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.copier = nvdec_cameras.FrameCopier(gpu)
        self._warnings = FallbackWarnings()

    def frames(
        self, video: Video, all_packets: Iterator[av.Packet], name: str
    ) -> Generator[Frame | DecodedFrame, None, None]:
        """One connection's frames: a `Frame` from NVDEC, which `copier` completes, or the CPU's `DecodedFrame`."""
        packets = _Packets(all_packets)
        stay = SHORTEST_STAY
        while (keyframe := packets.next_keyframe()) is not None:
            until = 0.0
            # Reordered frames need their times, and RTSP's first has none.
            if keyframe.pts is not None or has_no_delay(video):
                start = time.monotonic()
                try:
                    yield from self._on_nvdec(video, name, packets)
                    return
                except (UnsupportedError, OutOfMemoryError, InternalError, av.FFmpegError) as error:
                    self._warnings.warn(name, _reason(error))
                    if time.monotonic() - start > LONGEST_STAY:
                        stay = SHORTEST_STAY
                    until = math.inf if isinstance(error, NeverSupportedError) else time.monotonic() + stay
                    stay = min(2 * stay, LONGEST_STAY)
            if packets.next_keyframe() is not None:
                yield from video.frames(packets.for_cpu(until))

    def _on_nvdec(self, video: Video, name: str, packets: _Packets) -> Iterator[Frame]:
        free_bytes, _ = self._gpu.memory()
        if free_bytes < RESERVED_BYTES:
            raise OutOfMemoryError
        video.reset_decoder()
        yield from nvdec_cameras.read_frames(video, name, packets.for_nvdec(), self.copier)


def _reason(error: Exception) -> str:
    if isinstance(error, OutOfMemoryError):
        return "the GPU has too little free memory"
    return describe(error) if isinstance(error, av.FFmpegError) else str(error)
