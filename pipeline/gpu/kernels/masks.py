"""The launcher of masks.cu, which finds the pixels at which masks change."""

import numpy as np

from pipeline.gpu.cuda import Gpu
from pipeline.gpu.kernels.compiler import Kernel
from pipeline.gpu.memory import ArrayLayout, PackedArrays, PinnedBuffer, at_least

_THREADS = 64
_MAX_GRID_ROWS = 65535


class MaskKernel:
    """Runs twice: once to count each column's edges, and once to write them, closely packed."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = gpu.stream(urgent=True)
        self._kernel = Kernel(gpu, "masks", "pppiiipp")
        self._inputs: PackedArrays | None = None
        self._edges: PinnedBuffer | None = None

    def trace(
        self, protos: int, shape: tuple[int, ...], windows: np.ndarray, coefficients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The column-major positions of all masks' edges, and how many each mask has.

        Args:
            protos: the device address of the prototypes, which have the `shape` [B,E,h,w].
            windows: [N], the kernel's `Window` for each mask.
            coefficients: [N,E].
        """
        stream = self._stream
        widths = np.maximum(windows["box"][:, 2] - windows["box"][:, 0], 0)
        layouts = [
            ArrayLayout(windows.shape, windows.dtype),
            ArrayLayout(coefficients.shape, np.float32),
            ArrayLayout((int(widths.sum()),), np.int32),
        ]
        inputs = self._inputs = PackedArrays(self._gpu, layouts, reuse=self._inputs)
        inputs.host[0][:] = windows
        inputs.host[1][:] = coefficients
        slots = inputs.host[2]  # one for each column of each window
        windows_pointer, coefficients_pointer, slots_pointer = inputs.pointers

        def launch(edges_pointer: int) -> None:
            inputs.upload(stream)
            for first in range(0, len(windows), _MAX_GRID_ROWS):
                self._kernel.launch(
                    stream,
                    (int(widths.max()) // _THREADS + 1, min(_MAX_GRID_ROWS, len(windows) - first)),
                    _THREADS,
                    windows_pointer + first * windows.itemsize,
                    coefficients_pointer + first * 4 * shape[1],
                    protos,
                    *shape[1:],
                    slots_pointer,
                    edges_pointer,
                )

        launch(0)
        inputs.download(stream)
        stream.synchronize()

        starts = np.concatenate([[0], slots.cumsum()])
        slots[:] = starts[:-1]
        size = 4 * int(starts[-1])
        edges = self._edges = at_least(self._gpu, self._edges, size + 4, PinnedBuffer)
        launch(edges.pointer)
        edges.download(stream, size + 4)
        stream.synchronize()
        counts = starts[windows["column"] + widths] - starts[windows["column"]]
        return edges.host[:size].view(np.int32), counts
