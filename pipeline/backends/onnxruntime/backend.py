"""The ONNX Runtime back end. It runs a graph up to its candidates and does the tail's work in NumPy."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from pipeline.backends.base import run_by_canvas
from pipeline.backends.finish import finish
from pipeline.backends.inputs import fit
from pipeline.backends.masks import trace_on_cpu
from pipeline.backends.nms import select_batch
from pipeline.backends.onnxruntime.cropping import MIN_SCORE, crop_branches
from pipeline.backends.request import Request
from pipeline.concurrency import cores
from pipeline.errors import ImageError, PipelineError
from pipeline.geometry import Placement, to_planes
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.results import Detections
from pipeline.spec import INPUT, Spec


class OnnxBackend:
    name = "ONNX Runtime on the CPU"
    gpu = None
    group = 1

    def __init__(self, model: onnx.ModelProto, spec: Spec, request: Request, batch: int | None) -> None:
        if batch and spec.fixed_batch and batch > spec.fixed_batch:
            raise PipelineError(f"this model takes at most {spec.fixed_batch} images at once, not {batch}")
        self._spec, self._request = spec, request
        self._model = crop_branches(onnxfile.detach_tail(model, spec))
        self.batch = batch or spec.fixed_batch or 1
        # An image for each core is faster than all cores on each image, if there are images enough.
        self.workers = min(cores(), 16)
        self._sessions = {cores(): open_session(self._model)}
        self._lock = threading.Lock()

    def run(self, items: list[Any], alone: bool) -> list[Detections | ImageError]:
        def infer(pixels: Sequence[np.ndarray], placements: Sequence[Placement]) -> list[Detections]:
            planes = [to_planes(image, at, self._spec.canvas.pad) for image, at in zip(pixels, placements, strict=True)]
            return self.infer(planes, placements, alone)

        images, results = [], {}
        for number, item in enumerate(items):
            try:
                images.append((number, *fit(item, self._spec.canvas, self._request.bit_depth)))
            except ImageError as error:
                results[number] = error.with_traceback(None)
        found = run_by_canvas(images, self.batch, infer) | results
        return [found[number] for number in range(len(items))]

    def warm_up(self) -> None:
        self._session(alone=False)

    def admit(self, array: Any, copy: bool) -> Any:
        return array  # `fit` refuses it

    def close(self) -> None:
        self._sessions.clear()

    def infer(self, planes: list[np.ndarray], placements: Sequence[Placement], alone: bool) -> list[Detections]:
        spec = self._spec
        planes += planes[-1:] * ((spec.fixed_batch or 0) - len(planes))
        outputs = self._session(alone).run(
            None,
            {
                INPUT: np.stack(planes) if len(planes) > 1 else planes[0][None],
                MIN_SCORE: np.array([self._request.thresholds.conf], np.float32),
            },
        )
        trace = partial(trace_on_cpu, outputs[4]) if spec.task == "segment" else None
        return finish(select_batch(spec, self._request, outputs), placements, spec, self._request, trace)

    def _session(self, alone: bool) -> onnxruntime.InferenceSession:
        threads = cores() if alone else cores() // self.workers
        with self._lock:
            if threads not in self._sessions:
                self._sessions[threads] = open_session(self._model, threads)
            return self._sessions[threads]
