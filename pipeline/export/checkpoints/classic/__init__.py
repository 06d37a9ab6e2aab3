"""Checkpoints of classic YOLOv5 and YOLOv7, which need neither repository."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from pipeline.export.checkpoints.classic import layers
from pipeline.export.checkpoints.classic.folding import fold, head_convolutions
from pipeline.export.checkpoints.traceable import Traceable, corners, head_inputs
from pipeline.export.heads.anchors import AnchorHead
from pipeline.export.heads.base import Head
from pipeline.export.heads.tasks import MaskHead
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
    "models.common.Proto": layers.Proto,
    "models.common.SPP": layers.SPP,
    "models.common.SPPF": layers.SPPF,
    "models.yolo.Detect": layers.Detect,
    "models.yolo.Segment": layers.Segment,
    "models.yolo.SegmentationModel": layers.Model,
    "models.yolo.DetectionModel": layers.Model,
    "models.yolo.Model": layers.Model,
}
_V7_ONLY: dict[str, type[nn.Module]] = {
    "models.common.DownC": layers.DownC,
    "models.common.ImplicitA": layers.Implicit,
    "models.common.ImplicitM": layers.Implicit,
    "models.common.MP": layers.Pooling,
    "models.common.ReOrg": layers.ReOrg,
    "models.common.RepConv": layers.RepConv,
    "models.common.SP": layers.Pooling,
    "models.common.SPPCSPC": layers.SPPCSPC,
    "models.common.Shortcut": layers.Shortcut,
    "models.yolo.IAuxDetect": layers.IDetect,
    "models.yolo.IDetect": layers.IDetect,
}
LAYERS = _V5 | _V7_ONLY  # from the names in a pickle to our classes


class Classic(Traceable):
    """A YOLOv5 or YOLOv7 model, on this package's own layers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        head = model.model[-1]
        v7 = any(type(layer) in _V7_ONLY.values() for layer in model.modules())
        self.family = "YOLOv7" if v7 else "YOLOv5"
        self.classes = head.nc
        self.strides = [int(stride) for stride in head.stride]
        self.stride = max(self.strides)
        # Where `anchor_grid` is a buffer, it is what the original code decodes with; elsewhere it is a stale cache.
        pixels = dict(head.named_buffers()).get("anchor_grid", head.anchors * head.stride.view(-1, 1, 1))
        self.priors = pixels.reshape(len(self.strides), -1, 2)
        self.has_masks = isinstance(head, layers.Segment)
        # With one class YOLOv7 never trains the class output, and scores by objectness alone.
        self.classless = v7 and head.nc == 1 and not self.has_masks
        self.original = model
        self.folded = fold(deepcopy(model.model))
        self.box_convs = head_convolutions(head, slice(0, 5))  # with the objectness
        self.class_convs = head_convolutions(head, slice(5, 5 + head.nc))
        if self.has_masks:
            self.mask_convs = head_convolutions(head, slice(5 + head.nc, None))

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        """For each level the box map, then any class maps and mask maps; last, any mask prototypes."""
        features = head_inputs(self.folded, images)
        maps = [conv(x) for conv, x in zip(self.box_convs, features, strict=False)]
        if not self.classless:
            maps += [conv(x) for conv, x in zip(self.class_convs, features, strict=False)]
        if self.has_masks:
            maps += [conv(x) for conv, x in zip(self.mask_convs, features, strict=True)]
            maps.append(self.folded[-1].proto(features[0]))
        return maps

    def head(self, outputs: list[Tensor], canvas: Canvas) -> Head:
        levels = len(self.strides)
        class_maps = outputs[levels : 2 * levels]
        boxes = AnchorHead(outputs[:levels], class_maps, self.strides, self.priors.numpy(), self.classes, canvas)
        if not self.has_masks:
            return boxes
        return MaskHead(boxes, outputs[2 * levels : -1], outputs[-1])

    def reference(self, images: torch.Tensor) -> list[torch.Tensor]:
        outputs = self.original(images)
        levels = []
        coefficients = []
        for raw, stride, priors in zip(outputs, self.strides, self.priors, strict=False):
            columns = raw.unflatten(1, (len(priors), -1)).movedim(2, -1)  # [B,anchors,H,W,5+classes+coefficients]
            coefficients.append(columns[..., 5 + self.classes :].flatten(1, 3))
            y = columns[..., : 5 + self.classes].sigmoid()
            height, width = y.shape[2:4]
            cells = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1)
            centre = (2 * y[..., :2] - 0.5 + cells) * stride
            size = (2 * y[..., 2:4]) ** 2 * priors[:, None, None]
            scores = y[..., 4:5]
            if not self.classless:
                scores = scores * y[..., 5:]
            levels.append(torch.cat([centre, size, scores], -1).flatten(1, 3))
        rows = torch.cat(levels, 1)
        predictions = [corners(rows), rows[..., 4:]]
        if self.has_masks:
            predictions += [torch.cat(coefficients, 1), outputs[-1]]
        return predictions
