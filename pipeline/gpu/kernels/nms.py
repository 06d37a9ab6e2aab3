"""The launcher of nms.cu, which does a runtime tail's work."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from pipeline.gpu.cuda import Gpu, Stream
from pipeline.gpu.kernels.compiler import Kernel
from pipeline.gpu.memory import ArrayLayout, PinnedBuffer
from pipeline.spec import Spec, Thresholds

_THREADS = 1024


class _Mode(IntEnum):
    NONE = 0
    UPRIGHT = 1
    ROTATED = 2


class NmsKernel:
    """Takes the candidates of up to `batch` images at a time. Of `thresholds` it uses all but `conf`."""

    def __init__(self, gpu: Gpu, spec: Spec, thresholds: Thresholds, batch: int) -> None:
        self._kernel = Kernel(gpu, "nms", "ppppiipifiiipppppp")
        self._spec = spec
        self._thresholds = thresholds
        self._mode = _Mode.ROTATED if spec.task == "obb" else _Mode.UPRIGHT
        if spec.end_to_end:
            self._mode = _Mode.NONE
        self._table = PinnedBuffer(gpu, 4 * batch * len(spec.names))
        self._min_scores = self._table.host.view(np.float32).reshape(batch, len(spec.names))
        self._min_scores[:] = np.inf

    def output_layouts(self, batch: int) -> list[ArrayLayout]:
        """The survivors' counts, boxes, scores, classes and extras; then the score of each image's last candidate."""
        rows = (batch, self._thresholds.max_det)
        return [
            ArrayLayout((batch,), np.int32),
            ArrayLayout((*rows, 4), np.float32),
            ArrayLayout(rows, np.float32),
            ArrayLayout(rows, np.int32),
            ArrayLayout((*rows, self._spec.extras), np.float32),
            ArrayLayout((batch,), np.float32),
        ]

    def load(self, min_scores: np.ndarray, count: int) -> None:
        """Set the score to exceed, [1 or count, classes], for the `count` images of the next launch or replay."""
        self._min_scores[:count] = min_scores
        self._min_scores[count:] = np.inf

    def enqueue(self, stream: Stream, batch: int, candidates: Sequence[int], outputs: Sequence[int]) -> None:
        """`candidates` has the device addresses of the boundary's tensors, and `outputs` those of `output_layouts`."""
        spec = self._spec
        boxes, scores, classes, *more = candidates
        extras = more[0] if more else 0
        self._table.upload(stream, 4 * batch * len(spec.names))
        self._kernel.launch(
            stream,
            (batch, 1),
            _THREADS,
            *(boxes, scores, classes, extras, spec.candidates, spec.extras),
            *(self._table.pointer, len(spec.names)),
            *(self._thresholds.iou, self._thresholds.max_det, self._thresholds.agnostic, self._mode),
            *outputs,
        )
