"""The channels of feature maps (NCHW), and the nodes that keep channels apart."""

from pipeline.graph.ops import Node, Tensor, gs
from pipeline.graph.patterns import SIMPLE_ACTIVATIONS, has_constant_arguments

_ELEMENTWISE = {"Sigmoid", "Mul", "Add", *SIMPLE_ACTIVATIONS}


def channel_count(tensor: Tensor) -> int:
    """The number of channels of a map. 0 if that is unknown, or if the tensor is no map."""
    if tensor.shape is None or len(tensor.shape) != 4:
        return 0
    count = tensor.shape[1]
    return count if isinstance(count, int) else 0


def is_channel_concat(node: Node) -> bool:
    """Whether a node joins maps, each with a known number of channels, along their channels."""
    return node.op == "Concat" and node.attrs["axis"] == 1 and all(map(channel_count, node.inputs))


def is_channel_split(node: Node) -> bool:
    """Whether a node splits a tensor along its channels."""
    return bool(node.op == "Split" and node.attrs.get("axis") == 1)


def is_constant_channel_split(node: Node) -> bool:
    """Whether a node splits a tensor along its channels, into parts whose sizes are not computed."""
    return is_channel_split(node) and has_constant_arguments(node)


def is_pointwise(node: Node) -> bool:
    """Whether a node joins channels, or is elementwise with no constant and no broadcast over channels.

    Such a node stays right when the channels of all its inputs are padded or reordered alike.
    """
    if len(node.outputs) != 1 or not all(isinstance(tensor, gs.Variable) for tensor in node.inputs):
        return False
    if node.op in _ELEMENTWISE:
        return len({channel_count(tensor) for tensor in node.inputs}) == 1
    return is_channel_concat(node)
