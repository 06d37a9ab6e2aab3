"""Matching the parts of a network: convolutions, activations, the regions between them, and subgraphs.

Nodes and tensors are onnx-graphsurgeon's. Its nodes are not hashable, so sets of them hold `id(node)`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer

CONVOLUTIONS = {"Conv", "ConvTranspose"}
QUANTIZING = {"QuantizeLinear", "DequantizeLinear"}
SIMPLE_ACTIVATIONS = {"Relu", "LeakyRelu", "HardSwish"}  # one node with one input


class ConvGeometry(NamedTuple):
    """How a 2D convolution slides over its input. Pairs are (rows, columns)."""

    kernel: list[int]
    strides: list[int]
    pads: list[int]  # top, left, bottom, right
    dilations: list[int]


class ConvWeights(NamedTuple):
    kernel: np.ndarray  # [outputs, inputs, rows, columns]
    bias: np.ndarray  # [outputs]


def is_constant_convolution(node: Node) -> bool:
    """Whether a node is a 2D convolution, grouped or not, whose kernel and bias are FP32 constants."""
    if node.op != "Conv" or not has_constant_arguments(node):
        return False
    kernel = node.inputs[1]
    return bool(kernel.dtype == np.float32) and len(kernel.shape) == 4


def is_dense_convolution(node: Node) -> bool:
    """Whether a node is a constant convolution in which every output channel reads every input channel."""
    return is_constant_convolution(node) and node.attrs.get("group", 1) == 1


def is_plain_convolution(node: Node) -> bool:
    """Whether a node is a dense convolution that `conv_geometry` describes in full."""
    return is_dense_convolution(node) and has_explicit_padding(node)


def has_explicit_padding(conv: Node) -> bool:
    """Whether a convolution states its padding in `pads`, and not through `auto_pad`."""
    return bool(conv.attrs.get("auto_pad", "NOTSET") == "NOTSET")


def has_constant_arguments(node: Node) -> bool:
    """Whether all inputs of a node but the first are constants."""
    return all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:])


def conv_geometry(conv: Node) -> ConvGeometry:
    """The geometry of a 2D convolution, with ONNX's defaults for the attributes that it leaves out."""
    return ConvGeometry(
        kernel=list(conv.inputs[1].shape[2:]),
        strides=list(conv.attrs.get("strides", [1, 1])),
        pads=list(conv.attrs.get("pads", [0, 0, 0, 0])),
        dilations=list(conv.attrs.get("dilations", [1, 1])),
    )


def conv_weights(conv: Node) -> ConvWeights:
    """A copy of a constant convolution's kernel, and its bias, which is zeros if it has none."""
    kernel = conv.inputs[1].values.copy()
    if len(conv.inputs) > 2:
        return ConvWeights(kernel, conv.inputs[2].values)
    return ConvWeights(kernel, np.zeros(len(kernel), np.float32))


def set_conv_weights(ops: Ops, conv: Node, kernel: np.ndarray, bias: np.ndarray) -> None:
    """Give a convolution new constants. The old ones stay as they are, since other nodes may read them."""
    conv.inputs = [conv.inputs[0], ops.constant(kernel), ops.constant(bias)]
    conv.attrs["kernel_shape"] = list(kernel.shape[2:])


def silu_input(node: Node) -> Tensor | None:
    """The `x` of a node that computes `x * sigmoid(x)`. None for any other node."""
    if node.op != "Mul":
        return None
    for value, gate in (node.inputs, node.inputs[::-1]):
        sigmoid = producer(gate, "Sigmoid")
        if sigmoid is not None and sigmoid.inputs[0] is value:
            return value
    return None


def activated_convolution(tensor: Tensor) -> Node | None:
    """The convolution that gives `tensor`, directly or through SiLU or a simple activation."""
    node = producer(tensor)
    if node is None:
        return None
    if node.op in SIMPLE_ACTIVATIONS:
        return producer(node.inputs[0], "Conv")
    linear = silu_input(node)
    if linear is not None:
        return producer(linear, "Conv")
    return producer(tensor, "Conv")


def constant_value(tensor: Tensor) -> np.ndarray | None:
    """The value of an initializer or a Constant node, also from behind Identity and Cast nodes. Else None."""
    node = producer(tensor)
    while node is not None and node.op in ("Identity", "Cast"):
        tensor = node.inputs[0]
        node = producer(tensor)
    if node is not None and node.op == "Constant":
        tensor = node.attrs.get("value")
    if isinstance(tensor, gs.Constant):
        return np.asarray(tensor.values)
    return None


def regions_between_convolutions(graph: Graph) -> Callable[[str], str]:
    """Cut a graph at its convolutions. Returns a function from a float tensor's name to the name of its region."""
    links = (_float_variable_names(node) for node in graph.nodes if node.op not in CONVOLUTIONS)
    return connected_components(links)


def _float_variable_names(node: Node) -> list[str]:
    """The computed tensors around a node that are FP32 or of unknown type."""
    variables = [tensor for tensor in (*node.inputs, *node.outputs) if isinstance(tensor, gs.Variable) and tensor.name]
    return [tensor.name for tensor in variables if tensor.dtype is None or tensor.dtype == np.float32]


def connected_components(links: Iterable[list[str]]) -> Callable[[str], str]:
    """Union-find over names. Returns a function that gives one name for all that are linked, directly or not."""
    parent: dict[str, str] = {}

    def root(name: str) -> str:
        while parent.get(name, name) != name:
            name = parent[name]
        return name

    for names in links:
        for name in names[1:]:
            parent[root(name)] = root(names[0])
    return root


def subgraphs(node: Node) -> list[Graph]:
    """The branches of an If, or the body of a Loop or Scan."""
    return [value for value in node.attrs.values() if isinstance(value, gs.Graph)]


def with_nested_nodes(node: Node) -> Iterator[Node]:
    """The nodes of a node's subgraphs at any depth, in order, and then the node itself."""
    for subgraph in subgraphs(node):
        for inner in subgraph.nodes:
            yield from with_nested_nodes(inner)
    yield node


def tensors_read(node: Node) -> list[Tensor]:
    """A node's inputs, then those of the nodes in its subgraphs, which may come from the graph around it."""
    *nested, _ = with_nested_nodes(node)
    return [tensor for part in (node, *nested) for tensor in part.inputs]


def input_dependent_names(nodes: Iterable[Node], inputs: Iterable[str]) -> set[str]:
    """The names of the tensors that depend on the values of `inputs`, not only on their shapes. `nodes` are sorted."""
    names = set(inputs)
    for node in nodes:
        if node.op not in ("Shape", "Size") and any(tensor.name in names for tensor in tensors_read(node)):
            names.update(tensor.name for tensor in node.outputs if tensor.name)
    return names
