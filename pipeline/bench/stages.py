"""Where the time goes between files and records: each stage alone, then all of them overlapped."""

import math
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from pipeline.backends import open_backend
from pipeline.backends.base import Backend, BackendOptions
from pipeline.backends.request import min_scores_for, wanted_classes
from pipeline.bench.report import StageTiming
from pipeline.detector import Detector
from pipeline.errors import ImageError, PipelineError
from pipeline.geometry import letterbox
from pipeline.images import decode
from pipeline.outputs.folders import InputNames
from pipeline.outputs.formats import FORMATS, Format, FormatContext
from pipeline.spec import Spec
from pipeline.video import public_name

STAGES = ("read", "decode", "preprocess", "inference", "write")
_LEAST_SAMPLE = 8  # images
_LEAST_STREAM = 100_000  # images; so many that the start and the end of a stream do not count


class StagesAndPhotos(NamedTuple):
    timing: StageTiming
    photos: np.ndarray  # FP32 [N,3,H,W]: the first images, letterboxed, to time the model alone on


class _Stopwatch:
    """Adds up the time of each stage. A stage begins where the one before it ended."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._last = time.perf_counter()

    def stage_ended(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage] += now - self._last
        self._last = now


def time_stages(model: Path, paths: list[str], device: str | int, batch: int | None, seconds: float) -> StagesAndPhotos:
    """Time each stage on the first few batches of `paths`, and then the whole way on all of them for `seconds`."""
    with tempfile.TemporaryFile() as records:
        with closing(open_backend(model, BackendOptions(device=device, batch=batch))) as backend:
            backend.warm_up()
            sample = _usable_sample(paths, backend.batch)
            _stage_ms_per_image(backend, sample, records)  # warms up
            stage_ms = _stage_ms_per_image(backend, sample, records)
            photos = _letterboxed(backend, sample[: max(_LEAST_SAMPLE, backend.batch)])
        del backend  # frees its memory for the detector
        with Detector(model, device=device, batch=batch) as detector:
            detector.warm_up()
            rate = _end_to_end_rate(detector, paths, records, seconds)
    return StagesAndPhotos(StageTiming(stage_ms, rate), photos)


def _usable_sample(paths: list[str], batch: int) -> list[str]:
    """A few whole batches of the first files that are images. Some are repeated to fill the last batch."""
    usable = []
    problems = []
    for path in paths:
        try:
            decode.decode(decode.read(path))
        except ImageError as error:
            problems.append(f"{public_name(path)}: {error}")
            continue
        usable.append(path)
        if len(usable) == max(_LEAST_SAMPLE, 4 * batch):
            break
    if not usable:
        raise PipelineError(problems[0])
    whole_batches = math.ceil(len(usable) / batch) * batch
    return list(islice(cycle(usable), whole_batches))


def _stage_ms_per_image(backend: Backend, sample: list[str], records: IO[bytes]) -> dict[str, float]:
    min_scores = min_scores_for(backend.thresholds.conf, wanted_classes(backend.spec.names, None))
    json_lines = _json_lines(backend.spec)
    stopwatch = _Stopwatch()
    for start in range(0, len(sample), backend.batch):
        paths = sample[start : start + backend.batch]
        files = [decode.read(path) for path in paths]
        stopwatch.stage_ended("read")
        found = backend.run(files, min_scores, alone=True, stage_ended=stopwatch.stage_ended)
        records.writelines(json_lines.encode_group([found.image(index, path) for index, path in enumerate(paths)]))
        stopwatch.stage_ended("write")
    return {stage: seconds * 1000 / len(sample) for stage, seconds in stopwatch.seconds.items()}


def _letterboxed(backend: Backend, paths: Sequence[str]) -> np.ndarray:
    full_canvas = replace(backend.spec.canvas, smaller=())
    photos = []
    for path in paths:
        planes, _ = letterbox(decode.decode(decode.read(path)), full_canvas)
        photos.append(planes)
    return np.stack(photos)


def _end_to_end_rate(detector: Detector, paths: list[str], records: IO[bytes], seconds: float) -> float:
    """Images per second, over and over through `paths`. They go in as a list, as a detection job's do."""
    inputs = paths * math.ceil(_LEAST_STREAM / len(paths))
    json_lines = _json_lines(detector.spec)
    count = 0
    start = time.perf_counter()
    while True:
        results = detector.stream(inputs)
        while batch := list(islice(results, detector.batch)):  # a batch's results all arrive together
            records.writelines(json_lines.encode_group(batch))
            count += len(batch)
            elapsed = time.perf_counter() - start
            if elapsed > seconds:
                return count / elapsed


def _json_lines(spec: Spec) -> Format:
    return FORMATS["jsonl"](FormatContext(spec.names, spec.task, InputNames([], [])))
