"""Checkpoints of the Ultralytics package, whose own layer classes run them."""

import os
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import nn

from pipeline.errors import require
from pipeline.export.checkpoints.source import Source, corners, head_inputs
from pipeline.export.heads.base import Head
from pipeline.export.heads.distances import DistanceHead
from pipeline.graph import Tensor
from pipeline.spec import Canvas

# Layers that only compute. Left out: those that download (TorchVision) and those that need text prompts.
_LAYERS = """
    A2C2f AAttn ABlock AConv ADown AIFI Attention Bottleneck BottleneckCSP C1 C2 C2PSA C2f C2fCIB C2fPSA C3 C3Ghost
    C3TR C3f C3k C3k2 C3x CBAM CBFuse CBLinear CIB ChannelAttention Concat Conv Conv2 ConvTranspose DFL DWConv
    DWConvTranspose2d DeformableTransformerDecoder DeformableTransformerDecoderLayer ELAN1 Focus GhostBottleneck
    GhostConv HGBlock HGStem Index LayerNorm2d LightConv MLP MLPBlock MSDeformAttn PSA PSABlock Proto Proto26 RealNVP
    RepBottleneck RepC3 RepCSP RepConv RepNCSPELAN4 RepVGGDW ResNetBlock ResNetLayer SCDown SPP SPPELAN SPPF
    SpatialAttention TransformerBlock TransformerEncoderLayer TransformerLayer
    Detect OBB OBB26 Pose Pose26 RTDETRDecoder Segment Segment26 v10Detect
    DetectionModel OBBModel PoseModel RTDETRDetectionModel SegmentationModel
"""
_HOMES = ("modules.block", "modules.conv", "modules.head", "modules.transformer", "tasks")


@cache
def _classes() -> dict[str, type[nn.Module]]:
    # Read once, on import. Without them it looks up hosts, may report errors home, installs packages and prints.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    found = {k: v for home in _HOMES for k, v in vars(require(f"ultralytics.nn.{home}", "export")).items()}
    classes = {name: found[name] for name in _LAYERS.split() if name in found}
    return {**classes, "Silence": nn.Identity, "YOLOv10DetectionModel": classes["DetectionModel"]}


def layer_class(pickled: str) -> type[nn.Module] | None:
    """Layers have moved between modules over the years, but kept their names."""
    home, _, name = pickled.removeprefix("ultralytics.nn.").rpartition(".")
    return _classes().get(name) if home in ("modules", *_HOMES) else None


def source(model: Any) -> Source:
    return Yolo(model)


class Yolo(Source):
    def __init__(self, model: Any) -> None:
        super().__init__()
        head = model.model[-1]
        head.shape, head.export, head.xyxy = None, False, False  # the saved grid is stale
        self.original, self.fused = model, deepcopy(model).fuse(verbose=False)
        self.family, self.classes = "YOLOv8", head.nc
        self.strides = [int(stride) for stride in head.stride]
        self.stride = max(self.strides)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        head, features = self.fused.model[-1], head_inputs(self.fused.model, images)
        return [layer(x) for branch in (head.cv2, head.cv3) for layer, x in zip(branch, features, strict=True)]

    def head(self, outputs: list[Tensor], canvas: Canvas) -> Head:
        n = len(self.strides)
        return DistanceHead(outputs[:n], outputs[n:], self.strides, self.classes, self.fused.model[-1].reg_max, canvas)

    def reference(self, images: torch.Tensor) -> list[torch.Tensor]:
        rows = self.original(images)[0].transpose(1, 2)
        return [corners(rows), rows[..., 4:]]
