"""Getting a batch's pixels onto the GPU: JPEGs through nvJPEG, and everything else through pinned memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pipeline.gpu.cuda import Gpu, Stream
from pipeline.gpu.kernels.scan import ScanKernel
from pipeline.gpu.memory import Buffer, PinnedBuffer, at_least
from pipeline.gpu.nvjpeg import BatchDecoder, Codec
from pipeline.images import bulk
from pipeline.images.jpeg import JpegHeader, gpu_header
from pipeline.images.pictures import DeviceImage
from pipeline.spec import Canvas

# What a stager holds at a time, of files and of their pixels. A JPEG that is larger on its own is decoded on the CPU.
FILE_BYTES = 64 << 20
PIXEL_BYTES = 256 << 20


class Jpeg(NamedTuple):
    """A file in a stager's pinned memory."""

    item: int  # its index in the batch
    start: int
    size: int
    header: JpegHeader
    pitch: int  # the bytes of a decoded row
    decoded_size: int


def groups(jpegs: Iterable[Jpeg]) -> Iterator[list[Jpeg]]:
    """Split JPEGs into runs whose pixels a stager can hold at once."""
    group: list[Jpeg] = []
    used = 0
    for jpeg in jpegs:
        if used + jpeg.decoded_size > PIXEL_BYTES:
            yield group
            group = []
            used = 0
        group.append(jpeg)
        used += jpeg.decoded_size
    if group:
        yield group


@lru_cache(1)
def _noise(height: int, width: int) -> bytes:
    import simplejpeg

    return simplejpeg.encode_jpeg(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8), 60)


class Stager:
    """For one thread at a time, with the GPU's CUDA context current. Results last until the same method's next call."""

    def __init__(self, gpu: Gpu, codec: Codec | None) -> None:
        self._gpu = gpu
        self._codec = codec
        self._stream = gpu.stream(urgent=True)
        self._decoder: BatchDecoder | None = None
        self._scan: ScanKernel | None = None
        self._files: PinnedBuffer | None = None  # pinned, or nvJPEG would copy each file once more, and wait for that
        self._decoded: Buffer | None = None
        self._uploaded: PinnedBuffer | None = None
        self._uploading = False

    def warm_up(self, count: int, canvas: Canvas) -> None:
        """Decode `count` noisy JPEGs, so that every buffer is there, and large enough for most photos."""
        if self._codec:
            jpegs, _ = self.load([(0, _noise(canvas.height, canvas.width))] * count)
            for group in groups(jpegs):
                self.decode(group, spin=True)

    def load(self, items: Sequence[tuple[int, str | bytes]]) -> tuple[list[Jpeg], list[int]]:
        """Read the first of these paths or encoded images, each with its index, as many as there is room for.

        Returns those that are JPEGs for nvJPEG, and the indices of the others.
        """
        spans = bulk.gather([file for _, file in items], FILE_BYTES, self._reserve)
        memory = self._reserve(0).data.cast("B")
        jpegs = []
        others = []
        for (index, _), (start, size) in zip(items, spans, strict=False):
            header = gpu_header(memory[start : start + size])
            if header is not None:
                pitch = (3 * header.width + 255) // 256 * 256
                decoded_size = pitch * header.height
                if decoded_size <= PIXEL_BYTES:
                    jpegs.append(Jpeg(index, start, size, header, pitch, decoded_size))
                    continue
            others.append(index)
        return jpegs, others

    def _reserve(self, size: int) -> np.ndarray:
        """The pinned memory for files, with room for `size` bytes. What it holds is kept when it grows."""
        earlier = self._files
        self._files = at_least(self._gpu, earlier, size + 1, PinnedBuffer)
        if earlier is not None and earlier is not self._files:
            self._files.host[: earlier.size] = earlier.host
        return self._files.host

    def decode(self, jpegs: Sequence[Jpeg], spin: bool) -> list[DeviceImage | None]:
        """Decode loaded JPEGs. None stands for a file that may be damaged, and for all if nvJPEG turns them down."""
        assert self._codec and self._files
        _, file_starts, file_sizes, headers, pitches, decoded_sizes = zip(*jpegs, strict=True)
        self._decoded = at_least(self._gpu, self._decoded, sum(decoded_sizes), Buffer)
        pointers = list(accumulate(decoded_sizes[:-1], initial=self._decoded.pointer))
        starts = np.array(file_starts, np.int64)
        sizes = np.array(file_sizes, np.int64)
        self._decoder = self._decoder or BatchDecoder(self._codec)
        self._scan = self._scan or ScanKernel(self._gpu, self._stream)

        self._scan.start(self._files, starts, sizes)
        accepted = self._decoder.decode(starts + self._files.host_pointer, sizes, pointers, pitches, spin)
        are_whole = self._scan.result(spin)
        if not accepted:
            self._decoder = None
            return [None] * len(jpegs)
        return [
            DeviceImage(pointer, width, height, pitch, 3, 1, orientation) if is_whole else None
            for pointer, (width, height, orientation), pitch, is_whole in zip(
                pointers, headers, pitches, are_whole, strict=True
            )
        ]

    def upload(self, arrays: Sequence[np.ndarray]) -> list[DeviceImage]:
        """Start to copy HWC BGR arrays, which must last until they are used. `hand_over` has to follow."""
        starts = list(accumulate((array.size for array in arrays), initial=0))
        memory = self._uploaded = at_least(self._gpu, self._uploaded, starts[-1], PinnedBuffer)
        if len(arrays) == 1 and arrays[0].flags.c_contiguous:
            memory.fill(self._stream, arrays[0])  # the driver overlaps its own copy to pinned memory with the transfer
        else:
            bulk.concatenate(arrays, memory.host)
            memory.upload(self._stream, starts[-1])
        self._uploading = True
        images = []
        for array, start in zip(arrays, starts, strict=False):
            height, width, _ = array.shape
            red = memory.pointer + start + 2
            images.append(DeviceImage(red, width, height, 3 * width, pixel_stride=3, channel_stride=-1))
        return images

    def hand_over(self, stream: Stream) -> None:
        """Make `stream` wait for the last upload."""
        if self._uploading:
            stream.wait_for(self._stream)
            self._uploading = False
