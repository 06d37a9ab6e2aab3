"""The baseline that an expert would write by hand.

OpenCV decodes and letterboxes on all cores, straight into pinned uint8 batches. Meanwhile the GPU uploads, normalises
and runs a plain EfficientNMS_TRT engine under a CUDA graph, and the main thread writes the batch before.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from pipeline.backends.tensorrt.engine import Context, open_engine
from pipeline.concurrency import cores
from pipeline.spec import DETECTIONS, INPUT

_SLOTS = 4


class Expert:
    def __init__(self, path: Path) -> None:
        cv2.setNumThreads(0)
        engine = open_engine(path, 0)
        self._batch, _, self._size, _ = shape = engine.inputs[INPUT].shape
        self._stream, self._threads = torch.cuda.Stream(), ThreadPoolExecutor(cores())
        self._pixels = torch.empty((self._batch, self._size, self._size, 3), dtype=torch.uint8, device="cuda")
        self._images = torch.empty(shape, device="cuda")
        kinds = (torch.int32, torch.float32, torch.float32, torch.int32)
        self._outputs = [
            torch.empty(engine.outputs[name].shape, dtype=kind, device="cuda")
            for name, kind in zip(DETECTIONS, kinds, strict=True)
        ]
        self._context = Context(engine)
        for name, tensor in zip((INPUT, *DETECTIONS), (self._images, *self._outputs), strict=True):
            self._context.bind(name, tensor.data_ptr())

        def infer() -> None:
            torch.div(self._pixels.permute(0, 3, 1, 2), 255, out=self._images)
            self._context.native.execute_async_v3(self._stream.cuda_stream)

        with torch.cuda.stream(self._stream):
            infer()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=self._stream):
            infer()
        self._slots = [[t.cpu().pin_memory() for t in (self._pixels, *self._outputs)] for _ in range(_SLOTS)]

    def stream(self, paths: list[str]) -> Iterator[dict[str, Any]]:
        """Records like `detect`'s."""
        loading: deque[tuple[list[torch.Tensor], list[str], list[Future]]] = deque()
        running: deque[tuple[list[torch.Tensor], list[str], list[Future], torch.cuda.Event]] = deque()
        starts = range(0, len(paths), self._batch)
        for number in range(len(starts) + _SLOTS):
            if number < len(starts):
                slot, names = self._slots[number % _SLOTS], paths[starts[number] : starts[number] + self._batch]
                jobs = [self._threads.submit(self._load, *job) for job in zip(names, slot[0].numpy(), strict=False)]
                loading.append((slot, names, jobs))
            if loading and number >= _SLOTS - 2:
                running.append((*loading[0], self._launch(*loading.popleft())))
            if running and number >= _SLOTS - 1:
                yield from self._records(*running.popleft())

    def _load(self, path: str, canvas: np.ndarray) -> tuple[int, int, float, int, int]:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        assert image is not None
        height, width = image.shape[:2]
        gain = self._size / max(height, width)
        columns, rows = round(width * gain), round(height * gain)
        left, top = (self._size - columns) // 2, (self._size - rows) // 2
        resized = cv2.resize(image, (columns, rows)) if gain != 1 else image
        borders = (top, self._size - rows - top, left, self._size - columns - left)
        cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, canvas, (114, 114, 114))
        return width, height, gain, left, top

    def _launch(self, slot: list[torch.Tensor], names: list[str], jobs: list[Future]) -> torch.cuda.Event:
        for job in jobs:
            job.result()
        with torch.cuda.stream(self._stream):
            self._pixels.copy_(slot[0], non_blocking=True)
            self._graph.replay()
            for target, source in zip(slot[1:], self._outputs, strict=True):
                target.copy_(source, non_blocking=True)
            (done := torch.cuda.Event(blocking=True)).record()
        return done

    def _records(
        self, slot: list[torch.Tensor], names: list[str], jobs: list[Future], done: torch.cuda.Event
    ) -> Iterator[dict[str, Any]]:
        done.synchronize()
        for name, job, (count,), boxes, scores, classes in zip(
            names, jobs, *(t.numpy() for t in slot[1:]), strict=False
        ):
            width, height, gain, left, top = job.result()
            moved = ((boxes[:count] - (left, top, left, top)) / gain).clip(0, (width, height, width, height))
            rows = zip(moved.tolist(), scores[:count].tolist(), classes[:count].tolist(), strict=True)
            detections = [{"box": box, "score": score, "class_id": index} for box, score, index in rows]
            yield {"source": name, "width": width, "height": height, "detections": detections}
