"""Repeating a piece of work, and summing up how long it took."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

Value = TypeVar("Value")


@dataclass(frozen=True)
class Spread:
    """The shortest, the median and the 99th percentile of many timings."""

    min: float
    median: float
    p99: float

    @classmethod
    def of(cls, times: Sequence[float]) -> "Spread":
        return cls(min(times), float(np.median(times)), float(np.percentile(times, 99)))


def repeat(work: Callable[[], Value], seconds: float) -> list[Value]:
    """Call `work` for about `seconds`, after a fifth of that as warm-up, and return its values."""
    _call_for(work, seconds / 5, least_calls=2)
    return _call_for(work, seconds, least_calls=3)


def _call_for(work: Callable[[], Value], seconds: float, least_calls: int) -> list[Value]:
    values: list[Value] = []
    end = time.perf_counter() + seconds
    while len(values) < least_calls or time.perf_counter() < end:
        values.append(work())
    return values


def milliseconds(work: Callable[[], object]) -> float:
    """How long one call of `work` takes."""
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def model_input(shape: Sequence[int], dtype: DTypeLike, photos: np.ndarray | None) -> np.ndarray:
    """An input to time a model on: the letterboxed `photos`, repeated or cut to fit, or else noise.

    Zeros would run faster than real data. Integer inputs are 0 all the same, since they may be indices.
    """
    if photos is not None:
        return np.resize(photos, shape).astype(dtype, copy=False)
    return np.random.default_rng(0).random(shape, np.float32).astype(dtype)
