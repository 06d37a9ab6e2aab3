"""Getting a batch's pixels onto the GPU: JPEGs through nvJPEG, and everything else through pinned memory."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from pipeline.media.jpeg import JpegHeader
from pipeline.media.pictures import DeviceImage
from pipeline.runtime.cuda import Buffer, Gpu, Mirror, grown
from pipeline.runtime.nvjpeg import BatchDecoder, Codec


def decoded_size(header: JpegHeader) -> int:
    return _pitch(header) * header.height


def _pitch(header: JpegHeader) -> int:
    return (3 * header.width + 255) & ~255


class Stager:
    """For one thread at a time, with the GPU's CUDA context current. Images last until the same method's next call."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, gpu.stream(urgent=True)
        self._decoder: BatchDecoder | None = None
        self._decoded: Buffer | None = None
        self._uploaded: Mirror | None = None

    def decode(
        self, codec: Codec, files: Sequence[bytes], headers: Sequence[JpegHeader], spin: bool
    ) -> list[DeviceImage] | None:
        """None if nvJPEG turns the batch down."""
        *starts, size = accumulate(map(decoded_size, headers), initial=0)
        self._decoded = memory = grown(self._gpu, self._decoded, size, Buffer)
        self._decoder = self._decoder or BatchDecoder(codec)
        pointers, pitches = [memory.pointer + start for start in starts], list(map(_pitch, headers))
        if not self._decoder.decode(files, pointers, pitches, spin):
            self._decoder = None
            return None
        return [
            DeviceImage(pointer, header.width, header.height, pitch, 3, 1, header.orientation)
            for pointer, pitch, header in zip(pointers, pitches, headers, strict=True)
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
