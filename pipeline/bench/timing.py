"""Repeating a piece of work, and summing up how long it took."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

Value = TypeVar("Value")


def repeat(work: Callable[[], Value], seconds: float) -> list[Value]:
    """What `work` returns over about `seconds`, after a fifth of that as warm-up."""
    values: list[Value] = []
    for duration, least in ((seconds / 5, 2), (seconds, 3)):
        values, end = [], time.perf_counter() + duration
        while len(values) < least or time.perf_counter() < end:
            values.append(work())
    return values


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def spread(times: Sequence[float]) -> dict[str, float]:
    return {"min": min(times), "median": float(np.median(times)), "p99": float(np.percentile(times, 99))}


def noise(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An input for a model: zeros would run faster than real data. Integers are 0, since they may be indices."""
    return np.random.default_rng(0).random(shape, np.float32).astype(dtype)
