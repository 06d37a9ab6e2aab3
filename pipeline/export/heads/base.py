"""What a model family must provide, and the tools it gets for that."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from pipeline.graph.ops import Graph, Ops, Tensor
from pipeline.spec import Canvas, Task


@dataclass
class Decoded:
    """The K candidates of each image, in the form that `pipeline.spec` gives for the boundary."""

    boxes: Tensor
    scores: Tensor  # must rise with the rank
    classes: Tensor  # of any integer type
    extras: Tensor | None = None
    protos: Tensor | None = None


class TopAnchors:
    """The K best anchors of each image. The anchors of maps are numbered level by level, then row by row."""

    def __init__(self, ops: Ops, rank: Tensor, count: Tensor) -> None:
        self._ops = ops
        self.count = count  # K, as the constant that can be changed in a finished graph
        self.rank, self.index = ops("TopK", rank, count, axis=1, outputs=2)  # both [B,K]
        shape = ops("Shape", rank)
        total = ops("ReduceProd", shape, keepdims=0)
        anchors = ops("Gather", shape, 1)
        image_starts = ops("Unsqueeze", ops("Range", 0, total, anchors), [1])
        self._batch_index = ops("Add", self.index, image_starts)  # into all images' anchors, end to end

    def rows(self, tensor: Tensor, columns: int) -> Tensor:
        """The top anchors' rows: [B,A,columns] -> [B,K,columns]."""
        return self._ops("Gather", self._ops("Reshape", tensor, [-1, columns]), self._batch_index)

    def cells(self, maps: list[Tensor], columns: int) -> Tensor:
        """The top anchors' values in maps: [B,n*columns,H,W] with n anchors in each cell -> [B,K,columns]."""
        return self.rows(flatten(self._ops, maps, columns), columns)

    def table(self, values: Tensor | np.ndarray) -> Tensor:
        """The top anchors' rows of a table that is the same for all images: [A,n] -> [B,K,n]."""
        return self._ops("Gather", values, self.index)

    def grid(self, maps: list[Tensor], tables: list[np.ndarray]) -> Tensor:
        """Like `table`, from one [H,W,...,n] table per map, made for the full canvas and cut to the map's size."""
        ops = self._ops
        parts = []
        for level, table in zip(maps, tables, strict=True):
            columns = table.shape[-1]
            if tuple(level.shape[2:]) == table.shape[:2]:
                parts.append(table.reshape(-1, columns))
            else:
                size = ops.slice(ops("Shape", level), 2, 4, axis=0)
                parts.append(ops("Reshape", ops("Slice", table, [0, 0], size, [0, 1]), [-1, columns]))
        if all(isinstance(part, np.ndarray) for part in parts):
            return self.table(np.concatenate(parts))
        return self.table(ops.concat(parts, axis=0))


def flatten(ops: Ops, maps: list[Tensor], columns: int) -> Tensor:
    """Maps [B,n*columns,H,W] as one table [B,A,columns] with a row for each anchor."""
    levels = []
    for level in maps:
        channels_last = ops("Transpose", level, perm=[0, 2, 3, 1])
        levels.append(ops("Reshape", channels_last, [0, -1, columns]))
    return ops.concat(levels, axis=1)


def ones_like(ops: Ops, tensor: Tensor) -> Tensor:
    """Ones in the shape of a finite FP32 tensor."""
    return ops("Add", ops("Mul", tensor, 0.0), 1.0)


def cell_table(canvas: Canvas, stride: int) -> np.ndarray:
    """FP32 [H,W,3]: each cell's column, row and stride."""
    rows, columns = np.mgrid[: canvas.height // stride, : canvas.width // stride]
    return np.stack([columns, rows, np.full_like(rows, stride)], axis=-1).astype(np.float32)


class Head(ABC):
    """One family's way from raw outputs to candidates: rank all anchors cheaply, decode only the best."""

    task: Task = "detect"
    end_to_end = False  # leaves no duplicates, so needs no NMS
    extras = 0  # columns of `Decoded.extras`

    @abstractmethod
    def anchors(self, height: int, width: int) -> int:
        """How many anchors, A, a canvas of this size has."""

    @abstractmethod
    def rank(self, ops: Ops) -> Tensor:
        """[B,A]: the best class's score of each anchor, or anything that rises with it, such as its logit."""

    @abstractmethod
    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        """Boxes, scores and classes of the top anchors."""


@dataclass
class Network:
    """A graph from `images` to raw outputs, and what they mean."""

    graph: Graph
    head: Head
    family: str
    names: tuple[str, ...]
    canvas: Canvas
    fixed_batch: int | None = None
