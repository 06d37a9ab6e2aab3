"""Inputs on the host: whatever form they come in, as BGR pixels no larger than the canvas."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import ImageError
from pipeline.geometry import Placement, place, resize
from pipeline.images import decode
from pipeline.spec import Canvas


class Fitted(NamedTuple):
    pixels: np.ndarray  # HWC BGR, at the source's size or at its size on the canvas, whichever is smaller
    at: Placement


def fit(item: Any, canvas: Canvas, bit_depth: int | None) -> Fitted:
    """Decode a path, bytes, an array or a PIL image. Shrinking at once keeps a batch of huge photos small."""
    if isinstance(item, Fitted):
        return item
    if isinstance(item, np.ndarray):
        pixels = decode.from_array(item, bit_depth)
    elif isinstance(item, str | bytes):
        pixels = decode.decode(decode.read(item) if isinstance(item, str) else item, bit_depth)
    elif hasattr(item, "getexif"):
        pixels = decode.from_pil(item, bit_depth)
    elif hasattr(item, "__array__") and not on_gpu(item):
        pixels = decode.from_array(np.asarray(item), bit_depth)
    elif on_gpu(item):
        raise ImageError("the array is on a GPU, but an ONNX file runs on the CPU. Use an engine, or a NumPy array.")
    else:
        raise ImageError(f"a {type(item).__name__} is no image. Give a path, encoded bytes, an array or a PIL image.")
    at = place(canvas, pixels.shape[1], pixels.shape[0])
    return Fitted(resize(pixels, at) if at.width * at.height < at.source_width * at.source_height else pixels, at)


def on_gpu(item: Any) -> bool:
    if hasattr(item, "__dlpack_device__"):
        return item.__dlpack_device__()[0] in (2, 13)  # DLPack's CUDA and managed memory
    return hasattr(item, "__cuda_array_interface__")
