"""The settings of the NMS that a foreign graph came with."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.export.foreign.anatomy import NMS_OPS, Anatomy
from pipeline.export.foreign.options import NO_BACKGROUND
from pipeline.graph.ops import Node
from pipeline.graph.patterns import constant_value
from pipeline.spec import MAX_CANDIDATES, Thresholds


@dataclass(frozen=True)
class NmsSettings:
    """What a graph's own NMS says about its inputs, and its thresholds."""

    centred: bool  # boxes are centres and sizes, not corners
    thresholds: dict[str, Any]  # fields of `Thresholds`
    takes_logits: bool = False
    background: int | None = None  # None if the operator has no such setting
    anchors: np.ndarray | None = None  # FP32 [A,4], if the boxes are offsets from them


def nms_nodes(anatomy: Anatomy) -> list[Node]:
    """The graph's NMS nodes. It may have one for each class or image."""
    return [node for node in anatomy.selection_nodes() if node.op in NMS_OPS]


def read_nms(anatomy: Anatomy) -> NmsSettings | None:
    """The settings of the graph's first NMS node, if it has one."""
    nodes = nms_nodes(anatomy)
    if not nodes:
        return None
    if nodes[0].op == "NonMaxSuppression":
        return _read_standard_node(nodes[0])
    return _read_plugin(anatomy, nodes[0])


def _read_standard_node(node: Node) -> NmsSettings:
    def scalar_input(index: int) -> float | None:
        value = constant_value(node.inputs[index]) if index < len(node.inputs) else None
        return None if value is None else value.item()

    return NmsSettings(
        centred=bool(node.attrs.get("center_point_box")),
        thresholds=_usable_thresholds(conf=scalar_input(4), iou=scalar_input(3)),
    )


def _read_plugin(anatomy: Anatomy, node: Node) -> NmsSettings:
    def attribute(*spellings: str, default: Any = None) -> Any:
        for name in spellings:
            if name in node.attrs:
                return np.ravel(node.attrs[name])[0].item()  # YOLOv7 writes some as lists of one
        return default

    thresholds = _usable_thresholds(
        conf=attribute("score_threshold", "scoreThreshold"),
        iou=attribute("iou_threshold", "iouThreshold"),
    )
    # Our user did not set the plugin's limit, so no object may vanish by it: it can only raise the default.
    limit = attribute("max_output_boxes", "keepTopK", default=0)
    if limit > Thresholds.max_det:
        thresholds["max_det"] = min(limit, MAX_CANDIDATES)
    if attribute("class_agnostic"):
        thresholds["agnostic"] = True
    return NmsSettings(
        centred=bool(attribute("box_coding")),
        thresholds=thresholds,
        takes_logits=bool(attribute("score_activation")),
        background=attribute("background_class", "backgroundLabelId", default=NO_BACKGROUND),
        anchors=_plugin_anchors(anatomy, node),
    )


def _plugin_anchors(anatomy: Anatomy, node: Node) -> np.ndarray | None:
    """The plugin's third input, which must be constant and the same for each image."""
    if len(node.inputs) < 3:
        return None
    anchors = constant_value(node.inputs[2])
    if anchors is not None:
        first: np.ndarray = anchors.reshape(-1, *anchors.shape[-2:])[0]
        if (anchors == first).all():
            return first.astype(np.float32)
    raise PipelineError(f"the anchors in {anatomy.file.path} are no constant. Simplify it with onnxsim first.")


def _usable_thresholds(**values: float | None) -> dict[str, Any]:
    """Those that are set, above 0 and at most 1, without the digits that FP32 added."""
    return {name: round(value, 6) for name, value in values.items() if value is not None and 0 < value <= 1}
