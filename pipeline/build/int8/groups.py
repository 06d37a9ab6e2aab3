"""Which tensors become INT8, and which of them must share a scale. Found from the graph's structure alone.

TensorRT keeps a tensor in INT8 only if everything that reads it takes INT8 at one scale. Anything else makes the
convolution before it write floats, which costs that convolution its fused activation and adds a conversion.
"""

from collections import defaultdict
from dataclasses import dataclass

from pipeline.graph.ops import Graph, Node, Tensor, gs, producer
from pipeline.graph.patterns import (
    activated_convolution,
    connected_components,
    is_constant_convolution,
    regions_between_convolutions,
)

_ATTENTION = ("MatMul", "Gemm", "Einsum", "Softmax")
_RANKING = ("ArgMax", "TopK", "NonMaxSuppression")


@dataclass(frozen=True)
class ScaleGroup:
    """Tensors with one scale, by name. A group is INT8 or float as a whole, with the convolutions that read it."""

    tensors: tuple[str, ...]
    computed: tuple[str, ...]  # those of the tensors that do not just hold copies of the others' values
    convolution_inputs: tuple[str, ...]  # one for each of the convolutions
    convolutions: tuple[str, ...]  # by their outputs, since nodes need not have names

    @property
    def name(self) -> str:
        return self.tensors[0]


def find_groups(graph: Graph) -> list[ScaleGroup]:
    """The groups that can be quantised, in the order in which the network reaches them."""
    convolutions = _quantisable(graph)
    in_int8, links = _spread_upstream(graph, convolutions)
    group_of = connected_components(links)

    members = defaultdict(list)
    outputs = [tensor for node in graph.nodes for tensor in node.outputs]
    for tensor in (*graph.inputs, *outputs):
        if tensor.name in in_int8:
            members[group_of(tensor.name)].append(tensor)
    readers = defaultdict(list)
    for node in convolutions:
        readers[group_of(node.inputs[0].name)].append(node)
    return [
        ScaleGroup(
            tensors=tuple(tensor.name for tensor in tensors),
            computed=tuple(tensor.name for tensor in tensors if not _is_copy(tensor)),
            convolution_inputs=tuple(node.inputs[0].name for node in readers[key]),
            convolutions=tuple(node.outputs[0].name for node in readers[key]),
        )
        for key, tensors in members.items()
    ]


def moved_inputs(node: Node) -> list[Tensor]:
    """The inputs of a node that only moves or picks values, and so gives the same before and after rounding."""
    if node.op == "Concat" and all(isinstance(tensor, gs.Variable) for tensor in node.inputs):
        return list(node.inputs)
    nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    pooling = node.op == "MaxPool" and len(node.outputs) == 1
    if nearest or pooling or node.op in ("Split", "Slice", "Identity"):
        return [node.inputs[0]]
    return []


def _is_copy(tensor: Tensor) -> bool:
    node = producer(tensor)
    return node is not None and bool(moved_inputs(node))


def _spread_upstream(graph: Graph, convolutions: list[Node]) -> tuple[set[str], list[list[str]]]:
    """Follow the convolutions' inputs back. Returns the tensors that become INT8, and lists that share a scale."""
    in_int8 = {node.inputs[0].name for node in convolutions}
    quantisable = {id(node) for node in convolutions}
    links = []
    for node in reversed(graph.nodes):
        joined = moved_inputs(node)
        if node.op == "Add":
            # A residual branch fuses with its activation only if it ends in INT8. At the sum's scale that is free.
            branches = [tensor for tensor in node.inputs if tensor.name not in in_int8]
            joined = [tensor for tensor in branches if id(activated_convolution(tensor)) in quantisable]
        if joined and any(tensor.name in in_int8 for tensor in node.outputs):
            linked = [tensor.name for tensor in (*joined, *node.outputs)]
            links.append(linked)
            in_int8.update(linked)
    return in_int8, links


def _quantisable(graph: Graph) -> list[Node]:
    """The constant convolutions, but for those that touch the decoding of the head or an attention block.

    A region between convolutions with an output of the graph in it is the decoding. A convolution that feeds it is
    quantised all the same if another one makes its input INT8: converting that back is slow, and restores nothing.
    """
    region = regions_between_convolutions(graph)
    # Decoding may also hand over through integers alone: ArgMax gives the classes, TopK the indices.
    ranked = [node.inputs[0] for node in graph.nodes if node.op in _RANKING]
    decoding = {region(tensor.name) for tensor in (*graph.outputs, *ranked)}
    attention = {region(node.outputs[0].name) for node in graph.nodes if node.op in _ATTENTION} - decoding
    in_float = decoding | attention

    constant = [node for node in graph.nodes if is_constant_convolution(node)]
    possible = [node for node in constant if region(node.inputs[0].name) not in in_float]
    rounded = {node.inputs[0].name for node in possible if region(node.outputs[0].name) not in in_float}
    return [
        node for node in possible if node.inputs[0].name in rounded and region(node.outputs[0].name) not in attention
    ]
