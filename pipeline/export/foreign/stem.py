"""The start of a foreign graph: making it take FP32 NCHW RGB from 0 to 1, at as little cost as is exact."""

from dataclasses import dataclass

import numpy as np

from pipeline.export.foreign.anatomy import constant
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer, replace
from pipeline.spec import INPUT


@dataclass(frozen=True)
class Levels:
    """Channel c of the source's input is `images[order[c]] * gain[c] + offset[c]`."""

    order: list[int]
    gain: np.ndarray  # FP32 [1,3,1,1]
    offset: np.ndarray

    def apply(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(images[:, self.order] * self.gain + self.offset)


def take_images(graph: Graph, levels: Levels, nhwc: bool) -> None:
    """Replace the graph's input with `images`."""
    old = graph.inputs[0]
    for tensor in graph.tensors().values():
        if tensor.name == INPUT:
            tensor.name = Ops(graph).name(INPUT)
    shape = [old.shape[axis] for axis in ((0, 3, 1, 2) if nhwc else range(4))]
    images = gs.Variable(INPUT, np.float32, shape)
    graph.inputs = [images]
    ops = Ops(graph)

    first = _planes(old, nhwc) if old.dtype == np.float32 else None
    for conv in list(first.outputs if first else []):
        if _is_plain(conv) and conv.inputs[0] is first:
            _fold(ops, conv, images, levels)

    fed = images if levels.order == [0, 1, 2] else ops("Gather", images, levels.order, axis=1)
    fed = ops("Mul", fed, levels.gain) if (levels.gain != 1).any() else fed
    fed = ops("Add", fed, levels.offset) if levels.offset.any() else fed
    if first and first is not old:
        replace(first, fed)
    fed = ops("Transpose", fed, perm=[0, 2, 3, 1]) if nhwc else fed
    replace(old, fed if old.dtype == np.float32 else ops.cast(ops("Round", fed), old.dtype))
    graph.cleanup().toposort()


def _planes(tensor: Tensor, nhwc: bool) -> Tensor | None:
    """The input as NCHW, if the graph starts by making it that."""
    if not nhwc:
        return tensor
    turns = [node for node in tensor.outputs if node.op == "Transpose" and node.attrs.get("perm") == [0, 3, 1, 2]]
    return turns[0].outputs[0] if turns else None


def _is_plain(node: Node) -> bool:
    weights = all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:])
    return node.op == "Conv" and node.attrs.get("group", 1) == 1 and weights


def _fold(ops: Ops, conv: Node, images: Tensor, levels: Levels) -> None:
    weight, back = conv.inputs[1].values, np.argsort(levels.order)
    inputs = [images, ops.constant((weight * levels.gain)[:, back]), *conv.inputs[2:]]
    if levels.offset.any():
        if any(conv.attrs.get("pads", [])) or conv.attrs.get("auto_pad", "NOTSET").startswith("SAME"):
            # The padding is zero after the mean is taken off, so in the bias the mean would spoil the border.
            inputs[0] = ops("Add", images, (levels.offset / levels.gain)[:, back])
        else:
            bias = inputs[2].values if len(inputs) > 2 else 0
            inputs[2:] = [ops.constant(bias + (weight * levels.offset).sum(axis=(1, 2, 3)))]
    conv.inputs = inputs


def find_focus(graph: Graph) -> tuple[Node, Tensor, list[tuple[int, int]]] | None:
    """A Concat that stacks the four pixels of each 2x2 block as channels, what it slices, and each part's (y, x)."""
    for node in graph.nodes:
        if node.op == "Concat" and node.attrs["axis"] == 1 and len(node.inputs) == 4:
            sources, corners = zip(*map(_every_other, node.inputs), strict=True)
            if all(source is sources[0] for source in sources) and set(corners) == {(0, 0), (0, 1), (1, 0), (1, 1)}:
                return node, sources[0], list(corners)
    return None


def _every_other(tensor: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """What `tensor` is `[..., y::2, x::2]` of, and (y, x), which is -1 for an axis that is not sliced so."""
    starts = {2: -1, 3: -1}
    while (node := producer(tensor, "Slice")) and len(node.inputs) == 5:
        arguments = [constant(argument) for argument in node.inputs[1:]]
        if any(argument is None for argument in arguments):
            break
        cuts = list(zip(*arguments, strict=True))
        if not all(step == 2 and end >= 2**31 - 1 and starts.get(axis % 4) == -1 for _, end, axis, step in cuts):
            break
        starts.update({int(axis % 4): int(start) for start, _, axis, _ in cuts})
        tensor = node.inputs[0]
    return tensor, (starts[2], starts[3])


def merge_focus(graph: Graph) -> None:
    """Slicing and the convolution after it become one convolution with twice the kernel and stride."""
    if not (focus := find_focus(graph)):
        return
    concat, source, corners = focus
    for conv in list(concat.outputs[0].outputs):
        attrs = conv.attrs
        if _is_plain(conv) and set(attrs.get("dilations", [1])) == {1} and attrs.get("auto_pad", "NOTSET") == "NOTSET":
            parts = np.split(conv.inputs[1].values, 4, axis=1)
            weight = np.zeros(np.multiply(parts[0].shape, (1, 1, 2, 2)), np.float32)
            for (y, x), part in zip(corners, parts, strict=True):
                weight[..., y::2, x::2] = part
            conv.inputs = [source, Ops(graph).constant(weight), *conv.inputs[2:]]
            attrs["kernel_shape"] = list(weight.shape[2:])
            attrs["strides"] = [2 * stride for stride in attrs.get("strides", [1, 1])]
            attrs["pads"] = [2 * pad for pad in attrs.get("pads", [0] * 4)]
    graph.cleanup()
