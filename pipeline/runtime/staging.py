"""Getting a batch's pixels onto the GPU: JPEGs through nvJPEG, and everything else through pinned memory."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from pipeline.media.jpeg import JpegHeader, gpu_header
from pipeline.media.pictures import DeviceImage
from pipeline.runtime.cuda import Buffer, Gpu, Mirror, grown
from pipeline.runtime.launch import ScanCheck
from pipeline.runtime.nvjpeg import BatchDecoder, Codec
from pipeline.spec import Canvas


def decoded_size(header: JpegHeader) -> int:
    return _pitch(header) * header.height


def _pitch(header: JpegHeader) -> int:
    return (3 * header.width + 255) & ~255


@lru_cache(1)
def _noise(height: int, width: int) -> bytes:
    import simplejpeg

    return simplejpeg.encode_jpeg(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8), 60)


class Stager:
    """For one thread at a time, with the GPU's CUDA context current. Images last until the same method's next call."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, gpu.stream(urgent=True)
        self._jpeg_tools: tuple[BatchDecoder, ScanCheck] | None = None
        self._decoded: Buffer | None = None
        self._uploaded: Mirror | None = None

    def warm_up(self, codec: Codec | None, batch: int, canvas: Canvas) -> None:
        """Decode a batch of noisy JPEGs, so that every buffer is there, and large enough for most photos."""
        if codec and (header := gpu_header(file := _noise(canvas.height, canvas.width))):
            self.decode(codec, [file] * batch, [header] * batch, True)

    def decode(
        self, codec: Codec, files: Sequence[bytes], headers: Sequence[JpegHeader], spin: bool
    ) -> list[DeviceImage | None]:
        """None stands for a file that may be damaged, and for all of a batch that nvJPEG turns down."""
        *starts, size = accumulate(map(decoded_size, headers), initial=0)
        self._decoded = memory = grown(self._gpu, self._decoded, size, Buffer)
        pointers, pitches = [memory.pointer + start for start in starts], list(map(_pitch, headers))
        decoder, check = self._jpeg_tools = self._jpeg_tools or (
            BatchDecoder(codec),
            ScanCheck(self._gpu, self._stream),
        )
        check.start(files)
        taken, sound = decoder.decode(files, pointers, pitches, spin), check.result(spin)
        if not taken:
            self._jpeg_tools = None
        return [
            DeviceImage(pointer, header.width, header.height, pitch, 3, 1, header.orientation)
            if taken and whole
            else None
            for pointer, pitch, header, whole in zip(pointers, pitches, headers, sound, strict=True)
        ]

    def upload(self, arrays: Sequence[np.ndarray], spin: bool) -> list[DeviceImage]:
        """HWC BGR arrays."""
        *starts, size = accumulate((array.size for array in arrays), initial=0)
        self._uploaded = memory = grown(self._gpu, self._uploaded, size, Mirror)
        images = []
        for array, start in zip(arrays, starts, strict=True):
            height, width, _ = array.shape
            np.copyto(np.ndarray(array.shape, np.uint8, memory.host, start), array)
            images.append(DeviceImage(memory.pointer + start + 2, width, height, 3 * width, 3, -1))
        memory.upload(self._stream, size)
        self._stream.synchronize(spin)
        return images
