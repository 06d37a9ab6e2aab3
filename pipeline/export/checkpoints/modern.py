"""Checkpoints of the Ultralytics package, whose own layer classes run them."""

import logging
import os
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import nn

from pipeline.environment import providers
from pipeline.errors import PipelineError, require
from pipeline.export.checkpoints.area_attention import merge_projections
from pipeline.export.checkpoints.traceable import Traceable, corners, head_inputs
from pipeline.export.heads.base import Head
from pipeline.export.heads.distances import DistanceHead
from pipeline.export.heads.pairs import OneToOneHead, QueryHead
from pipeline.export.heads.tasks import AngleHead, KeypointHead, MaskHead
from pipeline.graph.ops import Tensor
from pipeline.spec import MAX_CANDIDATES, Canvas

log = logging.getLogger("pipeline")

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

# The first of these layers that a model holds gives it its name.
_FAMILIES = {
    "v10Detect": "YOLOv10",
    "A2C2f": "YOLO12",
    "C3k2": "YOLO11",
    "RepNCSPELAN4": "YOLOv9",
    "C2f": "YOLOv8",
    "C3": "YOLOv5u",
    "Bottleneck": "YOLOv3u",
    "ConvTranspose2d": "YOLOv6",
}


@cache
def _classes() -> dict[str, type[nn.Module]]:
    # Ultralytics reads these on import. Without them it looks up hosts, reports errors, installs packages and prints.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    found: dict[str, Any] = {}
    for home in _HOMES:
        found.update(vars(require(f"ultralytics.nn.{home}", "export")))
    classes = {name: found[name] for name in _LAYERS.split() if name in found}
    return {**classes, "Silence": nn.Identity, "YOLOv10DetectionModel": classes["DetectionModel"]}


def layer_class(pickled: str) -> type[nn.Module] | None:
    """The installed class for a name in a checkpoint. Layers have moved between modules, but kept their names."""
    home, _, name = pickled.removeprefix("ultralytics.nn.").rpartition(".")
    if home not in ("modules", *_HOMES):
        return None
    if name not in _classes() and name in _LAYERS.split():
        _need_ultralytics_8_4(f"the layer {name}")
    return _classes().get(name)


def _need_ultralytics_8_4(what: str) -> None:
    """Refuse `what` if the installed Ultralytics is older. Installing this package leaves a user's own in place."""
    version = require("ultralytics", "export").__version__
    if [int(part) for part in version.split(".")[:2]] >= [8, 4]:
        return
    packages = providers("ultralytics")
    name = packages[0].name if packages else "ultralytics"
    raise PipelineError(
        f"{what} needs Ultralytics 8.4 or later, and this is {version}. Run: pip install --upgrade --no-deps {name}"
    )


def _check_version(model: Any) -> None:
    """Earlier versions load these models without complaint, and ignore some of their layers' settings."""
    if getattr(model.model[-1], "reg_max", None) == 1:
        _need_ultralytics_8_4("YOLO26")
    for layer in model.modules():
        if type(layer).__name__ == "SPPF" and (getattr(layer, "add", False) or getattr(layer, "n", 3) != 3):
            _need_ultralytics_8_4("this model's SPPF layer")


def traceable(model: Any, nms_free: bool) -> Traceable:
    """The adapter for a model. `nms_free` asks for the one-to-one head, if the model has a choice."""
    _check_version(model)
    merge_projections(model)
    if type(model.model[-1]).__name__ == "RTDETRDecoder":
        return Detr(model)
    return Yolo(model, nms_free)


def _family(model: Any) -> str:
    if model.model[-1].reg_max == 1:
        return "YOLO26"
    held = {type(layer).__name__ for layer in model.modules()}
    return next((name for layer, name in _FAMILIES.items() if layer in held), "Ultralytics YOLO")


def _select_head(head: Any, nms_free: bool) -> bool:
    """Switch `head` to the branch that Ultralytics would run, and say whether that is the one-to-one branch.

    YOLOv10 and YOLO26 train two branches. The one-to-many branch, which needs NMS, is taken unless `nms_free`.
    Fusing a model removes the branch that was not in use, and then there is no choice.
    """
    has_one_to_one = getattr(head, "one2one_cv2", None) is not None
    has_one_to_many = head.cv2 is not None and any(True for _ in head.cv2.parameters())
    if not has_one_to_many:
        head.cv2 = head.cv3 = None  # earlier versions left Identity layers in their place
        if not nms_free:
            log.info("This checkpoint was fused and has only its NMS-free head left, so that is exported")
    one_to_one = has_one_to_one and (nms_free or not has_one_to_many)
    head.end2end = one_to_one
    return one_to_one


class Yolo(Traceable):
    """Any of Ultralytics' YOLO models, for any task that has boxes."""

    def __init__(self, model: Any, nms_free: bool) -> None:
        super().__init__()
        head = model.model[-1]
        self.end_to_end = _select_head(head, nms_free)
        head.shape = None  # the saved grid is stale
        head.max_det = MAX_CANDIDATES
        head.export = False
        head.xyxy = False
        head.agnostic_nms = False
        self.original = model
        self.fused = deepcopy(model).fuse(verbose=False)
        self.family = _family(model)
        self.kind = type(head).__name__
        self.classes = head.nc
        self.strides = [int(stride) for stride in head.stride]
        self.stride = max(self.strides)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        """For each level the box map, then the class maps, then the task's maps; last, any mask prototypes."""
        head = self.fused.model[-1]
        features = head_inputs(self.fused.model, images)

        def branch(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            layers = getattr(head, f"one2one_{name}" if self.end_to_end else name)
            return [layer(x) for layer, x in zip(layers, inputs, strict=True)]

        outputs = branch("cv2", features) + branch("cv3", features)
        if self.kind == "Pose26":
            outputs += branch("cv4_kpts", branch("cv4", features))
        elif hasattr(head, "cv4"):
            outputs += branch("cv4", features)
        if self.kind.startswith("Segment"):
            outputs.append(head.proto(features if self.kind == "Segment26" else features[0]))
        return outputs

    def head(self, outputs: list[Tensor], canvas: Canvas) -> Head:
        saved = self.fused.model[-1]
        levels = len(self.strides)
        box_maps = outputs[:levels]
        class_maps = outputs[levels : 2 * levels]
        maps = outputs[2 * levels : 3 * levels]
        boxes = DistanceHead(box_maps, class_maps, self.strides, self.classes, saved.reg_max, canvas)
        head: Head = boxes
        if self.kind.startswith("Segment"):
            head = MaskHead(boxes, maps, outputs[-1])
        elif self.kind.startswith("Pose"):
            points, columns = saved.kpt_shape
            if self.kind == "Pose26":
                head = KeypointHead(boxes, maps, points, columns, gain=1.0, shift=0.0)
            else:
                head = KeypointHead(boxes, maps, points, columns, gain=2.0, shift=-0.5)
        elif self.kind.startswith("OBB"):
            head = AngleHead(boxes, maps, in_radians=self.kind == "OBB26")
        return OneToOneHead(head, class_maps, self.classes) if self.end_to_end else head

    def reference(self, images: torch.Tensor) -> list[torch.Tensor]:
        rows, raw = self.original(images)
        protos = []
        if isinstance(rows, tuple):
            rows, *protos = rows
        elif self.kind.startswith("Segment"):  # before Ultralytics 8.4
            protos = [raw[-1]]
        if self.end_to_end:
            boxes = corners(rows) if self.kind.startswith("OBB") else rows[..., :4]
            scores = _score_table(rows, self.classes)
            extras = rows[..., 6:]
        else:
            rows = rows.transpose(1, 2)
            boxes = corners(rows)
            scores = rows[..., 4 : 4 + self.classes]
            extras = rows[..., 4 + self.classes :]
        if self.kind.startswith("Pose") and self.original.model[-1].kpt_shape[1] == 2:
            extras = nn.functional.pad(extras.unflatten(2, (-1, 2)), (0, 1), value=1).flatten(2)
        return [boxes, scores, extras, *protos] if extras.shape[2] else [boxes, scores]


class Detr(Traceable):
    """Ultralytics' RT-DETR."""

    family = "RT-DETR"
    resize = "stretch"
    any_size = False  # it is trained on stretched pictures, and its position codes are traced for one size
    stride = 32
    end_to_end = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        head = model.model[-1]
        head.shapes = []  # the saved anchors are stale
        head.export = False
        head.dynamic = False
        self.original = model
        self.fused = deepcopy(model).fuse(verbose=False)
        self.classes = head.nc

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        boxes, logits = self.fused.model[-1](head_inputs(self.fused.model, images))[1][:2]
        return [boxes[0], logits[0]]

    def head(self, outputs: list[Tensor], canvas: Canvas) -> Head:
        decoder = self.fused.model[-1]
        queries = min(decoder.num_queries, decoder.anchors.shape[1])
        return QueryHead(outputs[0], outputs[1], queries, self.classes, canvas)

    def reference(self, images: torch.Tensor) -> list[torch.Tensor]:
        rows = self.original(images)[0]
        height, width = images.shape[2:]
        return [corners(rows) * torch.tensor([width, height] * 2), _score_table(rows, self.classes)]


def _score_table(rows: torch.Tensor, classes: int) -> torch.Tensor:
    """From rows of box, score and class id to [B,rows,classes]."""
    return nn.functional.one_hot(rows[..., 5].long(), classes) * rows[..., 4:5]
