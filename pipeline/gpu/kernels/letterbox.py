"""The launcher of letterbox.cu, which lays a batch of images on their canvases."""

import math
import struct
from collections.abc import Sequence

from pipeline.geometry import Placement
from pipeline.gpu.cuda import Gpu, Stream
from pipeline.gpu.kernels.compiler import Kernel
from pipeline.gpu.memory import PinnedBuffer
from pipeline.images.pictures import DeviceImage, Yuv

_IMAGE = struct.Struct("QQqqqiffi10i")  # the kernel's `Image`
_NO_CHROMA = Yuv(0, 0, 0, False)
_ROWS_PER_THREAD = 4  # the kernel's ROWS
_THREADS = 256


class LetterboxKernel:
    """Takes up to `batch` images at a time, of any sizes, strides and orientations."""

    def __init__(self, gpu: Gpu, batch: int) -> None:
        self._kernel = Kernel(gpu, "letterbox", "ppiiii")
        self._table = PinnedBuffer(gpu, batch * _IMAGE.size)

    def load(self, images: Sequence[DeviceImage], placements: Sequence[Placement]) -> None:
        """Name the images of the next launch or replay. The slots after them become blank canvases."""
        table = self._table.host
        memory = table.data
        for slot, (image, placement) in enumerate(zip(images, placements, strict=True)):
            yuv = image.yuv or _NO_CHROMA
            _IMAGE.pack_into(
                memory,
                slot * _IMAGE.size,
                image.pointer,
                yuv.pointer,
                image.row_stride,
                image.pixel_stride,
                image.channel_stride,
                image.orientation,
                yuv.red,
                yuv.blue,
                yuv.full_range,
                *image.upright_size,
                *placement,
            )
        table[len(images) * _IMAGE.size :] = 0

    def enqueue(self, stream: Stream, output: int, shape: tuple[int, ...], pad: int, half: bool = False) -> None:
        """Write [B,3,H,W] at the device address `output`, in FP32 or with `half` in FP16."""
        batch, _, height, width = shape
        self._table.upload(stream, batch * _IMAGE.size)
        threads_per_image = math.ceil(height / _ROWS_PER_THREAD) * width
        grid = (math.ceil(threads_per_image / _THREADS), batch)
        self._kernel.launch(stream, grid, _THREADS, self._table.pointer, output, height, width, pad, half)
