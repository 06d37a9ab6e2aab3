"""nvJPEG's batch decoder, called directly: one call for a batch, into our own memory, with the GIL released."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_void_p
from functools import cache

import numpy as np

from pipeline.concurrency import LastingPool, cores
from pipeline.errors import InternalError, PipelineError, install_command, require
from pipeline.gpu.cuda import Gpu, out_of_memory

# nvJPEG's back ends.
HARDWARE = 3  # the fixed-function decoder that some GPUs have
CUDA = 2  # kernels that run on any GPU

RGB_INTERLEAVED = 5
_SMOOTH_CHROMA = 1 << 5  # upsample as libjpeg does
_ALLOCATOR_FAILURE = 5
_GPU_HUFFMAN = 100  # files in one call, beyond which the CUDA back end leaves no work to the CPU


@cache
def library() -> ctypes.CDLL:
    finder = require("cuda.pathfinder", "gpu")
    try:
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except (finder.DynamicLibNotFoundError, OSError) as error:
        raise PipelineError(f"cannot load nvJPEG. Install it: {install_command('gpu')}") from error


def check(status: int) -> None:
    """Raise the error for a call's status, if it has failed."""
    if status == _ALLOCATOR_FAILURE:
        raise out_of_memory()
    if status:
        raise InternalError(f"nvJPEG failed (status {status})")


def version() -> str:
    """The library's version, such as 13.0.1."""
    numbers = [ctypes.c_int() for _ in range(3)]
    for kind, number in enumerate(numbers):
        library().nvjpegGetProperty(kind, byref(number))
    return ".".join(str(number.value) for number in numbers)


class Codec:
    """A library handle, which threads share. `available` is False if this GPU lacks the back end."""

    def __init__(self, gpu: Gpu, backend: int) -> None:
        self.gpu = gpu
        self.hardware = backend != CUDA
        self.name = "hardware" if self.hardware else "CUDA"
        self.handle = c_void_p()
        with gpu.current():
            status = library().nvjpegCreateEx(backend, None, None, _SMOOTH_CHROMA, byref(self.handle))
        self.available = status == 0
        if self.available:
            gpu.on_release(self, library().nvjpegDestroy, self.handle)


class _DecoderState:
    """nvJPEG's working memory, with a stream of its own. For one thread at a time."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._stream = codec.gpu.stream(urgent=True)
        self._state = c_void_p()
        self._batch = 0
        check(library().nvjpegJpegStateCreate(codec.handle, byref(self._state)))
        # The finalizer holds the codec, which must outlive its states.
        codec.gpu.on_release(self, lambda state, _: library().nvjpegJpegStateDestroy(state), self._state, codec)

    def decode(self, files: np.ndarray, sizes: np.ndarray, targets: np.ndarray, spin: bool) -> bool:
        handles = (self._codec.handle, self._state)
        with self._codec.gpu.current():
            if len(files) != self._batch:
                if library().nvjpegDecodeBatchedInitialize(*handles, len(files), 1, RGB_INTERLEAVED):
                    return False
                self._batch = len(files)
            stream = c_void_p(int(self._stream.handle))
            status = library().nvjpegDecodeBatched(
                *handles, files.tobytes(), sizes.tobytes(), targets.tobytes(), stream
            )
            self._stream.synchronize(spin)
        return status == 0


class BatchDecoder:
    """Decodes JPEGs to RGB. For one thread at a time, with the GPU's CUDA context current."""

    def __init__(self, codec: Codec) -> None:
        # Without the hardware, Huffman decoding runs on the calling thread, so a batch is shared out.
        threads = 1 if codec.hardware else min(math.ceil(cores() / 4), 8)
        self._states = [_DecoderState(codec) for _ in range(threads)]
        self._threads = LastingPool(threads, "pipeline-nvjpeg")

    def decode(
        self, files: np.ndarray, sizes: np.ndarray, pointers: Sequence[int], pitches: Sequence[int], spin: bool
    ) -> bool:
        """Decode files, given as int64 host addresses and sizes, into rows of `pitches` bytes at `pointers`.

        Returns False if nvJPEG turns down any of them. The decoder must not be used again after that.
        """
        targets = np.zeros((len(files), 8), np.uint64)  # nvjpegImage_t: four planes, then their pitches
        targets[:, 0] = pointers
        targets[:, 4] = pitches
        shares = 1 if len(files) > _GPU_HUFFMAN else min(len(files), len(self._states))

        def decode_share(share: int) -> bool:
            own = slice(share, None, shares)
            return self._states[share].decode(files[own], sizes[own], targets[own], spin)

        others = [self._threads.submit(decode_share, share) for share in range(1, shares)]
        return all([decode_share(0), *(future.result() for future in others)])
