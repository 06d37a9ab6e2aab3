"""Decoding on NVDEC. PyAV reads the container, so times, colour and faults are judged as on the CPU.

PyNvVideoCodec does not say whether a picture decoded cleanly: it only prints a line to the process's standard output.
"""

import ctypes
import sys
from types import ModuleType
from typing import Any

import av
import numpy as np

from pipeline.gpu.cuda import Gpu, Stream, call, driver, quick_call
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage, Yuv
from pipeline.video import colour
from pipeline.video.bitstream import SAMPLE_BYTES, NeverSupportedError, UnsupportedError

# For the driver's cuvidGetDecoderCaps. PyNvVideoCodec has that too, but makes a whole CUDA context for each call.
_DRIVER_LIBRARY = "nvcuvid.dll" if sys.platform == "win32" else "libnvcuvid.so.1"
_H264 = 4
_CHROMA_420 = 1
_ENGINE_COUNT_OFFSET = 25  # of nNumNVDECs, a byte in CUVIDDECODECAPS


def import_library() -> ModuleType:
    try:
        import PyNvVideoCodec
    except ModuleNotFoundError:
        raise NeverSupportedError("PyNvVideoCodec is not installed (pip install pynvvideocodec)") from None
    except (ImportError, OSError, RuntimeError) as error:
        hint = "a container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        raise NeverSupportedError(f"PyNvVideoCodec does not load ({str(error).splitlines()[0]}; {hint})") from None
    return PyNvVideoCodec


def engine_count(gpu: Gpu) -> int:
    """How many videos the GPU decodes at once at full speed, or 0 if the driver does not say."""
    capabilities = (ctypes.c_uint32 * 32)(_H264, _CHROMA_420)
    with gpu.current():
        ctypes.CDLL(_DRIVER_LIBRARY).cuvidGetDecoderCaps(capabilities)
    return bytes(capabilities)[_ENGINE_COUNT_OFFSET]


class SurfaceLayout:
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

    def copy(self, surface: int, pool: BufferPool, stream: Stream) -> DeviceImage:
        """Start to copy a frame out of a decoder's memory."""
        buffer = pool.borrow(self.frame_bytes)
        quick_call("cuMemcpyDtoDAsync_v2", buffer.pointer, surface, self.frame_bytes, stream.handle)
        pointer = buffer.pointer + self._sample_bytes - 1  # deep samples fill 16 little-endian bits from the top
        return DeviceImage(
            pointer=pointer,
            width=self._width,
            height=self._height,
            row_stride=self._width * self._sample_bytes,
            pixel_stride=self._sample_bytes,
            channel_stride=0,
            orientation=self.orientation,
            yuv=Yuv(pointer + self._luma_bytes, self._red_weight, self._blue_weight, self._full_range),
            owner=buffer,
        )


class Decoder:
    """NVIDIA's decoder for one video. Its frames last until the next call, and are written on `stream`.

    With `no_delay`, each packet must be one whole picture, which comes back from the same call.
    """

    def __init__(self, gpu: Gpu, codec: str, no_delay: bool = False) -> None:
        nvc = import_library()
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

    def compare(self, surface: int, frame: av.VideoFrame) -> None:
        """These codecs decode exactly, so any difference from the CPU's frame is a layout or crop we do not expect."""
        sample_bytes = SAMPLE_BYTES[frame.format.name]
        luma = np.empty((frame.height, frame.width), f"<u{sample_bytes}")
        call(driver.cuMemcpyDtoHAsync, luma.ctypes.data, surface, luma.nbytes, self.stream.handle)
        self.stream.synchronize()
        if sample_bytes == 2:
            luma >>= 6
        cpu_luma = np.frombuffer(bytes(frame.planes[0]), luma.dtype).reshape(frame.height, -1)[:, : frame.width]
        if not np.array_equal(luma, cpu_luma):
            raise UnsupportedError("its first frame differs from the CPU's")

    def close(self) -> None:
        self.stream.synchronize()
        del self._decoder  # before its stream goes
