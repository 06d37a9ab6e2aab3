"""What the tracer needs to know about a family of checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pipeline.export.heads.base import Head
from pipeline.graph.ops import Tensor
from pipeline.spec import Canvas, Resize


class Traceable(nn.Module, ABC):
    """A loaded model. Calling it gives the head's raw outputs, from layers rearranged for speed."""

    family: str
    classes: int
    stride: int  # of the coarsest map
    resize: Resize = "center"
    end_to_end = False  # whether its head needs no NMS
    any_size = True  # whether one traced graph can serve several canvases

    @abstractmethod
    def head(self, outputs: list[Tensor], canvas: Canvas) -> Head:
        """The adapter for the traced outputs."""

    @abstractmethod
    def reference(self, images: torch.Tensor) -> Sequence[torch.Tensor]:
        """The predictions of the untouched model, as `check.Reference` describes them."""


def head_inputs(layers: Any, x: Any) -> list[torch.Tensor]:
    """Run all layers but the last, and return that one's inputs.

    In every YOLO, a layer's `f` lists those that feed it; -1 is the one before.
    """
    outputs: list[torch.Tensor] = []
    *body, head = layers
    for layer in body:
        if not isinstance(layer.f, int):
            x = [x if index == -1 else outputs[index] for index in layer.f]
        elif layer.f != -1:
            x = outputs[layer.f]
        x = layer(x)
        outputs.append(x)
    return [outputs[index] for index in head.f]


def corners(boxes: torch.Tensor) -> torch.Tensor:
    """Centre and size [...,4] as x1, y1, x2, y2."""
    centre = boxes[..., :2]
    half = boxes[..., 2:4] / 2
    return torch.cat([centre - half, centre + half], -1)
