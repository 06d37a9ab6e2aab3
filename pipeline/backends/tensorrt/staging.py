"""Getting a batch's pixels onto the GPU: JPEGs through nvJPEG, and everything else through pinned memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pipeline.backends.tensorrt.launch import ScanCheck
from pipeline.gpu.cuda import Buffer, Gpu, Mirror, Stream, grown
from pipeline.gpu.nvjpeg import BatchDecoder, Codec
from pipeline.images import bulk
from pipeline.images.jpeg import JpegHeader, gpu_header
from pipeline.images.pictures import DeviceImage
from pipeline.spec import Canvas

# What a stager holds at a time, of files and of their pixels. A JPEG that is larger on its own is decoded on the CPU.
FILE_BYTES, PIXEL_BYTES = 64 << 20, 256 << 20
_OPENCV_ROW = (1 << 31) - 1  # bytes


class Jpeg(NamedTuple):
    """A file in a stager's pinned memory."""

    number: int  # in its batch
    start: int
    size: int
    header: JpegHeader
    pitch: int  # the bytes of a decoded row
    decoded_size: int


def groups(jpegs: Iterable[Jpeg]) -> Iterator[list[Jpeg]]:
    """Runs that a stager can decode at once."""
    group, used = list[Jpeg](), 0
    for jpeg in jpegs:
        if used + jpeg.decoded_size > PIXEL_BYTES:
            yield group
            group, used = [], 0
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
        self._gpu, self._codec, self._stream = gpu, codec, gpu.stream(urgent=True)
        self._jpeg_tools: tuple[BatchDecoder, ScanCheck] | None = None
        self._files: Mirror | None = None  # pinned, or nvJPEG would copy each file once more, and wait for that
        self._decoded: Buffer | None = None
        self._uploaded: Mirror | None = None
        self._uploading = False

    def warm_up(self, batch: int, canvas: Canvas) -> None:
        """Decode a batch of noisy JPEGs, so that every buffer is there, and large enough for most photos."""
        if self._codec:
            for group in groups(self.load([(0, _noise(canvas.height, canvas.width))] * batch)[0]):
                self.decode(group, True)

    def load(self, items: Sequence[tuple[int, str | bytes]]) -> tuple[list[Jpeg], list[int]]:
        """Take in the first numbered paths or encoded images, as many as there is room for.

        Returns those that are JPEGs for nvJPEG, and the numbers of the others.
        """
        numbers, jobs, others, end = [], [], [], 0
        for (number, item), size in zip(items, bulk.sizes(item for _, item in items), strict=True):
            if not 0 < size <= FILE_BYTES:
                others.append(number)
            elif end + size <= FILE_BYTES:
                numbers.append(number)
                jobs.append((item, end, size))
                end += size
            else:
                break
        files = self._files = grown(self._gpu, self._files, end + 1, Mirror)
        view, jpegs = files.host.data.cast("B"), []
        for number, (_, start, size), whole in zip(numbers, jobs, bulk.gather(files.host, jobs), strict=True):
            header = gpu_header(view[start : start + size]) if whole else None
            if header and (pitch := (3 * header.width + 255) & ~255) * header.height <= PIXEL_BYTES:
                jpegs.append(Jpeg(number, start, size, header, pitch, pitch * header.height))
            else:
                others.append(number)
        return jpegs, others

    def decode(self, jpegs: Sequence[Jpeg], spin: bool) -> list[DeviceImage | None]:
        """None stands for a file that may be damaged, and for all of a batch that nvJPEG turns down."""
        assert self._codec and self._files
        _, starts, sizes, headers, pitches, decoded_sizes = zip(*jpegs, strict=True)
        *offsets, size = accumulate(decoded_sizes, initial=0)
        self._decoded = memory = grown(self._gpu, self._decoded, size, Buffer)
        pointers, spans = [memory.pointer + offset for offset in offsets], np.array([starts, sizes], np.int64)
        self._jpeg_tools = self._jpeg_tools or (BatchDecoder(self._codec), ScanCheck(self._gpu, self._stream))
        decoder, check = self._jpeg_tools
        check.start(self._files, spans)
        taken = decoder.decode(spans[0] + self._files.address, spans[1], pointers, pitches, spin)
        sound = check.result(spin)
        if not taken:
            self._jpeg_tools = None
        return [
            DeviceImage(pointer, header.width, header.height, pitch, 3, 1, header.orientation)
            if taken and whole
            else None
            for pointer, pitch, header, whole in zip(pointers, pitches, headers, sound, strict=True)
        ]

    def upload(self, arrays: Sequence[np.ndarray]) -> list[DeviceImage]:
        """Start to copy HWC BGR arrays, which must last until they are used. `hand_over` has to follow."""
        starts = list(accumulate((array.size for array in arrays), initial=0))
        self._uploaded = memory = grown(self._gpu, self._uploaded, starts[-1], Mirror)
        if len(arrays) == 1 and arrays[0].flags.c_contiguous:
            memory.fill(self._stream, arrays[0])  # the driver overlaps its own copy to pinned memory with the transfer
        else:
            import cv2  # it copies many arrays in one call, without the interpreter's lock

            step = max(1, _OPENCV_ROW // max(array.size for array in arrays))
            for first in range(0, len(arrays), step):
                rows = [array.reshape(1, -1) for array in arrays[first : first + step]]
                cv2.hconcat(rows, memory.host[None, starts[first] : starts[first + len(rows)]])
            memory.upload(self._stream, starts[-1])
        self._uploading = True
        return [
            DeviceImage(memory.pointer + start + 2, width, height, 3 * width, 3, -1)
            for (height, width, _), start in zip((array.shape for array in arrays), starts, strict=False)
        ]

    def hand_over(self, stream: Stream) -> None:
        """Make `stream` wait for the last upload."""
        if self._uploading:
            stream.wait_for(self._stream)
            self._uploading = False
