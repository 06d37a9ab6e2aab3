"""Each way of doing the job, as a function that runs it once and returns its rate per second after start-up."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import Detector
from pipeline.backends import open_backend
from pipeline.backends.base import BackendOptions
from pipeline.geometry import letterbox
from pipeline.images import decode
from pipeline.outputs.records import json_line, record
from pipeline.spec import Canvas, Thresholds
from scripts.benchmarks.models import THEIRS, run

Record = dict[str, Any]


def files(folder: Path) -> list[str]:
    return sorted(map(str, folder.iterdir()))


def race(rounds: int, **contestants: Callable[[], Any]) -> dict[str, Any]:
    """The median of each one's figure or figures, taking turns."""
    runs = [{name: contestant() for name, contestant in contestants.items()} for _ in range(rounds)]
    return {name: np.median([one[name] for one in runs], axis=0).tolist() for name in contestants}


def rate(results: Iterable[Any], seconds: float, batch: int = 32) -> float:
    """Until the results or the time run out, in whole batches."""
    start, count = time.perf_counter(), 0
    for count, _ in enumerate(results, 1):
        if count % batch == 0 and time.perf_counter() - start > seconds:
            break
    return count / (time.perf_counter() - start)


def written(records: Iterable[Record], out: Path) -> Iterator[int]:
    with out.open("wb") as file:
        for one in records:
            yield file.write(json_line(one))


def through_api(detector: Detector, inputs: Iterable[Any], out: Path, seconds: float, skip: int = 0) -> float:
    """The first `skip` results count as start-up."""
    results = written(map(record, detector.stream(inputs)), out)
    list(islice(results, skip))
    return rate(results, seconds)


def through_cli(model: Path, source: Path, out: Path, *flags: object) -> float:
    summary = run("-m", "pipeline", "detect", source, "--model", model, "--out", out, *flags).stderr
    return float(re.findall(r"([\d,.]+) \w+/s after start-up", summary)[0].replace(",", ""))


def process_ms(words: list[object]) -> tuple[float, float]:
    """From the start of a Python process to its first result or line of help, and to its end."""
    start, command = time.perf_counter(), [sys.executable, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        times = [time.perf_counter() for line in job.stdout or () if b"{" in line or b"usage" in line]
    if job.returncode or not times:
        raise RuntimeError(f"{command} gave no result")
    return 1000 * (times[0] - start), 1000 * (time.perf_counter() - start)


@cache
def ultralytics(model: Path) -> Callable[..., Iterator[Any]]:
    """`predict` with our thresholds and canvas. It writes no records, which favours it."""
    from ultralytics import YOLO

    task = next((task for task in ("segment", "pose") if f"-{task[:3]}" in model.name), "detect")
    peer, limits = YOLO(model, task=task), Thresholds()
    settings: Record = {"conf": limits.conf, "iou": limits.iou, "max_det": limits.max_det, "rect": False}
    settings |= {"batch": THEIRS[model.name.split(".")[1]], "device": "cpu" if model.suffix == ".onnx" else 0}
    return lambda source, **more: peer.predict(
        source, stream=True, **{"save": False, "verbose": False, **settings, **more}
    )


def through_ultralytics(model: Path, source: Path, seconds: float, **more: Any) -> float:
    batch, results = THEIRS[model.name.split(".")[1]], ultralytics(model)(source, **more)
    list(islice(results, batch))  # listing the folder and warming up count as start-up
    try:
        return rate(results, seconds, batch)
    finally:
        results.close()  # type: ignore[attr-defined]


def ultralytics_records(model: Path, folder: Path) -> Iterator[Record]:
    for result in ultralytics(model)(folder):
        yield {"detections": [{"box": row[:4], "class_id": int(row[5])} for row in result.boxes.data.tolist()]}


def agreement(ours: list[Record], theirs: list[Record]) -> float:
    """The lower of the two shares of boxes that the other side has too, with the same class and an IoU of 0.9."""
    import torch
    from torchvision.ops import box_iou

    hits, totals = np.zeros(2), np.zeros(2)
    for pair in zip(ours, theirs, strict=True):
        # Shifting each class to a place of its own makes only boxes of one class overlap.
        a, b = ([[v + 1e5 * d["class_id"] for v in d["box"]] for d in side["detections"]] for side in pair)
        near = box_iou(*(torch.tensor(boxes, dtype=torch.float64).reshape(-1, 4) for boxes in (a, b))) >= 0.9
        hits += int(near.any(1).sum()), int(near.any(0).sum())
        totals += len(a), len(b)
    return float((hits / totals).min())


def engine_alone(model: Path, folder: Path, seconds: float, batch: int = 32) -> Callable[[], float]:
    """On real photos that are on the GPU already."""
    from pipeline.backends.tensorrt.engine import open_engine
    from pipeline.bench.engine import EngineTimer

    engine, canvas = open_engine(model, 0), Canvas(640, 640)
    images = np.stack([letterbox(decode.decode(decode.read(path)), canvas)[0] for path in files(folder)[:batch]])
    with engine.gpu.current():
        timer = EngineTimer(engine, {"images": images.shape}, images)

    def measure() -> float:
        with engine.gpu.current():
            return timer.images_per_second(seconds)

    return measure


def decoder_alone(model: Path, folder: Path, seconds: float) -> float:
    """The back end's reading and JPEG decoding, with as many batches in flight as it has when it detects."""
    paths = files(folder)
    with closing(open_backend(model, BackendOptions())) as backend, ThreadPoolExecutor(backend.workers) as threads:
        from pipeline.backends.tensorrt.backend import TensorRTBackend

        assert isinstance(backend, TensorRTBackend)
        backend.warm_up()

        def decoded() -> Iterator[int]:
            for start in cycle(range(0, len(paths) - 31, 32)):
                yield from range(backend.decode_only(paths[start : start + 32]))

        return sum(threads.map(lambda _: rate(decoded(), seconds), range(backend.workers)))
