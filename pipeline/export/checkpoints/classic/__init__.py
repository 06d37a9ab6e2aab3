"""Checkpoints of classic YOLOv5 and YOLOv7, which need neither repository."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from pipeline.export.checkpoints.classic import layers
from pipeline.export.checkpoints.classic.folding import fold, head_convolutions
from pipeline.export.checkpoints.source import Source, corners, head_inputs
from pipeline.export.heads.anchors import AnchorHead
from pipeline.graph.ops import Tensor
from pipeline.spec import Canvas

_V5: dict[str, type[nn.Module]] = {
    "models.common.Bottleneck": layers.Bottleneck,
    "models.common.BottleneckCSP": layers.BottleneckCSP,
    "models.common.C3": layers.C3,
    "models.common.Concat": layers.Concat,
    "models.common.Conv": layers.Conv,
    "models.common.DWConv": layers.Conv,
    "models.common.Focus": layers.Focus,
    "models.common.SPP": layers.SPP,
    "models.common.SPPF": layers.SPPF,
    "models.yolo.Detect": layers.Detect,
    "models.yolo.DetectionModel": layers.Model,
    "models.yolo.Model": layers.Model,
}
_V7_ONLY: dict[str, type[nn.Module]] = {
    "models.common.DownC": layers.DownC,
    "models.common.ImplicitA": layers.Implicit,
    "models.common.ImplicitM": layers.Implicit,
    "models.common.MP": layers.Pool,
    "models.common.ReOrg": layers.ReOrg,
    "models.common.RepConv": layers.RepConv,
    "models.common.SP": layers.Pool,
    "models.common.SPPCSPC": layers.SPPCSPC,
    "models.common.Shortcut": layers.Shortcut,
    "models.yolo.IAuxDetect": layers.IDetect,
    "models.yolo.IDetect": layers.IDetect,
}
LAYERS = _V5 | _V7_ONLY  # from the names in a pickle to our classes


class Classic(Source):
    def __init__(self, model: Any) -> None:
        super().__init__()
        head = model.model[-1]
        v7 = any(type(layer) in _V7_ONLY.values() for layer in model.modules())
        self.family, self.classes = "YOLOv7" if v7 else "YOLOv5", head.nc
        self.strides = [int(stride) for stride in head.stride]
        self.stride = max(self.strides)
        # Where `anchor_grid` is a buffer, it is what the original code decodes with; elsewhere it is a stale cache.
        pixels = dict(head.named_buffers()).get("anchor_grid", head.anchors * head.stride.view(-1, 1, 1))
        self.priors = pixels.reshape(len(self.strides), -1, 2)
        # With one class YOLOv7 never trains the class output, and scores by objectness alone.
        self.classless = v7 and head.nc == 1
        self.original, self.folded = model, fold(deepcopy(model.model))
        self.box_convs, self.class_convs = head_convolutions(head)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        features = head_inputs(self.folded, images)
        branches = [self.box_convs] if self.classless else [self.box_convs, self.class_convs]
        return [conv(x) for branch in branches for conv, x in zip(branch, features, strict=False)]

    def head(self, outputs: list[Tensor], canvas: Canvas) -> AnchorHead:
        levels = len(self.strides)
        return AnchorHead(outputs[:levels], outputs[levels:], self.strides, self.priors.numpy(), self.classes, canvas)

    def reference(self, images: torch.Tensor) -> list[torch.Tensor]:
        levels = []
        for raw, stride, priors in zip(self.original(images), self.strides, self.priors, strict=True):
            y = raw.unflatten(1, (len(priors), -1)).movedim(2, -1).sigmoid()  # [B,anchors,H,W,5+classes]
            cells = torch.stack(torch.meshgrid(torch.arange(y.shape[3]), torch.arange(y.shape[2]), indexing="xy"), -1)
            centre, size = (2 * y[..., :2] - 0.5 + cells) * stride, (2 * y[..., 2:4]) ** 2 * priors[:, None, None]
            scores = y[..., 4:5] if self.classless else y[..., 4:5] * y[..., 5:]
            levels.append(torch.cat([centre, size, scores], -1).flatten(1, 3))
        rows = torch.cat(levels, 1)
        return [corners(rows), rows[..., 4:]]
