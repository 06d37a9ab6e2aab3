"""Arrays of torch, CuPy, PyCUDA and their kin, read where they lie."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import ImageError, require
from pipeline.gpu.cuda import Gpu, call, driver
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage

_LEGACY_STREAM = 1
_DLPACK_CUDA = 2  # unlike managed memory, it names its device
_DEVICE_ORDINAL = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


class _View(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if contiguous
    dtype: np.dtype


class GpuArrays:
    """Turns other libraries' arrays into `DeviceImage`s."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = gpu.stream(urgent=True)
        self._pool = BufferPool(gpu)

    def as_image(self, array: Any, copy: bool) -> DeviceImage:
        """A uint8 HW or HWC (grey, BGR or BGRA) array, once the work that its producer has queued is done.

        Must be called on the producer's thread. With `copy`, the producer may change the array afterwards.
        """
        pointer, shape, strides, dtype = self._view(array)
        channels = shape[2] if len(shape) == 3 else 1
        if dtype != np.uint8 or len(shape) not in (2, 3) or channels not in (1, 3, 4) or 0 in shape:
            raise ImageError(
                f"a GPU array must be uint8, HW or HWC with 1, 3 or 4 channels, not {dtype} {shape}. "
                "Convert it first; a permuted view of a CHW array needs no copy."
            )
        height, width = shape[:2]
        strides = strides or (width * channels, channels, 1)
        row_stride, pixel_stride = strides[:2]
        channel_stride = strides[2] if channels > 1 else 0
        owner = array
        with self._gpu.current():
            self._check_device(call(driver.cuPointerGetAttribute, _DEVICE_ORDINAL, pointer))
            if copy:
                # How far the last sample is from the first along each axis; negative where the axis is reversed.
                spans = ((height - 1) * row_stride, (width - 1) * pixel_stride, 2 * channel_stride)
                before_first = -sum(min(span, 0) for span in spans)
                size = sum(map(abs, spans)) + 1
                owner = self._pool.borrow(size)
                call(driver.cuMemcpyDtoDAsync, owner.pointer, pointer - before_first, size, self._stream.handle)
                pointer = owner.pointer + before_first
            self._stream.synchronize()
        red = pointer + 2 * channel_stride
        return DeviceImage(red, width, height, row_stride, pixel_stride, -channel_stride, owner=owner)

    def _check_device(self, ordinal: int) -> None:
        if ordinal != self._gpu.ordinal:
            raise ImageError(f"the array is on GPU {ordinal}, but this Detector runs on GPU {self._gpu.ordinal}")

    def _view(self, array: Any) -> _View:
        if hasattr(array, "__dlpack__"):
            kind, ordinal = array.__dlpack_device__()
            if kind == _DLPACK_CUDA:
                self._check_device(ordinal)
            # The producer makes our stream wait for its current one. That needs a context, which a new thread lacks.
            with self._gpu.current():
                view = require("cuda.core.utils", "gpu").StridedMemoryView.from_dlpack(array, int(self._stream.handle))
            return _View(view.ptr, tuple(view.shape), view.strides, view.dtype)
        # This runs in the producer's own context, which need not be the primary one.
        interface = array.__cuda_array_interface__
        # PyCUDA names no stream for work on the default one. Without a current context there is none to wait for.
        driver.cuStreamSynchronize(driver.CUstream(interface.get("stream") or _LEGACY_STREAM))
        pointer, _ = interface["data"]
        return _View(pointer, tuple(interface["shape"]), interface.get("strides"), np.dtype(interface["typestr"]))
