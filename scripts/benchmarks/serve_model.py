"""The model that both peer servers run."""

from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.models import PEER_THRESHOLDS


class Ultralytics:
    """Ultralytics' `predict`, with our thresholds and a square canvas, giving records like ours."""

    def __init__(self, model: Path, batch: int) -> None:
        from ultralytics import YOLO

        self._yolo = YOLO(model, task="detect")
        self._device = "cpu" if model.suffix == ".onnx" else 0
        self.records([np.zeros((480, 640, 3), np.uint8)] * (1 if self._device == "cpu" else batch))

    def records(self, images: list[np.ndarray]) -> list[dict[str, Any]]:
        results = self._yolo.predict(
            images,
            conf=PEER_THRESHOLDS.conf,
            iou=PEER_THRESHOLDS.iou,
            max_det=PEER_THRESHOLDS.max_det,
            rect=False,
            device=self._device,
            verbose=False,
        )
        return [_record(result) for result in results]


def _record(result: Any) -> dict[str, Any]:
    objects = []
    for *box, score, class_id in result.boxes.data.tolist():
        objects.append({"box": box, "score": score, "class_id": int(class_id), "name": result.names[int(class_id)]})
    height, width = result.orig_shape
    return {"width": width, "height": height, "detections": objects}


def decode(data: bytes) -> Any:
    import cv2

    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
