"""The Python side of each kernel in kernels/: its buffers and its launch."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.backends.request import Request
from pipeline.geometry import Placement
from pipeline.gpu.cuda import Gpu, Kernel, Mirror, Stream, grown
from pipeline.images.pictures import DeviceImage
from pipeline.spec import Spec

Layout = tuple[tuple[int, ...], Any]  # shape and type


def carve(gpu: Gpu, block: Mirror | None, layouts: Sequence[Layout]) -> tuple[Mirror, list[np.ndarray], list[int], int]:
    """Lay arrays out in `block`, or in a larger one, so that one copy moves them all.

    Returns the block, the arrays on the host, their addresses on the device, and the bytes in use.
    """
    starts = [0]
    for shape, dtype in layouts:
        starts.append(starts[-1] + -(-math.prod(shape) * np.dtype(dtype).itemsize // 256) * 256)
    block = grown(gpu, block, starts[-1], Mirror)
    arrays = [
        np.ndarray(shape, dtype, block.host, start) for (shape, dtype), start in zip(layouts, starts, strict=False)
    ]
    return block, arrays, [block.pointer + start for start in starts[:-1]], starts[-1]


class Letterbox:
    _IMAGE = struct.Struct("QQqqqiffi10i")

    def __init__(self, gpu: Gpu, batch: int) -> None:
        self._kernel = Kernel(gpu, "letterbox", "ppiiii")
        self._table = Mirror(gpu, batch * self._IMAGE.size)

    def load(self, images: Sequence[DeviceImage], placements: Sequence[Placement]) -> None:
        """Name the images of the next launch or replay. Slots after them become blank canvases."""
        table, size = self._table.host, self._IMAGE.size
        for slot, (image, at) in enumerate(zip(images, placements, strict=True)):
            chroma, *colour = image.yuv or (0, 0, 0, 0)
            self._IMAGE.pack_into(
                table.data, slot * size, image.pointer, chroma, *image[3:7], *colour, *image.upright_size, *at
            )
        table[len(images) * size :] = 0

    def enqueue(self, stream: Stream, output: int, shape: tuple[int, ...], pad: int, half: bool = False) -> None:
        batch, _, height, width = shape
        self._table.upload(stream, batch * self._IMAGE.size)
        grid = (math.ceil(math.ceil(height / 4) * width / 256), batch)  # the kernel's ROWS is 4
        self._kernel.launch(stream, grid, 256, self._table.pointer, output, height, width, pad, int(half))


class Nms:
    def __init__(self, gpu: Gpu, stream: Stream, spec: Spec, request: Request) -> None:
        self._kernel = Kernel(gpu, "nms", "ppppiiipffiiipppppp")
        self._spec, self._limits = spec, request.thresholds
        self._wanted = Mirror(gpu, len(request.wanted))
        self._wanted.host[:] = request.wanted
        self._wanted.upload(stream, len(request.wanted))

    def layouts(self, batch: int) -> list[Layout]:
        """The fields of `Kept`, then the survivors' indices among the candidates."""
        rows = (batch, self._limits.max_det)
        fields: list[Layout] = [((batch, 1), "i4"), ((*rows, 4), "f4"), (rows, "f4"), (rows, "i4")]
        return [*fields, ((*rows, self._spec.extras), "f4"), (rows, "i4")]

    def enqueue(self, stream: Stream, batch: int, candidates: Sequence[int], outputs: Sequence[int]) -> None:
        spec, limits = self._spec, self._limits
        mode = 0 if spec.end_to_end else 2 if spec.task == "obb" else 1
        source = (*[*candidates, 0][:4], spec.candidates, spec.extras, int(spec.candidates < spec.anchors))
        rules = (self._wanted.pointer, limits.conf, limits.iou, limits.max_det, int(limits.agnostic), mode)
        self._kernel.launch(stream, (batch, 1), 1024, *source, *rules, *outputs)


class ScanCheck:
    """Tells which of the JPEGs that `gpu_header` passed have all of their compressed data."""

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        self._gpu, self._stream, self._kernel = gpu, stream, Kernel(gpu, "scan", "ppip")
        self._block: Mirror | None = None

    def start(self, files: Mirror, spans: np.ndarray) -> None:
        """`spans` [2,N] has the rising offsets of the files in `files`, and their sizes."""
        count, first, end = spans.shape[1], int(spans[0, 0]), int(spans[:, -1].sum())
        self._block, (self._sound, table), *_ = carve(self._gpu, self._block, [((count,), "i4"), ((2, count), "i4")])
        table[:] = spans
        files.upload(self._stream, end - first, first)
        # The two small arrays stay in pinned memory, which kernels can reach.
        arguments = (files.pointer, table.ctypes.data, count, self._sound.ctypes.data)
        threads = 128 if count >= 16 else 512  # more are done sooner; fewer slow the engine beside them less
        self._kernel.launch(self._stream, (count, 1), threads, *arguments)

    def result(self, spin: bool) -> list[int]:
        self._stream.synchronize(spin)
        return self._sound.tolist()


class MaskTracer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream, self._kernel = gpu, gpu.stream(urgent=True), Kernel(gpu, "masks", "pppiiipp")
        self._jobs: Mirror | None = None
        self._edges: Mirror | None = None

    def trace(
        self, protos: int, shape: tuple[int, ...], windows: np.ndarray, coefficients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A `masks.Tracer`, once it is bound to prototypes of `shape` [B,E,h,w] on the device."""
        stream, widths = self._stream, np.maximum(windows["box"][:, 2] - windows["box"][:, 0], 0)
        layouts = [(windows.shape, windows.dtype), (coefficients.shape, "f4"), ((int(widths.sum()),), "i4")]
        jobs, (own_windows, own_coefficients, slots), addresses, size = carve(self._gpu, self._jobs, layouts)
        self._jobs, own_windows[:], own_coefficients[:] = jobs, windows, coefficients

        def launch(edges: int) -> None:
            jobs.upload(stream, size)
            for start in range(0, len(windows), 65535):  # the limit of a grid's second dimension
                grid = (int(widths.max()) // 64 + 1, min(65535, len(windows) - start))
                first = (addresses[0] + start * windows.itemsize, addresses[1] + start * 4 * shape[1])
                self._kernel.launch(stream, grid, 64, *first, protos, *shape[1:], addresses[2], edges)

        launch(0)
        jobs.download(stream, size)
        stream.synchronize()
        starts = np.concatenate([[0], slots.cumsum()])
        slots[:], total = starts[:-1], int(starts[-1])
        edges = self._edges = grown(self._gpu, self._edges, 4 * total + 4, Mirror)
        launch(edges.pointer)
        edges.download(stream, 4 * total + 4)
        stream.synchronize()
        return edges.host[: 4 * total].view(np.int32), starts[windows["column"] + widths] - starts[windows["column"]]
