"""The baseline that an expert would write by hand.

OpenCV decodes and letterboxes on all cores, straight into pinned uint8 batches. Meanwhile the GPU uploads, normalises
and runs a plain EfficientNMS_TRT engine under a CUDA graph, and the main thread writes the batch before.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from pipeline.backends.tensorrt.engine import Context, open_engine
from pipeline.concurrency import cores
from pipeline.spec import DETECTIONS, INPUT
from scripts.benchmarks.turns import Record

_LOADING = 2  # batches that are decoded ahead of the one that is launched
_SLOTS = _LOADING + 2  # those, the one on the GPU, and the one that is written
_OUTPUT_TYPES = (torch.int32, torch.float32, torch.float32, torch.int32)
_GREY = (114, 114, 114)


class _Fit(NamedTuple):
    """A photo's size, and how it was scaled and moved onto the canvas."""

    width: int
    height: int
    gain: float
    left: int
    top: int


class _Slot(NamedTuple):
    """Pinned memory for one batch."""

    pixels: torch.Tensor
    outputs: list[torch.Tensor]


class _Batch(NamedTuple):
    slot: _Slot
    paths: list[str]
    fits: list[Future[_Fit]]
    done: torch.cuda.Event  # recorded at its launch


class Expert:
    def __init__(self, path: Path) -> None:
        cv2.setNumThreads(0)
        engine = open_engine(path, 0)
        shape = engine.inputs[INPUT].shape
        self._batch = shape[0]
        self._size = shape[2]
        self._threads = ThreadPoolExecutor(cores())
        self._stream = torch.cuda.Stream()
        self._pixels = torch.empty((self._batch, self._size, self._size, 3), dtype=torch.uint8, device="cuda")
        self._images = torch.empty(shape, device="cuda")
        self._outputs = [
            torch.empty(engine.outputs[name].shape, dtype=dtype, device="cuda")
            for name, dtype in zip(DETECTIONS, _OUTPUT_TYPES, strict=True)
        ]
        self._context = Context(engine)
        for name, tensor in zip((INPUT, *DETECTIONS), (self._images, *self._outputs), strict=True):
            self._context.bind(name, tensor.data_ptr())

        with torch.cuda.stream(self._stream):
            self._infer()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._infer()
        self._slots = [
            _Slot(self._pixels.cpu().pin_memory(), [output.cpu().pin_memory() for output in self._outputs])
            for _ in range(_SLOTS)
        ]

    def stream(self, paths: list[str]) -> Iterator[Record]:
        """Records like `detect`'s."""
        running = None
        for batch in self._loaded_ahead(paths):
            self._launch(batch)
            if running:
                yield from self._records(running)
            running = batch
        if running:
            yield from self._records(running)

    def _infer(self) -> None:
        torch.div(self._pixels.permute(0, 3, 1, 2), 255, out=self._images)
        if not self._context.native.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT could not run the baseline's engine")

    def _loaded_ahead(self, paths: list[str]) -> Iterator[_Batch]:
        """Each batch, once the decoding of the next few has been queued."""
        loading: deque[_Batch] = deque()
        for number, start in enumerate(range(0, len(paths), self._batch)):
            slot = self._slots[number % _SLOTS]
            batch_paths = paths[start : start + self._batch]
            canvases = slot.pixels.numpy()
            fits = [self._threads.submit(self._load, path, canvases[row]) for row, path in enumerate(batch_paths)]
            loading.append(_Batch(slot, batch_paths, fits, torch.cuda.Event(blocking=True)))
            if len(loading) > _LOADING:
                yield loading.popleft()
        yield from loading

    def _load(self, path: str, canvas: np.ndarray) -> _Fit:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        assert image is not None
        height, width = image.shape[:2]
        gain = self._size / max(height, width)
        columns = round(width * gain)
        rows = round(height * gain)
        left = (self._size - columns) // 2
        top = (self._size - rows) // 2
        if gain != 1:
            image = cv2.resize(image, (columns, rows))
        borders = (top, self._size - rows - top, left, self._size - columns - left)
        cv2.copyMakeBorder(image, *borders, cv2.BORDER_CONSTANT, canvas, _GREY)
        return _Fit(width, height, gain, left, top)

    def _launch(self, batch: _Batch) -> None:
        for fit in batch.fits:
            fit.result()
        with torch.cuda.stream(self._stream):
            self._pixels.copy_(batch.slot.pixels, non_blocking=True)
            self._graph.replay()
            for target, source in zip(batch.slot.outputs, self._outputs, strict=True):
                target.copy_(source, non_blocking=True)
            batch.done.record()

    def _records(self, batch: _Batch) -> Iterator[Record]:
        batch.done.synchronize()
        counts, boxes, scores, classes = (output.numpy() for output in batch.slot.outputs)
        for row, path in enumerate(batch.paths):
            fit = batch.fits[row].result()
            count = counts[row].item()
            in_photo = (boxes[row, :count] - (fit.left, fit.top) * 2) / fit.gain
            in_photo = in_photo.clip(0, (fit.width, fit.height) * 2)
            found = zip(in_photo.tolist(), scores[row, :count].tolist(), classes[row, :count].tolist(), strict=True)
            detections = [{"box": box, "score": score, "class_id": class_id} for box, score, class_id in found]
            yield {"source": path, "width": fit.width, "height": fit.height, "detections": detections}
