"""The thresholds by which a foreign graph chooses its detections.

Exporters put some into an NMS node, and write the others as ordinary operators around it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.export.foreign.anatomy import RESHAPING, Anatomy
from pipeline.export.foreign.nms import nms_nodes, plugin_setting
from pipeline.export.foreign.selection import value_sources
from pipeline.graph.ops import Node, Tensor, producer
from pipeline.graph.patterns import constant_value
from pipeline.spec import MAX_CANDIDATES, Thresholds

_COMPARING = {"Greater", "GreaterOrEqual", "Less"}  # before opset 12, `>=` is written as Less and Not
_UNLIMITED = 2**31 - 1  # exporters write at least this for a count that has no limit


class _Comparison(NamedTuple):
    tensor: Tensor
    threshold: float


def has_nms(anatomy: Anatomy) -> bool:
    """Whether the graph suppresses boxes, upright or rotated."""
    return bool(nms_nodes(anatomy)) or _rotated_overlap(anatomy) is not None


def read_thresholds(anatomy: Anatomy, classes: int) -> dict[str, Any]:
    """Those that the graph shows, as fields of `Thresholds`."""
    nodes = nms_nodes(anatomy)
    overlap = _rotated_overlap(anatomy)
    found: dict[str, Any] = {}
    if nodes:
        found = _from_node(anatomy, nodes[0], classes)
    elif overlap is not None:
        found = _from_rotated_nms(anatomy, overlap)

    thresholds = {}
    # Rounding drops the digits that FP32 added. A `conf` of 0 leaves the choice to whoever reads the outputs.
    if found.get("conf") is not None and 0 < found["conf"] <= 1:
        thresholds["conf"] = round(found["conf"], 6)
    if found.get("iou") is not None and 0 <= found["iou"] <= 1:
        thresholds["iou"] = round(found["iou"], 6)
    if found.get("agnostic"):
        thresholds["agnostic"] = True
    # Our user did not set the file's limit, so no object may vanish by it: it can only raise the default.
    limit = min(_limits(anatomy), default=0)
    if Thresholds.max_det < limit < _UNLIMITED:
        thresholds["max_det"] = min(limit, MAX_CANDIDATES)
    return thresholds


def _from_node(anatomy: Anatomy, node: Node, classes: int) -> dict[str, Any]:
    if node.op == "NonMaxSuppression":
        iou = _scalar_input(node, 3)
        conf = _scalar_input(node, 4)
    else:
        iou = plugin_setting(node, "iou_threshold", "iouThreshold")
        conf = plugin_setting(node, "score_threshold", "scoreThreshold")
    scores = node.inputs[1]
    sees_no_classes = classes > 1 and _is_best_score(anatomy, scores) and not _reads_classes(anatomy, node.inputs[:2])
    return {
        "conf": max([conf or 0, *_score_filters(anatomy, scores)]),
        "iou": iou,
        "agnostic": sees_no_classes or plugin_setting(node, "class_agnostic"),
    }


def _from_rotated_nms(anatomy: Anatomy, overlap: _Comparison) -> dict[str, Any]:
    ahead = [found for found in _comparisons(anatomy) if found.tensor.name not in anatomy.selected]
    return {
        "conf": max((found.threshold for found in ahead if _is_best_score(anatomy, found.tensor)), default=None),
        "iou": overlap.threshold,
        "agnostic": not _reads_classes(anatomy, [overlap.tensor]),
    }


def _rotated_overlap(anatomy: Anatomy) -> _Comparison | None:
    """The test of the IoU in an NMS for rotated boxes. ONNX has no such node, so Ultralytics spells it out."""
    unselected = anatomy.from_pixels - anatomy.selected
    for comparison in _comparisons(anatomy):
        operators = {node.op for node in anatomy.ancestors([comparison.tensor], stop_at=unselected)}
        if {"Cos", "Log"} <= operators:
            return comparison
    return None


def _comparisons(anatomy: Anatomy) -> Iterator[_Comparison]:
    """Where the graph, after its body, compares a tensor with one fraction."""
    for node in anatomy.nodes:
        if node.op not in _COMPARING or node.outputs[0].name in anatomy.body:
            continue
        threshold = _scalar_input(node, 1)
        if isinstance(threshold, float) and 0 <= threshold <= 1:
            yield _Comparison(node.inputs[0], threshold)


def _score_filters(anatomy: Anatomy, scores: Tensor) -> Iterator[float]:
    """The numbers with which these scores are compared, before the NMS or after it."""
    holders = _holders(anatomy, scores)
    for tensor, threshold in _comparisons(anatomy):
        node = producer(tensor)
        while tensor.name not in holders and node is not None and _picks_rows(anatomy, node):
            tensor = node.inputs[0]
            node = producer(tensor)
        if tensor.name in holders:
            yield threshold


def _picks_rows(anatomy: Anatomy, node: Node) -> bool:
    """Whether a node only reshapes its input, or takes the rows of it that the selection has chosen."""
    return node.op in RESHAPING or (node.op.startswith("Gather") and node.inputs[1].name in anatomy.selected)


def _holders(anatomy: Anatomy, tensor: Tensor) -> dict[str, Tensor]:
    """A tensor and all whose values reach it unchanged, by name."""
    found = {}
    stack = [tensor]
    while stack:
        tensor = stack.pop()
        if tensor.name not in found and tensor.name in anatomy.from_pixels and tensor.name not in anatomy.body:
            found[tensor.name] = tensor
            stack.extend(value_sources(tensor))
    return found


def _is_best_score(anatomy: Anatomy, scores: Tensor) -> bool:
    """Whether a tensor holds only the score of each box's best class, perhaps times its objectness."""
    for tensor in _holders(anatomy, scores).values():
        product = producer(tensor, "Mul")
        if product is not None and any(_is_best_score(anatomy, factor) for factor in product.inputs):
            return True
        if producer(tensor, "ReduceMax") is not None:
            return True
    return False


def _reads_classes(anatomy: Anatomy, tensors: list[Tensor]) -> bool:
    """Whether tensors depend on each box's class, as boxes do that are moved apart by an offset for each class."""
    products = [node for node in anatomy.selection_nodes() if node.op == "Mul"]
    zeros = {node.outputs[0].name for node in products if 0 in (_scalar_input(node, 0), _scalar_input(node, 1))}
    return any(node.op == "ArgMax" for node in anatomy.ancestors(tensors, stop_at=anatomy.body | zeros))


def _limits(anatomy: Anatomy) -> Iterator[int]:
    """The numbers of rows to which the steps of the selection cut the predictions."""
    for node in anatomy.selection_nodes():
        if node.op == "NonMaxSuppression":
            limit = _scalar_input(node, 2)
        elif node.op == "TopK":
            limit = _scalar_input(node, 1)
        elif node.op == "Slice" and _is_used_as_index(node.outputs[0]):
            limit = _scalar_input(node, 2)
        else:
            limit = plugin_setting(node, "max_output_boxes", "keepTopK")
        if limit is not None:
            yield int(limit)


def _is_used_as_index(tensor: Tensor) -> bool:
    return any(node.op == "Gather" and node.inputs[1] is tensor for node in tensor.outputs)


def _scalar_input(node: Node, index: int) -> float | None:
    """A node's input, if it has that one and it is one constant number."""
    value = constant_value(node.inputs[index]) if index < len(node.inputs) else None
    if value is None or value.size != 1:
        return None
    number: float = value.item()
    return number
