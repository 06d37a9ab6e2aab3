"""Inputs on the host: whatever form they come in, as BGR pixels no larger than the canvas."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import ImageError
from pipeline.geometry import Placement, place, resize
from pipeline.images import decode
from pipeline.images.pictures import Frame
from pipeline.results import Failure
from pipeline.spec import Canvas

_DLPACK_GPU_MEMORY = (2, 13)  # CUDA's own, and managed


class HostImage(NamedTuple):
    pixels: np.ndarray  # HWC BGR, at the source's size or at its size on the canvas, whichever is smaller
    placement: Placement


def load_image(item: Any, canvas: Canvas, bit_depth: int | None) -> HostImage:
    """Decode a path, bytes, an array, a PIL image or a frame. Shrinking at once keeps a batch of huge photos small.

    Raises `ImageError` for anything else, and for a `Failure`, which stands for an input that was lost on the way.
    """
    if isinstance(item, HostImage):
        return item
    pixel_aspect = 1.0
    if isinstance(item, Frame):
        pixel_aspect = item.pixel_aspect
        item = item.pixels
    pixels = load_pixels(item, bit_depth)
    height, width = pixels.shape[:2]
    placement = place(canvas, width, height, pixel_aspect)
    return HostImage(shrunk(pixels, placement), placement)


def shrunk(pixels: np.ndarray, placement: Placement) -> np.ndarray:
    """An image at its own size or at its size on the canvas, whichever is smaller."""
    if placement.width * placement.height < placement.source_width * placement.source_height:
        return resize(pixels, placement)
    return pixels


def copy_image(item: Any, canvas: Canvas, bit_depth: int | None, shrink: bool) -> HostImage | np.ndarray:
    """A copy of an image in memory. Tiles need all of its pixels; otherwise `shrink` keeps only those of the canvas."""
    if not shrink:
        return load_pixels(item, bit_depth).copy()
    image = load_image(item, canvas, bit_depth)
    return HostImage(image.pixels.copy(), image.placement)


def load_pixels(item: Any, bit_depth: int | None) -> np.ndarray:
    """A path, bytes, an array or a PIL image as upright HWC BGR, at its full size. Raises `ImageError`."""
    if isinstance(item, np.ndarray):
        return decode.from_array(item, bit_depth)
    if isinstance(item, str):
        return decode.decode(decode.read(item), bit_depth)
    if isinstance(item, bytes):
        return decode.decode(item, bit_depth)
    if isinstance(item, Failure):
        raise ImageError(item.error)
    if hasattr(item, "getexif"):
        return decode.from_pil(item, bit_depth)
    if not hasattr(item, "__array__"):
        raise ImageError(f"a {type(item).__name__} is no image. Give a path, encoded bytes, an array or a PIL image.")
    try:
        array = np.asarray(item)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that needs gradients
        raise ImageError(f"NumPy cannot read the {type(item).__name__} ({error})") from error
    return decode.from_array(array, bit_depth)


def on_gpu(item: Any) -> bool:
    """Whether this is another library's array in GPU memory."""
    if hasattr(item, "__dlpack_device__"):
        return item.__dlpack_device__()[0] in _DLPACK_GPU_MEMORY
    return hasattr(item, "__cuda_array_interface__")
