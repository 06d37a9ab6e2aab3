"""Histograms of magnitudes, and the ways to choose from one the range that INT8's 127 steps span."""

from collections.abc import Callable

import numpy as np

STEPS = 127

# A bin holds the floats that share their upper 16 bits. Bins are thus under 1% wide at every magnitude, so one pass
# needs no range in advance, and the order of the images does not matter.
BINS = 0x7F80  # from here on the patterns are infinity and NaN
_EDGES = np.minimum(np.arange(BINS + 1, dtype=np.uint32) << 16, 0x7F7FFFFF).view(np.float32).astype(np.float64)
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2


def histogram(values: np.ndarray) -> np.ndarray:
    """INT64 [BINS] from FP32 values. Those that are not finite are left out."""
    signed = np.bincount(values.reshape(-1).view(np.uint16)[1::2], minlength=1 << 16)
    return signed[:BINS] + signed[1 << 15 :][:BINS]


def choose_range(counts: np.ndarray, method: str) -> float:
    """The magnitude that becomes 127."""
    if not counts[_EDGES[:-1] > 1e-6].any():
        return 1.0  # nothing but zeros, which every range keeps
    return float(METHODS[method](counts[: np.flatnonzero(counts)[-1] + 1]))


def _largest(counts: np.ndarray) -> float:
    return _EDGES[len(counts)]


def _percentile(counts: np.ndarray) -> float:
    total = np.cumsum(counts[1:])  # without the zeros, or a sparse tensor would get no range at all
    return _EDGES[np.searchsorted(total, 0.99999 * total[-1]) + 2]


def _least_squares(counts: np.ndarray) -> float:
    used = np.flatnonzero(counts)
    values, limits = _CENTRES[used], _largest(counts) * np.geomspace(1 / 64, 1, 256)[:, None]
    steps = values / limits * STEPS
    errors = (steps - np.minimum(np.rint(steps), STEPS)) ** 2
    errors[(steps > 16) & (steps < STEPS)] = 1 / 12  # the mean, where bins are too wide to tell how values round
    return limits[np.argmin(errors @ counts[used] * limits[:, 0] ** 2), 0]


def _entropy(counts: np.ndarray) -> float:
    """The range whose rounded distribution has the least Kullback-Leibler divergence from the clipped one."""
    edges = np.linspace(0, _largest(counts), 2049)
    even = np.diff(np.interp(edges, _EDGES[: len(counts) + 1], np.cumsum([0, *counts])))
    even[0] = even[1]  # a spike at zero survives any range, and would drown all else

    def divergence(stop: int) -> float:
        clipped = np.append(even[: stop - 1], even[stop - 1 :].sum())
        level, used = np.arange(stop) * (STEPS + 1) // stop, clipped > 0
        rounded = (np.bincount(level, even[:stop]) / np.maximum(np.bincount(level, used), 1))[level]
        p, q = clipped[used] / clipped.sum(), np.maximum(rounded[used] / max(rounded[used].sum(), 1), 1e-12)
        return float(p @ np.log(p / q))

    return edges[min(range(2048, STEPS, -16), key=divergence)]


METHODS: dict[str, Callable[[np.ndarray], float]] = {
    "mse": _least_squares,
    "max": _largest,
    "percentile": _percentile,
    "entropy": _entropy,
}
