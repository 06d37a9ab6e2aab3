"""Timing a contestant's turn, and letting contestants take turns. Rates are per second."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.outputs.records import json_line

Record = dict[str, Any]
Turn = Callable[[], Any]  # does the job once, and returns a figure or a tuple of them

TO_THE_END = 60  # seconds; a limit that a whole folder or clip stays well within


def race(rounds: int, contestants: Mapping[str, Turn]) -> dict[str, Any]:
    """Give each contestant a turn in each round, and return the medians of their figures."""
    figures: dict[str, list[Any]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, turn in contestants.items():
            figures[name].append(turn())
    return {name: np.median(values, axis=0).tolist() for name, values in figures.items()}


def rate(results: Iterable[Any], seconds: float, *, batch: int = 32, skip: int = 0) -> float:
    """Take results in whole batches until they or the time run out. The first `skip` count as start-up."""
    results = iter(results)
    for _ in islice(results, skip):
        pass
    count = 0
    start = time.perf_counter()
    for _ in results:
        count += 1
        if count % batch == 0 and time.perf_counter() - start > seconds:
            break
    return count / (time.perf_counter() - start)


def written(records: Iterable[Record], out: Path) -> Iterator[Record]:
    """Pass the records on, writing each to `out` as a line of JSON."""
    with out.open("wb") as file:
        for record in records:
            file.write(json_line(record))
            yield record
