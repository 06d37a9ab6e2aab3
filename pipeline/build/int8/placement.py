"""Which tensors become INT8, and which of them must share a scale. Found from the graph's structure alone.

TensorRT keeps a tensor in INT8 only if everything that reads it takes INT8 at one scale. Anything else makes the
convolution before it write floats, which costs that convolution its fused activation and adds a conversion.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pipeline.graph.ops import (
    Graph,
    Node,
    Tensor,
    activated_convolution,
    between_convolutions,
    components,
    gs,
    producer,
)

_ATTENTION = ("MatMul", "Gemm", "Einsum", "Softmax")


@dataclass(frozen=True)
class Group:
    """Tensors with one scale, by name. A group is INT8 or float as a whole, with the convolutions that read it."""

    tensors: tuple[str, ...]
    sources: tuple[str, ...]  # the tensors that are computed; the others only hold copies of their values
    read: tuple[str, ...]  # the input of each of the convolutions
    convolutions: tuple[str, ...]  # by their outputs, since nodes need not have names

    @property
    def name(self) -> str:
        return self.tensors[0]


def find_groups(graph: Graph) -> list[Group]:
    """The groups that can be quantised, in the order in which the network reaches them."""
    convolutions = _quantisable(graph)
    wanted = {node.inputs[0].name for node in convolutions}
    links, quantisable = [], set(map(id, convolutions))
    for node in reversed(graph.nodes):
        joined = moved_inputs(node)
        if node.op == "Add":
            # A residual branch fuses with its activation only if it ends in INT8. At the sum's scale that is free.
            branches = (tensor for tensor in node.inputs if tensor.name not in wanted)
            joined = [tensor for tensor in branches if id(activated_convolution(tensor)) in quantisable]
        if joined and wanted.intersection(tensor.name for tensor in node.outputs):
            links.append([tensor.name for tensor in (*joined, *node.outputs)])
            wanted.update(links[-1])
    root = components(links)
    members, readers = defaultdict(list), defaultdict(list)
    for tensor in (*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)):
        if tensor.name in wanted:
            members[root(tensor.name)].append(tensor)
    for node in convolutions:
        readers[root(node.inputs[0].name)].append(node)
    return [
        Group(
            tuple(tensor.name for tensor in tensors),
            tuple(tensor.name for tensor in tensors if not (tensor.inputs and moved_inputs(producer(tensor)))),
            tuple(node.inputs[0].name for node in readers[key]),
            tuple(node.outputs[0].name for node in readers[key]),
        )
        for key, tensors in members.items()
    ]


def moved_inputs(node: Node) -> list[Tensor]:
    """The inputs of a node that only moves or picks values, and so gives the same before and after rounding."""
    if node.op == "Concat" and all(isinstance(tensor, gs.Variable) for tensor in node.inputs):
        return list(node.inputs)
    nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    if nearest or node.op in ("Split", "Slice", "Identity") or (node.op == "MaxPool" and len(node.outputs) == 1):
        return [node.inputs[0]]
    return []


def _quantisable(graph: Graph) -> list[Node]:
    """Plain convolutions, but for those that touch the decoding of the head or an attention block.

    A region between convolutions with an output of the graph in it is the decoding. A convolution that feeds it is
    quantised all the same if another one makes its input INT8: converting that back is slow, and restores nothing.
    """
    region = between_convolutions(graph)
    # Decoding may also hand over through integers alone: ArgMax gives the classes, TopK the indices.
    ranked = (node.inputs[0] for node in graph.nodes if node.op in ("ArgMax", "TopK", "NonMaxSuppression"))
    decoding = {region(tensor.name) for tensor in (*graph.outputs, *ranked)}
    delicate = decoding | {region(node.outputs[0].name) for node in graph.nodes if node.op in _ATTENTION}
    plain = [
        node
        for node in graph.nodes
        if node.op == "Conv"
        and all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:])
        and node.inputs[1].dtype == np.float32
        and len(node.inputs[1].shape) == 4
        and region(node.inputs[0].name) not in delicate
    ]
    rounded = {node.inputs[0].name for node in plain if region(node.outputs[0].name) not in delicate}
    return [
        node
        for node in plain
        if node.inputs[0].name in rounded and region(node.outputs[0].name) not in delicate - decoding
    ]
