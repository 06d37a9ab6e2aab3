"""One lane through the GPU: letterbox, engine, NMS and the copy back, replayed as one CUDA graph."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

from pipeline import spec as specs
from pipeline.backends.finish import finish
from pipeline.backends.nms import Kept, select_batch
from pipeline.backends.request import Request
from pipeline.backends.tensorrt import foreign
from pipeline.backends.tensorrt.engine import Context, Engine, Shape
from pipeline.backends.tensorrt.launch import Letterbox, MaskTracer, Nms, carve
from pipeline.errors import PipelineError
from pipeline.geometry import Placement
from pipeline.gpu.cuda import Line, Mirror
from pipeline.images.pictures import DeviceImage
from pipeline.results import Detections
from pipeline.spec import Spec

log = logging.getLogger("pipeline")
_RUNS_BEFORE_CAPTURE = 4  # TensorRT must see a shape first, and a graph pays only for a shape that stays


class Runner:
    """For one thread at a time, with the GPU's CUDA context current."""

    def __init__(self, engine: Engine, spec: Spec, request: Request, batch: int) -> None:
        self._engine, self._spec, self._request = engine, spec, request
        gpu, self._port = engine.gpu, engine.inputs[specs.INPUT]
        self.stream, self.context = gpu.stream(), Context(engine)
        batch = max(batch, self._port.least[0])
        self.letterbox = Letterbox(gpu, batch)
        self._nms = Nms(gpu, self.stream, spec, request) if specs.BOXES in engine.outputs else None
        self._tracer = MaskTracer(gpu) if spec.task == "segment" else None
        self._block: Mirror | None = None
        self.shape: Shape = ()
        self._runs = 0  # with this shape
        self._replay: Callable[[], None] | None = None
        self._capturable = spec.tail != "onnx"  # NonMaxSuppression has shapes that depend on the data

        largest = (batch, 3, spec.canvas.height, spec.canvas.width)
        self.context.reshape(specs.INPUT, largest)
        ports = {specs.INPUT: self._port, **(engine.outputs if self._nms else {})}
        self._buffers = {
            name: gpu.allocate(math.prod(self.context.shape(name)) * port.dtype.itemsize)
            for name, port in ports.items()
        }
        for name, buffer in self._buffers.items():
            self.context.bind(name, buffer.pointer)
        self._reshape(largest)

    def run(
        self, images: Sequence[DeviceImage], placements: Sequence[Placement], spin: bool, line: Line | None
    ) -> list[Detections]:
        """Batches that run side by side end together and then leave the GPU idle, which `line` prevents."""
        self.load(images, placements)
        try:
            if line:
                line.join(self.stream, self.launch)
            else:
                self.launch()
        finally:
            self.stream.synchronize(spin)
        return self.unpack(placements)

    def warm_up(self) -> None:
        """Run blank canvases until the CUDA graph is there."""
        self.letterbox.load([], [])
        for _ in range(_RUNS_BEFORE_CAPTURE + 1):
            self.launch()
            self.stream.synchronize()

    def load(self, images: Sequence[DeviceImage], placements: Sequence[Placement]) -> None:
        count, canvas = len(images), (placements[0].canvas_height, placements[0].canvas_width)
        # A few blank canvases cost less than a new shape and a new graph.
        if canvas != self.shape[2:] or not 0.8 * self.shape[0] < count <= self.shape[0]:
            self._reshape((max(count, self._port.least[0]), 3, *canvas))
        self.letterbox.load(images, placements)

    def unpack(self, placements: Sequence[Placement]) -> list[Detections]:
        spec, request, trace = self._spec, self._request, None
        if len(self._host) == 1:
            kept = select_batch(spec, request, foreign.candidates(spec, self._host[0][: len(placements)]))
        else:
            kept = Kept(*self._host[:5])
        if self._tracer:
            trace = partial(self._tracer.trace, self._buffers[specs.PROTOS].pointer, self.context.shape(specs.PROTOS))
        return finish(kept, placements, spec, request, trace)

    def launch(self) -> None:
        """Enqueue the loaded images."""
        if self._runs >= _RUNS_BEFORE_CAPTURE and self._capturable and not self._replay:
            try:
                self._replay = self.stream.capture(self._enqueue)
            except PipelineError as error:
                log.info("This engine runs without a CUDA graph: %s", error)
                self._capturable = False
        (self._replay or self._enqueue)()
        self._runs += 1

    def enqueue_letterbox(self) -> None:
        half = self._port.dtype.itemsize == 2
        self.letterbox.enqueue(self.stream, self._buffers[specs.INPUT].pointer, self.shape, self._spec.canvas.pad, half)

    def enqueue_inference(self) -> None:
        self.context.enqueue(self.stream)
        if self._nms:
            candidates = [self._buffers[name].pointer for name in self._spec.boundary]
            self._nms.enqueue(self.stream, self.shape[0], candidates, self._addresses)
        assert self._block
        self._block.download(self.stream, self._size)

    def _enqueue(self) -> None:
        self.enqueue_letterbox()
        self.enqueue_inference()

    def _reshape(self, shape: Shape) -> None:
        if shape == self.shape:
            return
        self.shape, self._runs, self._replay = shape, 0, None
        self.context.reshape(specs.INPUT, shape)
        outputs = self._engine.outputs
        names = () if self._nms else specs.DETECTIONS if len(outputs) > 1 else tuple(outputs)
        layouts = [(self.context.shape(name), outputs[name].dtype) for name in names]
        wanted = self._nms.layouts(shape[0]) if self._nms else layouts
        self._block, self._host, self._addresses, self._size = carve(self._engine.gpu, self._block, wanted)
        for name, address in zip(names, self._addresses, strict=False):
            self.context.bind(name, address)
