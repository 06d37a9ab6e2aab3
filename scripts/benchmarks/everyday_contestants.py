"""What `everyday` runs in fresh processes: the name of a function here, and its arguments. Prints its result as JSON.

Each function imports its own side, so that neither pays for the other's imports.
"""

import json
import pickle
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PICTURES = 64
_ROUNDS = 3


def plot(model: str, images: str, boxes_file: str) -> dict[str, Any]:
    """Time our `plot()`, and store its pixels and boxes for the peer's."""
    import numpy as np

    from pipeline import Detector
    from scripts.benchmarks.folders import first_arrays

    arrays = first_arrays(Path(images), _PICTURES)
    with Detector(model) as detector:
        results = [detector(array) for array in arrays]
    boxes = [np.column_stack([found.xyxy, found.confidence, found.class_id]) for found in results]
    Path(boxes_file).write_bytes(pickle.dumps((results[0].names, arrays, boxes)))
    return _time_plots(results)


def ultralytics_plot(boxes_file: str) -> dict[str, Any]:
    """Time their `plot()` on boxes that are already on the host."""
    import torch
    from ultralytics.engine.results import Results

    names, arrays, boxes = pickle.loads(Path(boxes_file).read_bytes())
    results = [
        Results(array, "", dict(enumerate(names)), torch.tensor(rows, dtype=torch.float32))
        for array, rows in zip(arrays, boxes, strict=True)
    ]
    return _time_plots(results)


def ultralytics_val(model: str, data: str, batch: str) -> dict[str, Any]:
    """Their `val` with our IoU threshold, and without its plots. `call_seconds` leaves out importing."""
    from ultralytics import YOLO

    start = time.perf_counter()
    metrics = YOLO(model, task="detect").val(
        data=data,
        batch=int(batch),
        iou=0.65,
        device="cpu" if model.endswith(".onnx") else 0,
        plots=False,
        project=Path(data).parent,
    )
    return {"map50_95": float(metrics.box.map), "call_seconds": round(time.perf_counter() - start, 2)}


def _time_plots(results: Sequence[Any]) -> dict[str, Any]:
    milliseconds = []
    for result in list(results) * _ROUNDS:
        start = time.perf_counter()
        result.plot()
        milliseconds.append(1000 * (time.perf_counter() - start))
    return {"median_ms": round(statistics.median(milliseconds), 3), "boxes": sum(map(len, results))}


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    print("\n" + json.dumps(globals()[name](*arguments)))
