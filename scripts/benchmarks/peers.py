"""The other contestants: Ultralytics and the expert's baseline. Rates are per second, after start-up.

They load torch, beside which our back end captures fewer CUDA graphs. So their functions are called through a
`PeerProcess`, and the process that times our side never imports torch.
"""

from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from pipeline.bench.timing import milliseconds, repeat
from pipeline.geometry import box_iou
from scripts.benchmarks.folders import files, first_arrays
from scripts.benchmarks.models import PEER_BATCH, PEER_THRESHOLDS, ModelName
from scripts.benchmarks.processes import new_process
from scripts.benchmarks.turns import TO_THE_END, Record, rate, written

if TYPE_CHECKING:
    from scripts.benchmarks.expert import Expert

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# A whole program, which takes an engine and a photo.
ULTRALYTICS_ON_ONE_PHOTO = """import sys
from ultralytics import YOLO
print({"boxes": YOLO(sys.argv[1], task="detect")(sys.argv[2], verbose=False)[0].boxes.data.tolist()}, flush=True)"""
_TASKS = {"seg": "segment", "pose": "pose"}  # by the end of a checkpoint's name
_SAME_BOX_IOU = 0.9


class PeerProcess:
    """Calls this module's functions in another process, which starts on the first call and keeps its models loaded."""

    def __init__(self) -> None:
        self._process: ProcessPoolExecutor | None = None

    def call(self, function: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        if self._process is None:
            self._process = new_process()
        return self._process.submit(function, *args, **kwargs).result()

    def close(self) -> None:
        """End the process. A later call starts another."""
        if self._process is not None:
            self._process.shutdown()
            self._process = None


@cache
def _yolo(model: Path) -> Any:
    from ultralytics import YOLO

    ending = ModelName.parse(model.stem).checkpoint.rpartition("-")[2]
    return YOLO(model, task=_TASKS.get(ending, "detect"))


def _batch(model: Path) -> int:
    return PEER_BATCH[ModelName.parse(model.stem).kind]


def _predict(model: Path, source: Any, **overrides: Any) -> Generator[Any, None, None]:
    """Ultralytics' `predict`, with our thresholds and a square canvas."""
    settings = {
        "conf": PEER_THRESHOLDS.conf,
        "iou": PEER_THRESHOLDS.iou,
        "max_det": PEER_THRESHOLDS.max_det,
        "rect": False,
        "batch": _batch(model),
        "device": "cpu" if model.suffix == ".onnx" else 0,
        "save": False,
        "verbose": False,
    }
    return _yolo(model).predict(source, stream=True, **(settings | overrides))


def ultralytics_rate(model: Path, source: Path, seconds: float, **overrides: Any) -> float:
    """It writes no records, and its first batch, with the listing of the folder, counts as start-up."""
    with closing(_predict(model, source, **overrides)) as results:
        return rate(results, seconds, batch=_batch(model), skip=_batch(model))


def ultralytics_latencies_ms(model: Path, folder: Path, seconds: float) -> list[float]:
    """The time of each call, from an array to boxes on the host."""
    arrays = cycle(first_arrays(folder))

    def detect() -> None:
        for result in _predict(model, next(arrays)):
            result.boxes.data.cpu()

    return repeat(lambda: milliseconds(detect), seconds)


def ultralytics_records(model: Path, folder: Path) -> list[Record]:
    records = []
    for result in _predict(model, folder):
        rows = result.boxes.data.tolist()  # a box, its score and its class
        records.append({"detections": [{"box": row[:4], "class_id": int(row[5])} for row in rows]})
    return records


@cache
def _expert(engine: Path) -> "Expert":
    from scripts.benchmarks.expert import Expert

    return Expert(engine)


def expert_rate(engine: Path, folder: Path, out: Path) -> float:
    """The whole folder to JSON Lines."""
    return rate(written(_expert(engine).stream(files(folder)), out), TO_THE_END)


def expert_records(engine: Path, folder: Path) -> list[Record]:
    return list(_expert(engine).stream(files(folder)))


def agreement(ours: list[Record], theirs: list[Record]) -> float:
    """The lower of the two shares of boxes that the other side has too, with the same class and an IoU of 0.9."""
    ours_matched: list[bool] = []
    theirs_matched: list[bool] = []
    for our_record, their_record in zip(ours, theirs, strict=True):
        our_boxes, our_classes = _boxes_and_classes(our_record)
        their_boxes, their_classes = _boxes_and_classes(their_record)
        same = box_iou(our_boxes[:, None], their_boxes) >= _SAME_BOX_IOU
        same &= our_classes[:, None] == their_classes
        ours_matched.extend(np.any(same, axis=1))
        theirs_matched.extend(np.any(same, axis=0))
    if not ours_matched or not theirs_matched:
        return 0.0
    return float(min(np.mean(ours_matched), np.mean(theirs_matched)))


def _boxes_and_classes(record: Record) -> tuple[np.ndarray, np.ndarray]:
    boxes = [detection["box"] for detection in record["detections"]]
    classes = [detection["class_id"] for detection in record["detections"]]
    return np.array(boxes, float).reshape(-1, 4), np.array(classes, int)
