"""nvJPEG's batch decoder, called directly: one call for a batch, into our own memory, with the GIL released."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p
from functools import cache

import numpy as np

from pipeline.concurrency import cores
from pipeline.errors import PipelineError, install_command, require
from pipeline.gpu.cuda import OUT_OF_MEMORY, Gpu

HARDWARE, CUDA = 3, 2  # back ends: the fixed-function decoder of data-centre GPUs, and kernels that run on any GPU
_RGB_INTERLEAVED = 5
_SMOOTH_CHROMA = 1 << 5  # upsample as libjpeg does
_ALLOCATOR_FAILURE = 5
_GPU_HUFFMAN = 100  # files in one call, beyond which the CUDA back end leaves no work to the CPU


@cache
def _library() -> ctypes.CDLL:
    finder = require("cuda.pathfinder", "gpu")
    try:
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except (finder.DynamicLibNotFoundError, OSError) as error:
        raise PipelineError(f"cannot load nvJPEG. Install it: {install_command('gpu')}") from error


class Codec:
    """A library handle, which threads share. `available` is False if this GPU lacks the back end."""

    def __init__(self, gpu: Gpu, backend: int) -> None:
        self.gpu, self.hardware, self.handle = gpu, backend != CUDA, c_void_p()
        with gpu.current():
            self.available = not _library().nvjpegCreateEx(backend, None, None, _SMOOTH_CHROMA, byref(self.handle))
        if self.available:
            gpu.own(self, _library().nvjpegDestroy, self.handle)


class Lane:
    """A decoder state with a stream of its own, for one thread at a time."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._stream, self._state, self._batch = codec, codec.gpu.stream(urgent=True), c_void_p(), 0
        if status := _library().nvjpegJpegStateCreate(codec.handle, byref(self._state)):
            raise PipelineError(OUT_OF_MEMORY if status == _ALLOCATOR_FAILURE else f"nvJPEG failed (status {status})")
        # The finalizer holds the codec, which must outlive its states.
        codec.gpu.own(self, lambda state, _: _library().nvjpegJpegStateDestroy(state), self._state, codec)

    def decode(self, files: np.ndarray, sizes: np.ndarray, targets: np.ndarray, spin: bool) -> bool:
        library, state, count = _library(), (self._codec.handle, self._state), len(files)
        with self._codec.gpu.current():
            if count != self._batch and library.nvjpegDecodeBatchedInitialize(*state, count, 1, _RGB_INTERLEAVED):
                return False
            self._batch, stream = count, c_void_p(int(self._stream.handle))
            status = library.nvjpegDecodeBatched(*state, files.tobytes(), sizes.tobytes(), targets.tobytes(), stream)
            self._stream.synchronize(spin)
        return not status


class BatchDecoder:
    """For one thread at a time, with the GPU's CUDA context current."""

    def __init__(self, codec: Codec) -> None:
        # Without the hardware, Huffman decoding runs on the calling thread, so a batch is shared out.
        width = 1 if codec.hardware else min(-(-cores() // 4), 8)
        self._lanes, self._threads = [Lane(codec) for _ in range(width)], ThreadPoolExecutor(width)

    def decode(
        self, files: np.ndarray, sizes: np.ndarray, pointers: Sequence[int], pitches: Sequence[int], spin: bool
    ) -> bool:
        """Decode files, given as int64 host addresses and sizes, to RGB.

        False if nvJPEG turns down any of them; the decoder is then spent.
        """
        targets = np.zeros((len(files), 8), np.uint64)  # nvjpegImage_t: four planes, then their pitches
        targets[:, 0], targets[:, 4] = pointers, pitches
        first, *others = self._lanes[: 1 if len(files) > _GPU_HUFFMAN else len(files)]
        step = len(others) + 1
        jobs = [
            self._threads.submit(lane.decode, files[i::step], sizes[i::step], targets[i::step], spin)
            for i, lane in enumerate(others, 1)
        ]
        return all([first.decode(files[::step], sizes[::step], targets[::step], spin), *(job.result() for job in jobs)])
