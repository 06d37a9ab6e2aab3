"""Masks, keypoints and angles: further maps beside the box and class maps of a head."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pipeline.export.heads.anchors import AnchorHead
from pipeline.export.heads.base import Decoded, Head, TopAnchors, cell_table, ones_like
from pipeline.export.heads.distances import DistanceHead
from pipeline.graph.ops import Ops, Tensor


@dataclass
class _TaskHead(Head):
    boxes: DistanceHead | AnchorHead  # only masks come with the latter
    maps: list[Tensor]  # per level [B,channels,H,W]

    def anchors(self, height: int, width: int) -> int:
        return self.boxes.anchors(height, width)

    def rank(self, ops: Ops) -> Tensor:
        return self.boxes.rank(ops)

    def _cells(self, ops: Ops, top: TopAnchors) -> tuple[Tensor, Tensor]:
        """The top cells' centres in pixels [B,K,2], and their strides [B,K,1]."""
        cells = top.grid(self.maps, [cell_table(self.boxes.canvas, stride) for stride in self.boxes.strides])
        stride = ops.slice(cells, 2, 3)
        return ops("Mul", ops("Add", ops.slice(cells, 0, 2), 0.5), stride), stride


@dataclass
class MaskHead(_TaskHead):
    """Segmentation: the maps hold the coefficients that mix the prototypes into a mask."""

    protos: Tensor

    def __post_init__(self) -> None:
        self.task = "segment"
        self.extras = self.protos.shape[1]

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        return replace(self.boxes.decode(ops, top), extras=top.cells(self.maps, self.extras), protos=self.protos)


@dataclass
class KeypointHead(_TaskHead):
    """Pose: the maps hold each keypoint's offset from its cell."""

    points: int
    columns: int  # 3 if each point has a confidence, else 2
    gain: float  # a point lies gain * output + shift cells from its cell's centre
    shift: float

    def __post_init__(self) -> None:
        self.task = "pose"
        self.extras = 3 * self.points

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        raw = ops("Reshape", top.cells(self.maps, self.points * self.columns), [0, 0, self.points, self.columns])
        centre, stride = (ops("Unsqueeze", tensor, [2]) for tensor in self._cells(ops, top))
        offset_in_cells = ops("Add", ops("Mul", ops.slice(raw, 0, 2), self.gain), self.shift)
        position = ops("Add", ops("Mul", offset_in_cells, stride), centre)
        confidence = ops("Sigmoid", ops.slice(raw, self.columns - 1, self.columns))
        if self.columns == 2:
            confidence = ones_like(ops, confidence)
        extras = ops("Reshape", ops.concat([position, confidence]), [0, 0, self.extras])
        return replace(self.boxes.decode(ops, top), extras=extras)


@dataclass
class AngleHead(_TaskHead):
    """Rotated boxes: the maps hold one angle."""

    in_radians: bool  # else a logit that spans -45 to 135 degrees

    def __post_init__(self) -> None:
        self.task = "obb"
        self.extras = 1

    def decode(self, ops: Ops, top: TopAnchors) -> Decoded:
        found = self.boxes.decode(ops, top)
        angle = top.cells(self.maps, 1)
        if not self.in_radians:
            angle = ops("Mul", ops("Sub", ops("Sigmoid", angle), 0.25), math.pi)
        # The distances run along the box's own axes, so its centre turns about the cell's.
        cell, _ = self._cells(ops, top)
        low = ops.slice(found.boxes, 0, 2)
        high = ops.slice(found.boxes, 2, 4)
        offset = ops("Sub", ops("Mul", ops("Add", low, high), 0.5), cell)
        across = ops("Mul", ops.concat([ops.slice(offset, 1, 2), ops.slice(offset, 0, 1)]), np.array([-1.0, 1.0]))
        turned = ops("Add", ops("Mul", offset, ops("Cos", angle)), ops("Mul", across, ops("Sin", angle)))
        return replace(found, boxes=ops.corners(ops("Add", cell, turned), ops("Sub", high, low)), extras=angle)
