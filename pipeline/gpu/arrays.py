"""Arrays of torch, CuPy, PyCUDA and their kin, read where they lie."""

from typing import Any

import numpy as np

from pipeline.errors import ImageError, require
from pipeline.gpu.cuda import Gpu, call, driver
from pipeline.gpu.memory import BufferPool
from pipeline.images.pictures import DeviceImage

_LEGACY_STREAM = 1


class GpuArrays:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream, self._pool = gpu, gpu.stream(urgent=True), BufferPool(gpu)

    def admit(self, array: Any, copy: bool) -> DeviceImage:
        """A uint8 HW or HWC (grey, BGR or BGRA) array, once the work that its producer has queued is done."""
        pointer, shape, strides, dtype = self._view(array)
        channels = shape[2] if len(shape) == 3 else 1
        if dtype != np.uint8 or len(shape) not in (2, 3) or channels not in (1, 3, 4) or 0 in shape:
            raise ImageError(
                f"a GPU array must be uint8, HW or HWC with 1, 3 or 4 channels, not {dtype} {shape}. "
                "Convert it first; a permuted view of a CHW array needs no copy."
            )
        height, width = shape[:2]
        row, pixel, *rest = strides or (width * channels, channels, 1)
        step = rest[0] if channels > 1 else 0
        with self._gpu.current():
            home = call(
                driver.cuPointerGetAttribute, driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer
            )
            if home != self._gpu.ordinal:
                raise ImageError(f"the array is on GPU {home}, but this Detector runs on GPU {self._gpu.ordinal}")
            if copy:
                reach = ((height - 1) * row, (width - 1) * pixel, 2 * step)
                before, size = -sum(min(span, 0) for span in reach), sum(map(abs, reach)) + 1
                array = self._pool.borrow(size)
                call(driver.cuMemcpyDtoDAsync, array.pointer, pointer - before, size, self._stream.handle)
                pointer = array.pointer + before
            self._stream.synchronize()
        return DeviceImage(pointer + 2 * step, width, height, row, pixel, -step, owner=array)

    def _view(self, array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, np.dtype]:
        """Address, shape, strides and type. Runs in the producer's CUDA context, not ours."""
        if hasattr(array, "__dlpack__"):
            # The producer makes our stream wait for its current one.
            view = require("cuda.core.utils", "gpu").StridedMemoryView.from_dlpack(array, int(self._stream.handle))
            return view.ptr, tuple(view.shape), view.strides, view.dtype
        described = array.__cuda_array_interface__
        # PyCUDA names no stream for work on the default one. Without a current context there is none to wait for.
        driver.cuStreamSynchronize(driver.CUstream(described.get("stream") or _LEGACY_STREAM))
        return described["data"][0], tuple(described["shape"]), described.get("strides"), np.dtype(described["typestr"])
