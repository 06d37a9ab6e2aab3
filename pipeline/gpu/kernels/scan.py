"""The launcher of scan.cu, which checks that JPEGs have all of their compressed data."""

import numpy as np

from pipeline.gpu.cuda import Gpu, Stream
from pipeline.gpu.kernels.compiler import Kernel
from pipeline.gpu.memory import ArrayLayout, PackedArrays, PinnedBuffer

# More threads for a file are done sooner; fewer slow the engine beside them less.
_THREADS_FOR_FEW_FILES = 512  # the kernel's THREADS, its most
_THREADS_FOR_MANY_FILES = 128
_MANY_FILES = 16


class ScanKernel:
    """Takes files that `jpeg.gpu_header` has passed."""

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        self._gpu = gpu
        self._stream = stream
        self._kernel = Kernel(gpu, "scan", "ppip")
        self._arrays: PackedArrays | None = None

    def start(self, files: PinnedBuffer, starts: np.ndarray, sizes: np.ndarray) -> None:
        """Upload and check the files that lie, in this order, in the host memory of `files`."""
        count = len(starts)
        layouts = [ArrayLayout((count,), np.int32), ArrayLayout((2, count), np.int32)]
        self._arrays = PackedArrays(self._gpu, layouts, reuse=self._arrays)
        whole, spans = self._arrays.host
        spans[0] = starts
        spans[1] = sizes
        first = int(starts[0])
        end = int(starts[-1] + sizes[-1])
        files.upload(self._stream, end - first, first)
        threads = _THREADS_FOR_MANY_FILES if count >= _MANY_FILES else _THREADS_FOR_FEW_FILES
        # The two small arrays stay in pinned memory, which kernels can reach.
        arguments = (files.pointer, spans.ctypes.data, count, whole.ctypes.data)
        self._kernel.launch(self._stream, (count, 1), threads, *arguments)

    def result(self, spin: bool) -> list[int]:
        """Wait for the check. Gives 1 for each whole file, and 0 for any other."""
        assert self._arrays is not None
        self._stream.synchronize(spin)
        return self._arrays.host[0].tolist()
