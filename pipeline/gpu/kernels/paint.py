"""The launcher of paint.cu, which draws boxes and labels on images in GPU memory."""

import struct

import numpy as np

from pipeline.gpu.cuda import Gpu, Stream
from pipeline.gpu.kernels.compiler import Kernel
from pipeline.gpu.memory import ArrayLayout, PackedArrays
from pipeline.images.pictures import DeviceImage

_THREADS = 512
# The kernel's structures.
_IMAGE = struct.Struct("Q5i4x")
_SHAPE = struct.Struct("11i")

Box = tuple[int, int, int, int]  # x1, y1, x2, y2, of which the last two are outside
Colour = tuple[int, int, int]  # BGR


class Painting:
    """What is to be drawn on some images. Add an image's shapes from the bottom one up, and then the image."""

    def __init__(self) -> None:
        self.images: list[bytes] = []
        self.shapes: list[bytes] = []
        self.texts = bytearray()
        self._first_shape = 0

    def add_outline(self, box: Box, colour: Colour, thickness: int) -> None:
        """The line lies inside the box."""
        self.shapes.append(_SHAPE.pack(*box, *colour, thickness, 0, 0, 0))

    def add_label(self, box: Box, colour: Colour, ink: int, text: bytes, text_rows: int) -> None:
        """`text` is the coverage with the grey level `ink`, column by column. It is at least as large as the box."""
        self.shapes.append(_SHAPE.pack(*box, *colour, 0, ink, len(self.texts), text_rows))
        self.texts += text

    def add_image(self, image: DeviceImage) -> None:
        """It must be upright, interleaved RGB."""
        shapes = (self._first_shape, len(self.shapes))
        self.images.append(_IMAGE.pack(image.pointer, image.width, image.height, image.row_stride, *shapes))
        self._first_shape = len(self.shapes)


class PaintKernel:
    """For one thread at a time. The stream must have finished one painting before the next starts."""

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        self._gpu = gpu
        self._stream = stream
        self._kernel = Kernel(gpu, "paint", "ppp")
        self._tables: PackedArrays | None = None

    def start(self, painting: Painting) -> None:
        """Paint in place."""
        tables = [b"".join(painting.images), b"".join(painting.shapes), bytes(painting.texts)]
        layouts = [ArrayLayout((len(table),), np.uint8) for table in tables]
        self._tables = PackedArrays(self._gpu, layouts, reuse=self._tables)
        for array, table in zip(self._tables.host, tables, strict=True):
            array[:] = np.frombuffer(table, np.uint8)
        self._tables.upload(self._stream)
        self._kernel.launch(self._stream, (len(painting.images), 1), _THREADS, *self._tables.pointers)
