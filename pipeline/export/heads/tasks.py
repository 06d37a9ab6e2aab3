"""Masks, keypoints and angles: further maps beside the box and class maps of a `DistanceHead`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pipeline.export.heads.base import Chosen, Decoded, Head, cell_table
from pipeline.export.heads.distances import DistanceHead
from pipeline.graph.ops import Ops, Tensor


@dataclass
class _TaskHead(Head):
    boxes: DistanceHead
    maps: list[Tensor]  # per level [B,channels,H,W]

    def anchors(self, height: int, width: int) -> int:
        return self.boxes.anchors(height, width)

    def rank(self, ops: Ops) -> Tensor:
        return self.boxes.rank(ops)

    def _cells(self, ops: Ops, chosen: Chosen) -> tuple[Tensor, Tensor]:
        """The chosen cells' centres in pixels [B,K,2], and their strides [B,K,1]."""
        cells = chosen.grid(self.maps, [cell_table(self.boxes.canvas, stride) for stride in self.boxes.strides])
        stride = ops.slice(cells, 2, 3)
        return ops("Mul", ops("Add", ops.slice(cells, 0, 2), 0.5), stride), stride


@dataclass
class MaskHead(_TaskHead):
    protos: Tensor

    def __post_init__(self) -> None:
        self.task, self.extras = "segment", self.maps[0].shape[1]

    def decode(self, ops: Ops, chosen: Chosen) -> Decoded:
        return replace(self.boxes.decode(ops, chosen), extras=chosen.cells(self.maps, self.extras), protos=self.protos)


@dataclass
class KeypointHead(_TaskHead):
    points: int
    columns: int  # 3 if each point has a confidence, else 2
    gain: float  # a point lies gain * output + shift cells from its cell's centre
    shift: float

    def __post_init__(self) -> None:
        self.task, self.extras = "pose", 3 * self.points

    def decode(self, ops: Ops, chosen: Chosen) -> Decoded:
        raw = ops("Reshape", chosen.cells(self.maps, self.points * self.columns), [0, 0, self.points, self.columns])
        centre, stride = (ops("Unsqueeze", tensor, [2]) for tensor in self._cells(ops, chosen))
        cells = ops("Add", ops("Mul", ops.slice(raw, 0, 2), self.gain), self.shift)
        where = ops("Add", ops("Mul", cells, stride), centre)
        last = ops("Sigmoid", ops.slice(raw, self.columns - 1, self.columns))
        confidence = last if self.columns == 3 else ops("Add", ops("Mul", last, 0.0), 1.0)
        extras = ops("Reshape", ops.concat([where, confidence]), [0, 0, self.extras])
        return replace(self.boxes.decode(ops, chosen), extras=extras)


@dataclass
class AngleHead(_TaskHead):
    in_radians: bool  # else a logit that spans -45 to 135 degrees

    def __post_init__(self) -> None:
        self.task, self.extras = "obb", 1

    def decode(self, ops: Ops, chosen: Chosen) -> Decoded:
        found, angle = self.boxes.decode(ops, chosen), chosen.cells(self.maps, 1)
        if not self.in_radians:
            angle = ops("Mul", ops("Sub", ops("Sigmoid", angle), 0.25), math.pi)
        # The distances run along the box's own axes, so its centre turns about the cell's.
        cell, low, high = self._cells(ops, chosen)[0], ops.slice(found.boxes, 0, 2), ops.slice(found.boxes, 2, 4)
        offset = ops("Sub", ops("Mul", ops("Add", low, high), 0.5), cell)
        across = ops("Mul", ops.concat([ops.slice(offset, 1, 2), ops.slice(offset, 0, 1)]), np.array([-1.0, 1.0]))
        turned = ops("Add", ops("Mul", offset, ops("Cos", angle)), ops("Mul", across, ops("Sin", angle)))
        return replace(found, boxes=ops.corners(ops("Add", cell, turned), ops("Sub", high, low)), extras=angle)
