"""The anchor-based head of classic YOLOv5 and YOLOv7: objectness times class, and boxes scaled from priors."""

from dataclasses import dataclass

import numpy as np

from pipeline.export.heads.base import Decoded, Head, TopAnchors, cell_table, flatten
from pipeline.graph.ops import Ops, Tensor
from pipeline.spec import Canvas


@dataclass
class AnchorHead(Head):
    box_maps: list[Tensor]  # per level [B,n*5,H,W]: logits of x, y, width, height and objectness
    class_maps: list[Tensor]  # per level [B,n*classes,H,W]; none if objectness is the score
    strides: list[int]
    priors: np.ndarray  # [levels,n,2]: widths and heights in pixels
    classes: int
    canvas: Canvas

    def anchors(self, height: int, width: int) -> int:
        return self.priors.shape[1] * sum((height // stride) * (width // stride) for stride in self.strides)

    def rank(self, ops: Ops) -> Tensor:
        objectness = ops("Sigmoid", ops("Gather", flatten(ops, self.box_maps, 5), 4, axis=2))
        if not self.class_maps:
            return objectness
        # Over all levels at once: level by level, TensorRT 8 takes six times as long in FP32.
        best = ops.reduce("ReduceMax", flatten(ops, self.class_maps, self.classes), 2)
        return ops("Mul", objectness, ops("Sigmoid", best))

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        doubled = ops("Mul", ops("Sigmoid", ops.slice(top.cells(self.box_maps, 5), 0, 4)), 2.0)
        offset = ops.slice(doubled, 0, 2)
        scale = ops.slice(doubled, 2, 4)
        anchors = top.grid(self.box_maps, [self._table(level) for level in range(len(self.strides))])
        centre_in_cells = ops("Add", ops("Sub", offset, 0.5), ops.slice(anchors, 0, 2))
        centre = ops("Mul", centre_in_cells, ops.slice(anchors, 2, 3))
        size = ops("Mul", ops("Mul", scale, scale), ops.slice(anchors, 3, 5))
        if self.class_maps:
            classes = ops("ArgMax", top.cells(self.class_maps, self.classes), axis=2, keepdims=0)
        else:
            classes = ops("Mul", top.index, 0)
        return Decoded(ops.corners(centre, size), top.rank, classes)

    def _table(self, level: int) -> np.ndarray:
        """[H,W,n,5]: each anchor's column, row, stride, width and height."""
        priors = self.priors[level]
        cells = cell_table(self.canvas, self.strides[level])[:, :, None].repeat(len(priors), axis=2)
        return np.concatenate([cells, np.broadcast_to(priors, (*cells.shape[:3], 2))], axis=-1)
