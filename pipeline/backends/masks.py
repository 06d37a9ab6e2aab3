"""Masks of kept boxes: logits sampled bilinearly at the source's pixels, cut at 0 and cropped to the box.

A back end only traces each window's columns for the rows at which the mask changes, so no bitmap is ever stored.
"""

from collections.abc import Callable

import numpy as np

from pipeline import rle

# One mask's job, as kernels/masks.cu reads it. Pixel x samples the prototypes at `x * step[0] + start[0]`, in
# fractions of their width; likewise y.
WINDOW = np.dtype(
    [("image", "i4"), ("box", "i4", 4), ("height", "i4"), ("column", "i4"), ("step", "f4", 2), ("start", "f4", 2)]
)

# (windows, coefficients [N,E]) -> the column-major positions of all edges, and how many each mask has.
Tracer = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def encode_masks(
    trace: Tracer, images: np.ndarray, boxes: np.ndarray, coefficients: np.ndarray, placements: np.ndarray
) -> list[str]:
    """COCO run lengths for N boxes in source pixels, each with its image's number and `Placement`."""
    if not len(boxes):
        return []
    source, size, corner, canvas = (placements[:, i : i + 2] for i in (0, 2, 4, 6))
    windows = np.zeros(len(boxes), WINDOW)
    windows["image"], windows["height"], windows["step"] = images, source[:, 1], size / source / canvas
    windows["start"] = corner / canvas + windows["step"] / 2
    windows["box"] = np.ceil(boxes)  # pixel x is inside if x1 <= x < x2, as when the models are validated
    widths = np.maximum(windows["box"][:, 2] - windows["box"][:, 0], 0)
    windows["column"] = np.cumsum(widths) - widths
    edges, counts = trace(windows, coefficients)

    # Every column closes its last run, which is no change where the next column starts inside or the image ends.
    areas, owners = source.prod(axis=1), np.repeat(np.arange(len(boxes)), counts)
    twins = np.flatnonzero((edges[1:] == edges[:-1]) & (owners[1:] == owners[:-1]))
    real = edges < areas[owners]
    real[twins] = real[twins + 1] = False
    return rle.encode(edges[real], np.bincount(owners[real], minlength=len(boxes)), areas)


def trace_on_cpu(protos: np.ndarray, windows: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `Tracer`, once it is bound to prototypes [B,E,h,w]."""
    found = []
    for window, weights in zip(windows, coefficients, strict=True):
        values = np.tensordot(weights, protos[window["image"]], 1).T
        for axis in (0, 1):
            pixels = np.arange(window["box"][axis], window["box"][axis + 2], dtype=np.float32)
            size = values.shape[axis]
            at = np.clip((pixels * window["step"][axis] + window["start"][axis]) * size - 0.5, 0, size - 1)
            low = at.astype(np.intp)
            near, far = values.take(low, axis), values.take(np.minimum(low + 1, size - 1), axis)
            values = near + (far - near) * np.expand_dims(at - np.floor(at), 1 - axis)
        x, y = np.nonzero(np.diff(values > 0, prepend=False, append=False))
        found.append((x + window["box"][0]) * window["height"] + y + window["box"][1])
    return np.concatenate(found), np.array([len(edges) for edges in found])
