"""The NMS node that a foreign graph came with, and what it says about its inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.export.foreign.anatomy import NMS_OPS, Anatomy
from pipeline.export.foreign.options import NO_BACKGROUND
from pipeline.graph.ops import Node
from pipeline.graph.patterns import constant_value


@dataclass(frozen=True)
class NmsSettings:
    """What a graph's own NMS says about its inputs."""

    centred: bool  # boxes are centres and sizes, not corners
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
    node = nodes[0]
    if node.op == "NonMaxSuppression":
        return NmsSettings(centred=bool(node.attrs.get("center_point_box")))
    return NmsSettings(
        centred=bool(plugin_setting(node, "box_coding")),
        takes_logits=bool(plugin_setting(node, "score_activation")),
        background=plugin_setting(node, "background_class", "backgroundLabelId", default=NO_BACKGROUND),
        anchors=_plugin_anchors(anatomy, node),
    )


def plugin_setting(node: Node, *spellings: str, default: Any = None) -> Any:
    """The number in an attribute that TensorRT's plugins name in several ways."""
    for name in spellings:
        if name in node.attrs:
            return np.ravel(node.attrs[name])[0].item()  # YOLOv7 writes some as lists of one
    return default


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
