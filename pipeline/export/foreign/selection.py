"""Finding the predictions in a graph: its outputs, or the tensors from which its own NMS or top-k chooses."""

from pipeline.export.foreign.anatomy import RESHAPING, Anatomy
from pipeline.export.foreign.nms import nms_nodes
from pipeline.graph.ops import Tensor, producer

_PICKING = {"Gather", "GatherElements", "GatherND", "Slice", "Split", "Pad", "Expand", "Tile", "ReduceMax"}


def unselected_outputs(anatomy: Anatomy) -> list[Tensor]:
    """The graph's outputs that no NMS or top-k has touched."""
    return [tensor for tensor in anatomy.graph.outputs if anatomy.shape(tensor)]


def has_top_k(anatomy: Anatomy) -> bool:
    """Whether the graph ranks its predictions."""
    return any(node.op == "TopK" for node in anatomy.selection_nodes())


def takes_best_class(anatomy: Anatomy) -> bool:
    """Whether the graph gives each box its best class only."""
    return any(node.op == "ArgMax" for node in anatomy.selection_nodes())


def joined_tables(anatomy: Anatomy) -> list[Tensor]:
    """The outputs of the 3D Concats through which all that the selection reads has passed, last first."""
    read = [tensor for node in anatomy.selection_nodes() for tensor in node.inputs if anatomy.shape(tensor)]
    return anatomy.tables_behind(read)


def tables_picked_from(anatomy: Anatomy) -> list[Tensor]:
    """The whole tables of which the selection only picks rows. If it holds an NMS, boxes come before scores."""
    nodes = nms_nodes(anatomy)
    boxes = [_without_class_offset(node.inputs[0]) for node in nodes]
    scores = [node.inputs[1] for node in nodes]
    stack = list(reversed(boxes + scores if nodes else anatomy.graph.outputs))
    tables: dict[str, Tensor] = {}
    seen = set()
    while stack:
        tensor = stack.pop()
        if tensor.name in seen or tensor.name not in anatomy.from_pixels:
            continue
        seen.add(tensor.name)
        if tensor.name in anatomy.selected:
            stack.extend(reversed(value_sources(tensor)))
        else:
            table = _with_all_classes(anatomy, tensor)
            tables[table.name] = table
    return list(tables.values())


def value_sources(tensor: Tensor) -> list[Tensor]:
    """The tensors whose values `tensor` holds unchanged. Empty if its values are computed."""
    node = producer(tensor)
    if node is None:
        return []
    if node.op in RESHAPING | _PICKING or (node.op == "TopK" and tensor is node.outputs[0]):
        return [node.inputs[0]]
    if node.op == "Concat":
        return list(node.inputs)
    if node.op == "Where":
        return [node.inputs[1], node.inputs[2]]
    if node.op == "ScatterND":
        return [node.inputs[0], node.inputs[2]]
    return []


def _without_class_offset(boxes: Tensor) -> Tensor:
    """The boxes before an exporter moved each by an offset for its class, to suppress all classes in one pass."""
    node = producer(boxes)
    while node is not None and node.op in RESHAPING:
        node = producer(node.inputs[0])
    if node is not None and node.op == "Add" and producer(node.inputs[1], "Unsqueeze"):
        return node.inputs[0]
    return boxes


def _with_all_classes(anatomy: Anatomy, tensor: Tensor) -> Tensor:
    """The table behind a single column that holds the best score, one class's, or all of them end to end.

    Any other tensor is returned as it is.
    """
    table = tensor
    while len(anatomy.squeezed_shape(table)) < 2:
        node = producer(table)
        if node is None or node.op not in RESHAPING | {"ReduceMax", "Gather"}:
            return tensor
        table = node.inputs[0]
    return table if len(anatomy.squeezed_shape(table)) == 2 else tensor
