"""The LitServe peer's API. LitServe pickles it for its worker, so it needs a module of its own."""

from pathlib import Path
from typing import Any

import litserve
import numpy as np

from scripts.benchmarks.serve_model import Ultralytics, decode

_BATCH = 32
_BATCH_WAIT_SECONDS = 0.01


class DetectApi(litserve.LitAPI):
    def __init__(self, model: Path) -> None:
        super().__init__(max_batch_size=_BATCH, batch_timeout=_BATCH_WAIT_SECONDS, api_path="/detect")
        self._model_file = model

    def setup(self, device: str) -> None:
        self._peer = Ultralytics(self._model_file, _BATCH)

    def decode_request(self, request):  # type: ignore[no-untyped-def]  # LitServe would parse by an annotation
        return decode(request["file"].file.read())

    def batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return inputs  # they differ in size, so they cannot be stacked

    def predict(self, images: list[np.ndarray]) -> list[dict[str, Any]]:
        return self._peer.records(images)
