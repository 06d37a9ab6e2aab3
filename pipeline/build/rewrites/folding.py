"""Folding blocks of pixels into channels, where a network starts with few channels on large maps.

A map that is folded by (rows, columns) has that many times the channels, in the order: channel, row, column.
"""

from itertools import product

import numpy as np

from pipeline.build.rewrites.patterns import channels, is_dense, is_pointwise, set_weights, weights
from pipeline.graph.ops import Graph, Node, Ops, Tensor, geometry, gs

Block = tuple[int, int]
_WHOLE, _PAIR, _SQUARE = (1, 1), (1, 2), (2, 2)


def fold_pixels(graph: Graph, int8: bool) -> None:
    """Fold the stem where TensorRT is slow on it, and the stage after the second convolution if that is narrow."""
    first = next((node for node in graph.nodes if _steps_by(node, 2) and channels(node.inputs[0]) == 3), None)
    if first is None or any(isinstance(side, int) and side % 8 for side in first.inputs[0].shape[2:]):
        return
    inner, exits = _stage(first)
    if len(exits) != 1 or not all(map(is_pointwise, inner)):
        return
    ops, (second,) = Ops(graph), exits
    following, last = _stage(second)
    narrow = any(is_dense(n) and geometry(n)[0] != [1, 1] and (channels(n.inputs[0]) or 32) <= 16 for n in following)

    usual, middle = geometry(first)[0] == [3, 3], _WHOLE
    if int8 and not usual:  # only a 3x3 kernel reads three INT8 channels without their being padded to 32
        _fold_image(ops, first)
    elif not int8 and usual and len(first.inputs[1].values) <= 16:
        _refold(ops, first, _WHOLE, middle := _SQUARE)
    if narrow or middle != _WHOLE:
        _refold(ops, second, middle, _PAIR if narrow else _WHOLE)
    for node in (*following, *last) if narrow else ():
        if node.op == "Conv":
            _refold(ops, node, _PAIR, _PAIR if _steps_by(node, 1) else _WHOLE)
        elif node.op == "Split" and node.inputs[1:]:
            node.inputs[1] = ops.constant(2 * node.inputs[1].values)


def _fold_image(ops: Ops, conv: Node) -> None:
    """Give a convolution its image folded by 2x2, through a 3x3 convolution that only copies, into 32 channels."""
    _refold(ops, conv, _SQUARE, _WHOLE)
    (kernel, bias), copy = weights(conv), np.zeros((32, 3, 3, 3))
    copy[:12, :, 1:, 1:] = np.eye(12).reshape(12, 3, 2, 2)
    conv.inputs[0] = ops("Conv", conv.inputs[0], copy, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    set_weights(ops, conv, np.pad(kernel, ((0, 0), (0, 20), (0, 0), (0, 0))), bias)


def _refold(ops: Ops, conv: Node, source: Block, target: Block) -> None:
    """Make a convolution read a map that is folded by `source`, and write one that is folded by `target`."""
    kernel, bias = weights(conv)
    size, stride, pad = (np.array(values[:2]) for values in geometry(conv)[:3])
    # The first and the last block that the outputs in one block read, counted from the one they start in.
    low, high = -pad // source, (stride * np.subtract(target, 1) - pad + size - 1) // source
    (rows, columns), step = high - low + 1, stride * target // source
    spread = np.zeros((len(kernel), *target, kernel.shape[1], rows * source[0], columns * source[1]), np.float32)
    for y, x in product(*map(range, target)):
        top, left = stride * (y, x) - pad - low * source
        spread[:, y, x, :, top : top + size[0], left : left + size[1]] = kernel
    bias = bias.repeat(target[0] * target[1])
    blocks = spread.reshape(len(bias), -1, rows, source[0], columns, source[1]).transpose(0, 1, 3, 5, 2, 4)
    set_weights(ops, conv, blocks.reshape(len(bias), -1, rows, columns), bias)
    conv.attrs.update(strides=step.tolist(), pads=[*(-low).tolist(), *np.maximum(high - step + 1, 0).tolist()])


def _stage(entry: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that work at the size of a convolution's output, and the convolutions that halve it again.

    Both are empty unless all of them can do their work on folded maps.
    """
    inner: dict[int, Node] = {}
    exits: dict[int, Node] = {}
    tensors: list[Tensor] = list(entry.outputs)
    for tensor in tensors:  # which grows
        if not tensor.inputs:
            return [], []
        for node in (*tensor.inputs, *tensor.outputs):
            if node is entry or id(node) in inner:
                continue
            if _steps_by(node, 2) and node.inputs[0] is tensor:
                exits[id(node)] = node
            elif _steps_by(node, 1) or is_pointwise(node) or _divides_channels(node):
                inner[id(node)] = node
                tensors += [other for other in (*node.inputs, *node.outputs) if isinstance(other, gs.Variable)]
            else:
                return [], []
    return list(inner.values()), list(exits.values())


def _steps_by(node: Node, step: int) -> bool:
    """Whether a node is a convolution that divides both sides of a map by exactly `step`."""
    if not is_dense(node):
        return False
    size, strides, pads, dilations = geometry(node)
    overhangs = (side - before - after for side, before, after in zip(size, pads[:2], pads[2:], strict=True))
    return strides == [step, step] and dilations == [1, 1] and all(1 <= extra <= step for extra in overhangs)


def _divides_channels(node: Node) -> bool:
    constant = all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:])
    return node.op == "Split" and node.attrs.get("axis") == 1 and constant
