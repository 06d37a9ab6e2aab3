"""The head of a graph made elsewhere: tables with a row for each anchor, more or less decoded already."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipeline.export.heads.base import Decoded, Head, TopAnchors, ones_like
from pipeline.export.heads.pairs import best_pairs, take
from pipeline.graph.ops import Ops, Tensor
from pipeline.spec import Task


@dataclass(frozen=True)
class Piece:
    """A graph output that holds `rows` anchors of each image."""

    name: str
    rows: int
    planes: int = 0  # if its numbers come plane by plane ([B,planes,...]) and not anchor by anchor: how many planes


@dataclass(frozen=True)
class Table:
    """Columns `start` to `stop` of pieces that together make [B,A,width]."""

    pieces: tuple[Piece, ...]
    width: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def columns(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int) -> "Table":
        return replace(self, start=start, stop=stop)

    def read(self, ops: Ops) -> Tensor:
        """The table as one tensor [B,A,columns]."""
        parts = []
        for piece in self.pieces:
            tensor = _output(ops, piece.name)
            if piece.planes:
                tensor = ops("Reshape", tensor, [-1, piece.planes, piece.rows * self.width // piece.planes])
                tensor = ops("Transpose", tensor, perm=[0, 2, 1])
            parts.append(ops("Reshape", tensor, [-1, piece.rows, self.width]))
        whole = ops.concat(parts, axis=1)
        return whole if self.columns == self.width else ops.slice(whole, self.start, self.stop)


@dataclass(frozen=True)
class Coding:
    """What the four numbers of a box mean."""

    centred: bool  # centre and size, else two corners
    y_first: bool = False
    anchors: np.ndarray | None = None  # [A,4], in the same order; if given, the numbers are offsets from them
    variances: tuple[float, ...] = (1, 1, 1, 1)
    scale: tuple[int, int] = (1, 1)  # the canvas's width and height, where the numbers are shares of it
    limit: tuple[int, int] | None = None  # the same, where boxes are clipped to the canvas before NMS

    def corners(self, ops: Ops, boxes: Tensor, anchors: Tensor | None) -> Tensor:
        """[B,N,4] as x1, y1, x2, y2 in pixels."""
        if anchors is not None:
            boxes = ops("Mul", boxes, np.array(self.variances, np.float32))
            if not self.centred:
                boxes = ops("Add", boxes, anchors)
        if self.centred:
            centre = ops.slice(boxes, 0, 2)
            size = ops.slice(boxes, 2, 4)
            if anchors is not None:
                unit = ops.slice(anchors, 2, 4)
                centre = ops("Add", ops("Mul", centre, unit), ops.slice(anchors, 0, 2))
                size = ops("Mul", ops("Exp", size), unit)
            boxes = ops.corners(centre, size)
        if self.y_first:
            boxes = ops("Gather", boxes, [1, 0, 3, 2], axis=2)
        if self.scale != (1, 1):
            boxes = ops("Mul", boxes, np.array(self.scale * 2, np.float32))
        if self.limit:
            boxes = ops("Min", ops("Relu", boxes), np.array(self.limit * 2, np.float32))
        return boxes


@dataclass
class TableHead(Head):
    """Reads boxes, scores and what else the task needs from the outputs of a graph."""

    boxes: Table
    scores: Table
    coding: Coding
    objectness: Table | None = None
    activation: Literal["Sigmoid", "Softmax"] | None = None
    background: int = -1  # it keeps its number and is never reported
    end_to_end: bool = False
    best_class_only: bool = False  # though end to end, it reports a box under one class, as heads with NMS do
    task: Task = "detect"
    further: Table | None = None  # mask coefficients, keypoints or the angle
    flat_points: bool = False  # the keypoints have no confidence
    protos: str | None = None

    def __post_init__(self) -> None:
        if self.further and self.flat_points:
            self.extras = self.further.columns * 3 // 2
        elif self.further:
            self.extras = self.further.columns

    @property
    def keeps_pairs(self) -> bool:
        """Whether its candidates are the best pairs of box and class, so that a box may come under two classes."""
        return self.end_to_end and not self.best_class_only

    @property
    def tensors(self) -> list[str]:
        """The graph outputs that it reads."""
        names = [piece.name for table in (self.boxes, self.scores) for piece in table.pieces]
        if self.protos:
            names.append(self.protos)
        return list(dict.fromkeys(names))

    def anchors(self, height: int, width: int) -> int:
        return self.boxes.rows

    def rank(self, ops: Ops) -> Tensor:
        best = ops.reduce("ReduceMax", self._activate(ops, self.scores.read(ops)), 2, keepdims=True)
        return ops("Squeeze", self._times_objectness(ops, best), [2])

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        def rows(table: Table) -> Tensor:
            return top.rows(table.read(ops), table.columns)

        anchors = None if self.coding.anchors is None else top.table(self.coding.anchors)
        boxes = self.coding.corners(ops, rows(self.boxes), anchors)
        extras = self._extras(ops, rows(self.further)) if self.further else None
        protos = _output(ops, self.protos) if self.protos else None
        table = self._activate(ops, rows(self.scores))
        if not self.keeps_pairs:
            return Decoded(boxes, top.rank, ops("ArgMax", table, axis=2, keepdims=0), extras, protos)
        picked, scores, classes = best_pairs(ops, top, table, self.scores.columns)
        extras = None if extras is None else take(ops, extras, picked, self.extras)
        return Decoded(take(ops, boxes, picked, 4), scores, classes, extras, protos)

    def everything(self, ops: Ops) -> list[Tensor]:
        """All anchors' boxes and class scores, then extras and prototypes: what a `Reference` returns."""
        anchors = None if self.coding.anchors is None else ops.constant(self.coding.anchors[None])
        boxes = self.coding.corners(ops, self.boxes.read(ops), anchors)
        scores = self._times_objectness(ops, self._activate(ops, self.scores.read(ops)))
        tensors = [boxes, scores]
        if self.further:
            tensors.append(self._extras(ops, self.further.read(ops)))
        if self.protos:
            tensors.append(_output(ops, self.protos))
        return tensors

    def _activate(self, ops: Ops, scores: Tensor) -> Tensor:
        if self.activation == "Softmax":
            scores = ops("Softmax", scores, axis=2)
        elif self.activation == "Sigmoid":
            scores = ops("Sigmoid", scores)
        if self.background >= 0:
            scores = ops("Mul", scores, (np.arange(self.scores.columns) != self.background).astype(np.float32))
        return scores

    def _times_objectness(self, ops: Ops, scores: Tensor) -> Tensor:
        if self.objectness is None:
            return scores
        return ops("Mul", scores, self.objectness.read(ops))

    def _extras(self, ops: Ops, values: Tensor) -> Tensor:
        if not self.flat_points:
            return values
        points = ops("Reshape", values, [0, 0, -1, 2])
        confidence = ones_like(ops, ops.slice(points, 0, 1))
        return ops("Reshape", ops.concat([points, confidence]), [0, 0, self.extras])


def _output(ops: Ops, name: str) -> Tensor:
    return next(tensor for tensor in ops.graph.outputs if tensor.name == name)
