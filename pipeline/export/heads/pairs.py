"""Heads that need no NMS. They keep the best pairs of box and class, so one box may come back under two classes."""

from dataclasses import dataclass

import numpy as np

from pipeline.export.heads.base import Decoded, Head, TopAnchors
from pipeline.graph.ops import Ops, Tensor
from pipeline.spec import Canvas


@dataclass
class OneToOneHead(Head):
    """YOLOv10 and YOLO26: the maps of an ordinary head, trained to fire once for each object."""

    inner: Head
    class_maps: list[Tensor]
    classes: int
    end_to_end = True

    def __post_init__(self) -> None:
        self.task = self.inner.task
        self.extras = self.inner.extras

    def anchors(self, height: int, width: int) -> int:
        return self.inner.anchors(height, width)

    def rank(self, ops: Ops) -> Tensor:
        return self.inner.rank(ops)

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        found = self.inner.decode(ops, top)
        rows, logits, classes = best_pairs(ops, top, top.cells(self.class_maps, self.classes), self.classes)
        extras = take(ops, found.extras, rows, self.extras) if self.extras else None
        return Decoded(take(ops, found.boxes, rows, 4), ops("Sigmoid", logits), classes, extras, found.protos)


@dataclass
class QueryHead(Head):
    """RT-DETR: a fixed number of queries, each with a box and class logits."""

    boxes: Tensor  # [B,queries,4]: centre and size, as shares of the canvas
    logits: Tensor  # [B,queries,classes]
    queries: int
    classes: int
    canvas: Canvas
    end_to_end = True

    def anchors(self, height: int, width: int) -> int:
        return self.queries

    def rank(self, ops: Ops) -> Tensor:
        return ops.reduce("ReduceMax", self.logits, 2)

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        rows, logits, classes = best_pairs(ops, top, top.rows(self.logits, self.classes), self.classes)
        sides = np.array([self.canvas.width, self.canvas.height] * 2, np.float32)
        boxes = ops("Mul", take(ops, top.rows(self.boxes, 4), rows, 4), sides)
        return Decoded(ops.corners(ops.slice(boxes, 0, 2), ops.slice(boxes, 2, 4)), ops("Sigmoid", logits), classes)


def best_pairs(ops: Ops, top: TopAnchors, table: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, values and classes of the K best entries of `table` [B,K,classes].

    No anchor outside the top K can hold a better entry.
    """
    best, index = ops("TopK", ops("Reshape", table, [0, -1]), top.count, axis=1, outputs=2)
    rows = ops("Div", index, classes)
    return rows, best, ops("Sub", index, ops("Mul", rows, classes))


def take(ops: Ops, tensor: Tensor, rows: Tensor, columns: int) -> Tensor:
    """For each image, the `rows` [B,K] of `tensor` [B,K,columns]."""
    return ops("GatherElements", tensor, ops("Tile", ops("Unsqueeze", rows, [2]), [1, 1, columns]), axis=1)
