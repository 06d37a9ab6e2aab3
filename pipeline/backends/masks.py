"""Masks of kept boxes: logits sampled bilinearly at the source's pixels, cut at 0 and cropped to the box.

A back end only traces each window's columns for the rows at which the mask changes, so no bitmap is ever stored.
"""

from collections.abc import Callable

import numpy as np

from pipeline import rle
from pipeline.geometry import Placements

# One mask's part of its image, as gpu/kernels/masks.cu reads it. Pixel x samples the prototypes at
# `x * step[0] + start[0]`, in fractions of their width; likewise y. `column` counts the columns of earlier windows.
WINDOW = np.dtype(
    [("image", "i4"), ("box", "i4", 4), ("height", "i4"), ("column", "i4"), ("step", "f4", 2), ("start", "f4", 2)]
)

# (windows, coefficients [N,E]) -> the column-major positions of all edges, and how many each mask has.
Tracer = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_STRIP_PIXELS = 1 << 20  # the CPU traces a large window in strips of columns, which bounds its memory


def encode_masks(
    trace: Tracer, images: np.ndarray, boxes: np.ndarray, coefficients: np.ndarray, placements: np.ndarray
) -> list[str]:
    """COCO run lengths for N boxes in source pixels, each with its image's index and `Placement`."""
    if not len(boxes):
        return []
    where = Placements.from_rows(placements)
    windows = np.zeros(len(boxes), WINDOW)
    windows["image"] = images
    windows["height"] = where.source_size[:, 1]
    windows["step"] = where.size / where.source_size / where.canvas_size
    windows["start"] = where.corner / where.canvas_size + windows["step"] / 2
    windows["box"] = np.ceil(boxes)  # pixel x is inside if x1 <= x < x2, as when the models are validated
    widths = np.maximum(windows["box"][:, 2] - windows["box"][:, 0], 0)
    windows["column"] = np.cumsum(widths) - widths
    edges, counts = trace(windows, coefficients)

    # Every column closes its last run, which is no change where the next column starts inside or the image ends.
    areas = where.source_size.prod(axis=1)
    mask_of_edge = np.repeat(np.arange(len(boxes)), counts)
    doubled = np.flatnonzero((edges[1:] == edges[:-1]) & (mask_of_edge[1:] == mask_of_edge[:-1]))
    real = edges < areas[mask_of_edge]
    real[doubled] = False
    real[doubled + 1] = False
    return rle.encode(edges[real], np.bincount(mask_of_edge[real], minlength=len(boxes)), areas)


def trace_on_cpu(protos: np.ndarray, windows: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `Tracer`, once it is bound to prototypes [B,E,h,w]."""
    edges = [np.empty(0, np.intp)]
    counts = np.zeros(len(windows), np.intp)
    for number, (window, weights) in enumerate(zip(windows, coefficients, strict=True)):
        logits = np.tensordot(weights, protos[window["image"]], 1).T  # x before y
        left, top, right, bottom = window["box"].tolist()
        strip_width = max(1, _STRIP_PIXELS // max(1, bottom - top))
        for first in range(left, right, strip_width):
            columns = _sample(logits, window, 0, first, min(first + strip_width, right))
            inside = _sample(columns, window, 1, top, bottom) > 0
            x, y = np.nonzero(np.diff(inside, prepend=False, append=False))
            edges.append((x + first) * window["height"] + y + top)
            counts[number] += len(x)
    return np.concatenate(edges), counts


def _sample(values: np.ndarray, window: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    """Interpolate `values` along one axis, at the source pixels from `start` to `stop`."""
    size = values.shape[axis]
    pixels = np.arange(start, stop, dtype=np.float32)
    position = np.clip((pixels * window["step"][axis] + window["start"][axis]) * size - 0.5, 0, size - 1)
    low = position.astype(np.intp)
    near = values.take(low, axis)
    far = values.take(np.minimum(low + 1, size - 1), axis)
    return near + (far - near) * np.expand_dims(position - np.floor(position), 1 - axis)
