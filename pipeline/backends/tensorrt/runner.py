"""A batch's way through the GPU: letterbox, engine, NMS and the copy back, replayed as one CUDA graph."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline import spec as specs
from pipeline.backends.base import Launch, StageEnded
from pipeline.backends.finish import finish
from pipeline.backends.nms import Survivors, cut_short, select_batch
from pipeline.backends.tensorrt.engine import Context, Engine, Shape, Workspace
from pipeline.backends.tensorrt.foreign import ultralytics_candidates
from pipeline.gpu.cuda import LaunchQueue
from pipeline.gpu.kernels.letterbox import LetterboxKernel
from pipeline.gpu.kernels.masks import MaskKernel
from pipeline.gpu.kernels.nms import NmsKernel
from pipeline.gpu.memory import ArrayLayout, Buffer, PackedArrays
from pipeline.gpu.neighbours import may_capture_graph
from pipeline.results import BatchResult
from pipeline.spec import Spec, Thresholds

log = logging.getLogger("pipeline")
_RUNS_BEFORE_KEEPING = 3  # a context and a CUDA graph of its own pay only for a shape that comes again
_setting_up = threading.Lock()  # making a context while another thread captures a graph can spoil both


def padded_batch(count: int, least: int, most: int) -> int:
    """The batch size at which `count` images run. A few blank canvases cost less than a graph for every size."""
    if count <= 8:
        size = 1 << (count - 1).bit_length()
    else:
        step = max(8, most // 8)
        size = math.ceil(count / step) * step
    return min(max(size, least), most)


class _ShapedContext:
    """An execution context that is set up for one input shape.

    A CUDA graph holds only while its context keeps that shape, so each shape with a graph has a context of its own.
    """

    def __init__(self, context: Context, shape: Shape, outputs: PackedArrays) -> None:
        self.context = context
        self.shape = shape
        self.outputs = outputs
        self.has_run = False
        self.replay: Callable[[], None] | None = None


class Runner:
    """Runs one batch at a time. For one thread at a time, with the GPU's CUDA context current."""

    def __init__(
        self, engine: Engine, spec: Spec, thresholds: Thresholds, users_max_det: int | None, batch: int
    ) -> None:
        gpu = engine.gpu
        self.stream = gpu.stream()
        self._engine = engine
        self._spec = spec
        self._thresholds = thresholds
        self._users_max_det = users_max_det
        self._input = engine.inputs[specs.INPUT]
        self._batch = max(batch, self._input.least[0])
        self._letterbox = LetterboxKernel(gpu, self._batch)
        self._nms = NmsKernel(gpu, spec, thresholds, self._batch) if specs.BOXES in engine.outputs else None
        self._masks = MaskKernel(gpu) if spec.task == "segment" else None
        self._capturable = spec.tail != "onnx"  # NonMaxSuppression has shapes that depend on the data
        self._workspace = Workspace(engine)
        self._runs: Counter[Shape] = Counter()
        self._kept: dict[Shape, _ShapedContext] = {}

        # All contexts share these buffers, which are made for the largest shape.
        context = self._new_context()
        largest = (self._batch, 3, spec.canvas.height, spec.canvas.width)
        context.reshape(specs.INPUT, largest)
        stay_on_gpu = {specs.INPUT: self._input, **(engine.outputs if self._nms else {})}
        self._buffers = {
            name: Buffer(gpu, math.prod(context.shape(name)) * port.dtype.itemsize)
            for name, port in stay_on_gpu.items()
        }
        self._output_memory: PackedArrays | None = None
        self._spare: _ShapedContext | None = self._set_up(context, largest)  # takes the shapes that are not kept

    def run(
        self,
        launch: Launch,
        min_scores: np.ndarray,
        spin: bool,
        launch_queue: LaunchQueue | None = None,
        stage_ended: StageEnded | None = None,
    ) -> BatchResult:
        """Detect in images that are on the GPU. With a `launch_queue`, start when the batches before have ended."""
        count = len(launch.placements)
        first = launch.placements[0]
        shaped = self._context_for(count, first.canvas_height, first.canvas_width)
        self._letterbox.load(launch.pixels, launch.placements)
        if self._nms:
            self._nms.load(min_scores, count)
        try:
            if stage_ended:
                self._enqueue_letterbox(shaped)
                self.stream.synchronize()
                stage_ended("preprocess")
                self._enqueue_inference(shaped)
            elif launch_queue:
                launch_queue.append(self.stream, self._starter(shaped))
            else:
                self._starter(shaped)()
        finally:
            self.stream.synchronize(spin)
        shaped.has_run = True

        trace = None
        if self._masks:
            trace = partial(self._masks.trace, self._buffers[specs.PROTOS].pointer, shaped.context.shape(specs.PROTOS))
        survivors = self._survivors([array[:count] for array in shaped.outputs.host], min_scores)
        return finish(survivors, launch.placements, min_scores, self._spec, self._users_max_det, trace)

    def warm_up(self, count: int) -> None:
        """Run `count` blank canvases until they have their context and CUDA graph."""
        self._letterbox.load([], [])
        for _ in range(_RUNS_BEFORE_KEEPING + 1):
            shaped = self._context_for(count, self._spec.canvas.height, self._spec.canvas.width)
            self._starter(shaped)()
            self.stream.synchronize()
            shaped.has_run = True

    def _context_for(self, count: int, height: int, width: int) -> _ShapedContext:
        shape = (padded_batch(count, self._input.least[0], self._batch), 3, height, width)
        if shape in self._kept:
            return self._kept[shape]
        shaped = self._spare
        self._spare = None
        if shaped is None:
            shaped = self._set_up(self._new_context(), shape)
        elif shaped.shape != shape:
            shaped = self._set_up(shaped.context, shape)
        self._runs[shape] += 1
        if self._runs[shape] >= _RUNS_BEFORE_KEEPING:
            self._kept[shape] = shaped
        else:
            self._spare = shaped
        return shaped

    def _new_context(self) -> Context:
        with _setting_up:
            return Context(self._engine, self._workspace)

    def _set_up(self, context: Context, shape: Shape) -> _ShapedContext:
        context.reshape(specs.INPUT, shape)
        for name, buffer in self._buffers.items():
            context.bind(name, buffer.pointer)
        ports = self._engine.outputs
        if self._nms:
            outputs = PackedArrays(self._engine.gpu, self._nms.output_layouts(shape[0]), reuse=self._output_memory)
        else:
            names = specs.DETECTIONS if len(ports) > 1 else tuple(ports)
            layouts = [ArrayLayout(context.shape(name), ports[name].dtype) for name in names]
            outputs = PackedArrays(self._engine.gpu, layouts, reuse=self._output_memory)
            for name, pointer in zip(names, outputs.pointers, strict=True):
                context.bind(name, pointer)
        self._output_memory = outputs
        return _ShapedContext(context, shape, outputs)

    def _starter(self, shaped: _ShapedContext) -> Callable[[], None]:
        """A function that enqueues the loaded images: the shape's CUDA graph, if it has one or can get one now."""
        if shaped.replay:
            return shaped.replay
        enqueue = partial(self._enqueue, shaped)
        if self._capturable and shaped.has_run and shaped.shape in self._kept:
            with _setting_up:
                if may_capture_graph():
                    shaped.replay = self.stream.capture(enqueue)
                    self._capturable = shaped.replay is not None
            if not self._capturable:
                log.info("This engine runs without a CUDA graph")
        return shaped.replay or enqueue

    def _enqueue(self, shaped: _ShapedContext) -> None:
        self._enqueue_letterbox(shaped)
        self._enqueue_inference(shaped)

    def _enqueue_letterbox(self, shaped: _ShapedContext) -> None:
        target = self._buffers[specs.INPUT].pointer
        half = self._input.dtype == np.float16
        self._letterbox.enqueue(self.stream, target, shaped.shape, self._spec.canvas.pad, half)

    def _enqueue_inference(self, shaped: _ShapedContext) -> None:
        shaped.context.enqueue(self.stream)
        if self._nms:
            candidates = [self._buffers[name].pointer for name in self._spec.boundary]
            self._nms.enqueue(self.stream, shaped.shape[0], candidates, shaped.outputs.pointers)
        shaped.outputs.download(self.stream)

    def _survivors(self, outputs: list[np.ndarray], min_scores: np.ndarray) -> Survivors:
        """Read what came back: from our NMS kernel, from an Ultralytics engine, or from an engine's own tail."""
        spec = self._spec
        if self._nms:
            counts, boxes, scores, classes, extras, last_scores = outputs
            exhaustive = spec.candidates >= spec.anchors
            short = cut_short(counts, self._thresholds.max_det, None if exhaustive else last_scores, min_scores)
            return Survivors(counts, boxes, scores, classes, extras, short)
        if len(outputs) == 1:
            candidates = ultralytics_candidates(spec, outputs[0])
            return select_batch(candidates, spec, self._thresholds, min_scores, exhaustive=not spec.end_to_end)
        counts, boxes, scores, classes = outputs
        counts = counts.reshape(-1)
        short = (counts >= scores.shape[1]) | (scores[:, -1] == specs.RAN_OUT)
        return Survivors(counts, boxes, scores, classes, None, short)
