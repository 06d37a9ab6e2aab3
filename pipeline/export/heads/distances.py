"""The anchor-free head of YOLOv8 and its kin: class logits, and the distances from a cell to its box's four sides."""

from dataclasses import dataclass

import numpy as np

from pipeline.export.heads.base import Decoded, Head, TopAnchors, cell_table
from pipeline.graph.ops import Ops, Tensor
from pipeline.spec import Canvas


@dataclass
class DistanceHead(Head):
    box_maps: list[Tensor]  # per level [B,4*bins,H,W]
    class_maps: list[Tensor]  # per level [B,classes,H,W]
    strides: list[int]
    classes: int
    bins: int  # a distance is the mean of a distribution over this many bins; 1 if it is given directly
    canvas: Canvas

    def anchors(self, height: int, width: int) -> int:
        return sum((height // stride) * (width // stride) for stride in self.strides)

    def rank(self, ops: Ops) -> Tensor:
        best = [ops.reduce("ReduceMax", level, 1, keepdims=True) for level in self.class_maps]
        return ops.concat([ops("Reshape", level, [0, -1]) for level in best], axis=1)

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        distances = top.cells(self.box_maps, 4 * self.bins)
        if self.bins > 1:
            weights = ops("Softmax", ops("Reshape", distances, [0, -1, 4, self.bins]), axis=3)
            distances = ops.reduce("ReduceSum", ops("Mul", weights, np.arange(self.bins, dtype=np.float32)), 3)
        cells = top.grid(self.box_maps, [cell_table(self.canvas, stride) for stride in self.strides])
        centre = ops("Add", ops.slice(cells, 0, 2), 0.5)
        stride = ops.slice(cells, 2, 3)
        sides = ops("Add", ops.concat([centre, centre]), ops("Mul", distances, [-1.0, -1.0, 1.0, 1.0]))
        classes = ops("ArgMax", top.cells(self.class_maps, self.classes), axis=2, keepdims=0)
        return Decoded(ops("Mul", sides, stride), ops("Sigmoid", top.rank), classes)
