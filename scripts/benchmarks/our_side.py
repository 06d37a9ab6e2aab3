"""Our ways of doing the job, and their ceilings. Rates are per second, after start-up."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline import Detector
from pipeline.backends import open_backend
from pipeline.backends.base import BackendOptions
from pipeline.backends.tensorrt.engine import open_engine
from pipeline.bench.timing import milliseconds, repeat
from pipeline.concurrency import look_ahead
from pipeline.geometry import letterbox
from pipeline.outputs.records import record
from pipeline.spec import INPUT, Canvas
from scripts.benchmarks.folders import files, first_arrays
from scripts.benchmarks.processes import run_python
from scripts.benchmarks.turns import Turn, rate, written

FILL = 256  # results that fill the pipeline, which a short turn would otherwise mostly measure
_OPEN_FUTURES = 512  # more than the queue holds, so that its own bound sets the pace
_SUMMARY_RATE = re.compile(r"([\d,.]+) \w+/s after start-up")


class DetectRun(NamedTuple):
    images_per_second: float  # after start-up, as the command reports it
    whole_process_seconds: float


@contextmanager
def warm_detector(model: Path, **options: Any) -> Iterator[Detector]:
    with Detector(model, **options) as detector:
        detector.warm_up()
        yield detector


def run_detect(model: Path, source: Path, stdout: Path, *flags: object) -> DetectRun:
    """Time the `detect` command, with its standard output sent to a file."""
    with stdout.open("wb") as file:
        start = time.perf_counter()
        done = run_python("-m", "pipeline", "detect", source, "--model", model, *flags, stdout=file)
        seconds = time.perf_counter() - start
    summary = _SUMMARY_RATE.search(done.stderr)
    if not summary:
        raise RuntimeError(f"detect reported no rate: {done.stderr[-1500:]}")
    return DetectRun(float(summary[1].replace(",", "")), seconds)


def stream_to_records(detector: Detector, inputs: Iterable[Any], out: Path, seconds: float, skip: int = 0) -> float:
    """`stream`, with each result written as JSON. The first `skip` count as start-up."""
    return rate(written(map(record, detector.stream(inputs)), out), seconds, skip=skip)


def stream_gpu_arrays(model: Path, folder: Path, out: Path, seconds: float) -> float:
    """`stream_to_records` on torch's tensors. This loads torch, so give it a process of its own."""
    import torch

    with warm_detector(model) as detector:
        tensors = [torch.from_numpy(array).cuda() for array in first_arrays(folder)]
        return stream_to_records(detector, tensors * 1000, out, seconds, FILL)


def stream_results(detector: Detector, inputs: Iterable[Any], seconds: float) -> float:
    """`stream`, with nothing done to the results."""
    return rate(detector.stream(inputs), seconds, skip=FILL)


def call_from_threads(detector: Detector, images: Sequence[Any], threads: int, seconds: float) -> float:
    """Each thread calls the detector on one image after the other."""

    def keep_calling(first: int) -> int:
        calls = 0
        while time.perf_counter() < start + seconds:
            detector(images[(first + calls * threads) % len(images)])
            calls += 1
        return calls

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        total = sum(pool.map(keep_calling, range(threads)))
        return total / (time.perf_counter() - start)


def submit_from_one_thread(detector: Detector, images: Sequence[Any], seconds: float) -> float:
    """One thread submits images, and takes their results in order."""
    with closing(look_ahead(map(detector.submit, cycle(images)), _OPEN_FUTURES)) as results:
        return rate(results, seconds, skip=FILL)


def latencies_ms(detector: Detector, folder: Path, seconds: float) -> list[float]:
    """The time of each lone call, from an array to boxes on the host."""
    arrays = cycle(first_arrays(folder))
    return repeat(lambda: milliseconds(lambda: detector(next(arrays))), seconds)


def engine_alone(model: Path, folder: Path, seconds: float) -> Turn:
    """Turns of an engine at the batch size it was tuned for, on photos that are on the GPU already."""
    from pipeline.bench.engine import EngineTimer

    engine = open_engine(model, 0)
    shape = engine.inputs[INPUT].usual
    batch, _, height, width = shape
    photos = np.stack([letterbox(array, Canvas(height, width))[0] for array in first_arrays(folder, batch)])
    with engine.gpu.current():
        timer = EngineTimer(engine, {INPUT: shape}, photos)

    def turn() -> float:
        with engine.gpu.current():
            return timer.images_per_second(seconds)

    return turn


@contextmanager
def decoder_alone(model: Path, folder: Path, seconds: float) -> Iterator[Turn]:
    """Turns of the back end's reading and JPEG decoding, with as many batches in flight as when it detects."""
    from pipeline.backends.tensorrt.backend import TensorRTBackend

    backend = open_backend(model, BackendOptions())
    assert isinstance(backend, TensorRTBackend)
    paths = files(folder)
    groups = [paths[start : start + backend.group] for start in range(0, len(paths), backend.group)]

    def keep_decoding(end: float) -> int:
        decoded = 0
        for group in cycle(groups):
            decoded += backend.decode_only(group)
            if time.perf_counter() > end:
                break
        return decoded

    def turn() -> float:
        start = time.perf_counter()
        total = sum(threads.map(keep_decoding, [start + seconds] * backend.workers))
        return total / (time.perf_counter() - start)

    with closing(backend), ThreadPoolExecutor(backend.workers) as threads:
        backend.warm_up()
        yield turn
