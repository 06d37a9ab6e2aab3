"""What the rewrites look for."""

import numpy as np

from pipeline.graph.ops import Node, Ops, Tensor, gs, producer

_BY_CHANNEL = {"Sigmoid", "Mul", "Add", "Relu", "LeakyRelu", "HardSwish"}
_SAMPLING = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_floor"}  # the defaults
_REPEATING = {"asymmetric": ("floor", "round_prefer_floor"), "half_pixel": ("round_prefer_floor", "round_prefer_ceil")}


def is_dense(node: Node) -> bool:
    """An ordinary 2D convolution with constant weights."""
    return (
        node.op == "Conv"
        and node.attrs.get("group", 1) == 1
        and node.attrs.get("auto_pad", "NOTSET") == "NOTSET"
        and all(isinstance(tensor, gs.Constant) and tensor.dtype == np.float32 for tensor in node.inputs[1:])
        and len(node.inputs[1].shape) == 4
    )


def weights(conv: Node) -> tuple[np.ndarray, np.ndarray]:
    """A copy of the kernel, and the bias."""
    kernel, *bias = (tensor.values for tensor in conv.inputs[1:])
    return kernel.copy(), bias[0] if bias else np.zeros(len(kernel), np.float32)


def set_weights(ops: Ops, conv: Node, kernel: np.ndarray, bias: np.ndarray) -> None:
    conv.inputs = [conv.inputs[0], ops.constant(kernel), ops.constant(bias)]
    conv.attrs["kernel_shape"] = list(kernel.shape[2:])


def channels(tensor: Tensor) -> int | None:
    """Of an NCHW tensor, if they are known."""
    count = tensor.shape[1] if tensor.shape is not None and len(tensor.shape) == 4 else None
    return count if isinstance(count, int) else None


def joins_channels(node: Node) -> bool:
    return node.op == "Concat" and node.attrs["axis"] == 1 and all(map(channels, node.inputs))


def is_pointwise(node: Node) -> bool:
    """Whether a node treats all pixels and channels alike, spreading no channel over others, or joins channels."""
    computed = all(isinstance(tensor, gs.Variable) for tensor in node.inputs) and len(node.outputs) == 1
    alike = node.op in _BY_CHANNEL and len(set(map(channels, node.inputs))) == 1
    return computed and (alike or joins_channels(node))


def doubling(tensor: Tensor) -> Node | None:
    """The Resize that repeats each pixel 2x2 times to make `tensor`, if nothing else reads that."""
    node = producer(tensor, "Resize")
    if not node or node.attrs.get("mode", "nearest") != "nearest" or len(node.inputs) != 3 or len(tensor.outputs) > 1:
        return None
    scales = node.inputs[2]
    origin, rounding = (node.attrs.get(name, value) for name, value in _SAMPLING.items())
    twice = isinstance(scales, gs.Constant) and scales.values.tolist() == [1, 1, 2, 2]
    return node if twice and rounding in _REPEATING.get(origin, ()) else None
