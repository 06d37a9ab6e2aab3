"""Histograms of magnitudes, and the ways to choose from one the range that INT8's 127 steps span."""

from collections.abc import Callable

import numpy as np

from pipeline.build.int8.options import Method

STEPS = 127

# A bin holds the floats that share their upper 16 bits. Bins are thus under 1% wide at every magnitude, so one pass
# needs no range in advance, and the order of the images does not matter.
BINS = 0x7F80  # from here on the patterns are infinity and NaN
_SIGN_BIT = 0x8000
_LARGEST_FLOAT = 0x7F7FFFFF
_EDGES = np.minimum(np.arange(BINS + 1, dtype=np.uint32) << 16, _LARGEST_FLOAT).view(np.float32).astype(np.float64)
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2

_ENTROPY_BINS = 2048  # of equal width, as in TensorRT's calibrator


def histogram(values: np.ndarray) -> np.ndarray:
    """Count the magnitudes of FP32 values, as INT64 [BINS]. Those that are not finite are left out."""
    upper_halves = values.reshape(-1).view(np.uint16)[1::2]
    signed = np.bincount(upper_halves, minlength=1 << 16)
    return signed[:BINS] + signed[_SIGN_BIT : _SIGN_BIT + BINS]


def choose_range(counts: np.ndarray, method: Method, clipping_weight: float = 1) -> float:
    """The magnitude that becomes 127. For `mse`, errors of clipping count `clipping_weight` times those of rounding."""
    if not counts[_EDGES[:-1] > 1e-6].any():
        return 1.0  # nothing but zeros, which every range keeps
    used = counts[: np.flatnonzero(counts)[-1] + 1]
    if method == "mse":
        return float(_least_squares(used, clipping_weight))
    return float(_OTHER_METHODS[method](used))


def clipping_weights(count: int) -> list[float]:
    """A `clipping_weight` for each of a network's groups, from its input to its head.

    Early on, the largest values are sharp edges, and little is lost with them. Later they stand for objects.
    """
    return np.linspace(0.1, 10, count).tolist()


def _largest(counts: np.ndarray) -> float:
    return _EDGES[len(counts)]


def _percentile(counts: np.ndarray) -> float:
    total = np.cumsum(counts[1:])  # without the zeros, or a sparse tensor would get no range at all
    last_bin = 1 + np.searchsorted(total, 0.99999 * total[-1])
    return _EDGES[last_bin + 1]


def _least_squares(counts: np.ndarray, clipping_weight: float) -> float:
    """The range with the least squared error of rounding and clipping."""
    used = np.flatnonzero(counts)
    limits = _largest(counts) * np.geomspace(1 / 64, 1, 256)
    steps = _CENTRES[used] / limits[:, None] * STEPS
    errors = (steps - np.minimum(np.rint(steps), STEPS)) ** 2
    errors[(steps > 16) & (steps < STEPS)] = 1 / 12  # the mean, where bins are too wide to tell how values round
    errors[steps > STEPS] *= clipping_weight
    return limits[np.argmin(errors @ counts[used] * limits**2)]


def _entropy(counts: np.ndarray) -> float:
    """The range whose rounded distribution has the least Kullback-Leibler divergence from the clipped one."""
    edges = np.linspace(0, _largest(counts), _ENTROPY_BINS + 1)
    even = np.diff(np.interp(edges, _EDGES[: len(counts) + 1], np.cumsum([0, *counts])))
    even[0] = even[1]  # a spike at zero survives any range, and would drown all else
    stops = range(_ENTROPY_BINS, STEPS, -16)
    return edges[min(stops, key=lambda stop: _divergence(even, stop))]


def _divergence(counts: np.ndarray, stop: int) -> float:
    """What is lost when a histogram of even bins is clipped at bin `stop` and rounded to INT8's levels."""
    clipped = np.append(counts[: stop - 1], counts[stop - 1 :].sum())
    used = clipped > 0
    level_of_bin = np.arange(stop) * (STEPS + 1) // stop
    counts_by_level = np.bincount(level_of_bin, counts[:stop])
    bins_by_level = np.maximum(np.bincount(level_of_bin, used), 1)
    rounded = (counts_by_level / bins_by_level)[level_of_bin][used]

    before = clipped[used] / clipped.sum()
    after = np.maximum(rounded / max(rounded.sum(), 1), 1e-12)
    return float(before @ np.log(before / after))


_OTHER_METHODS: dict[Method, Callable[[np.ndarray], float]] = {
    "max": _largest,
    "percentile": _percentile,
    "entropy": _entropy,
}
