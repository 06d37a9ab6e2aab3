"""Finding the predictions in a graph: its outputs, or the tensors from which its own NMS or top-k chooses."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.export.foreign.anatomy import PLUGINS, RESHAPING, Anatomy, constant
from pipeline.graph.ops import Node, Tensor, producer
from pipeline.spec import MAX_CANDIDATES

_PICKING = {"Gather", "GatherElements", "GatherND", "Slice", "Split", "Pad", "Expand", "Tile", "ReduceMax"}


@dataclass
class Suppression:
    """What a graph's own NMS says about its inputs."""

    centred: bool
    thresholds: dict[str, Any] = field(default_factory=dict)  # fields of `Thresholds`
    logits: bool = False
    background: int | None = None
    anchors: np.ndarray | None = None


def suppression(anatomy: Anatomy) -> Suppression | None:
    node = next(iter(_suppressors(anatomy)), None)
    if node is None:
        return None
    attrs = node.attrs
    if node.op == "NonMaxSuppression":
        values = zip(("iou", "conf"), map(constant, node.inputs[3:]), strict=False)
        limits = {name: value.item() for name, value in values if value is not None}
        return Suppression(bool(attrs.get("center_point_box")), _thresholds(limits))
    anchors = constant(node.inputs[2]) if len(node.inputs) > 2 else None
    if len(node.inputs) > 2 and (anchors is None or (anchors != anchors.reshape(-1, *anchors.shape[-2:])[0]).any()):
        raise PipelineError(f"the anchors in {anatomy.source.path} are no constant. Simplify it with onnxsim first.")

    def setting(*names: str, default: Any = None) -> Any:
        """YOLOv7 writes some of these as lists of one."""
        return next((np.ravel(attrs[name])[0].item() for name in names if name in attrs), default)

    limits = {
        "conf": setting("score_threshold", "scoreThreshold"),
        "iou": setting("iou_threshold", "iouThreshold"),
        "max_det": setting("max_output_boxes", "keepTopK"),
        "agnostic": bool(setting("class_agnostic")),
    }
    return Suppression(
        bool(setting("box_coding")),
        _thresholds(limits),
        bool(setting("score_activation")),
        setting("background_class", "backgroundLabelId", default=-1),
        None if anchors is None else anchors.reshape(-1, *anchors.shape[-2:])[0].astype(np.float32),
    )


def _thresholds(limits: dict[str, Any]) -> dict[str, Any]:
    found = {name: round(limits[name], 6) for name in ("conf", "iou") if 0 < (limits.get(name) or 0) <= 1}
    if (limits.get("max_det") or 0) > 0:
        found["max_det"] = min(limits["max_det"], MAX_CANDIDATES)
    return found | ({"agnostic": True} if limits.get("agnostic") else {})


def _suppressors(anatomy: Anatomy) -> list[Node]:
    kinds = {"NonMaxSuppression", *PLUGINS}
    return [node for node in anatomy.nodes if node.op in kinds and node.outputs[0].name in anatomy.selected]


def plain_outputs(anatomy: Anatomy) -> list[Tensor]:
    return [tensor for tensor in anatomy.graph.outputs if anatomy.shape(tensor)]


def funnels(anatomy: Anatomy) -> list[Tensor]:
    """The joined tables through which everything passes that the selection sees, last first."""
    read = [t for node in anatomy.nodes if node.outputs[0].name in anatomy.selected for t in node.inputs]
    roots = [tensor for tensor in read if anatomy.shape(tensor)]
    found = []
    for node in reversed(anatomy.graph.nodes):
        table = node.outputs[0]
        if roots and node.op == "Concat" and len(anatomy.shape(table)) == 3 and table.name not in anatomy.body:
            others = anatomy.ancestors(roots, lambda tensor: tensor is table)  # noqa: B023
            if not any(other.outputs[0].name in anatomy.body for other in others):
                found.append(table)
    return found


def chosen_from(anatomy: Anatomy) -> list[Tensor]:
    """The whole tables of which the selection only picks rows. If it holds an NMS, boxes come before scores."""
    nodes = _suppressors(anatomy)
    queue = [_without_class_offset(node.inputs[0]) for node in nodes] + [node.inputs[1] for node in nodes]
    found: dict[str, Tensor] = {}
    seen = set()
    stack = list(reversed(queue or anatomy.graph.outputs))
    while stack:
        tensor = stack.pop()
        if tensor.name in seen or tensor.name not in anatomy.live:
            continue
        seen.add(tensor.name)
        if tensor.name in anatomy.selected:
            stack += reversed(_picked_from(tensor))
        else:
            table = _all_classes(anatomy, tensor)
            found[table.name] = table
    return list(found.values())


def _picked_from(tensor: Tensor) -> list[Tensor]:
    node = producer(tensor)
    if node is None:
        return []
    if node.op in RESHAPING | _PICKING or (node.op == "TopK" and tensor is node.outputs[0]):
        return [node.inputs[0]]
    return list({"Concat": node.inputs, "Where": node.inputs[1:], "ScatterND": node.inputs[::2]}.get(node.op, []))


def _without_class_offset(boxes: Tensor) -> Tensor:
    """To suppress all classes in one pass, exporters move each box by a column that depends on its class."""
    node = producer(boxes)
    while node and node.op in RESHAPING:
        node = producer(node.inputs[0])
    return node.inputs[0] if node and node.op == "Add" and producer(node.inputs[1], "Unsqueeze") else boxes


def _all_classes(anatomy: Anatomy, tensor: Tensor) -> Tensor:
    """The table behind a single column that holds the best score, one class's, or all of them end to end."""
    table = tensor
    while len(anatomy.sides(table)) < 2:
        node = producer(table)
        if node is None or node.op not in RESHAPING | {"ReduceMax", "Gather"}:
            return tensor
        table = node.inputs[0]
    return table if len(anatomy.sides(table)) == 2 else tensor
