"""Folding blocks of pixels into channels (space-to-depth), where a network starts with few channels on large maps.

A map that is folded by a block of (rows, columns) has that many times the channels, in the order: channel, row,
column. No node does the folding: the convolutions get kernels that read and write folded maps.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from pipeline.build.rewrites.maps import channel_count, is_constant_channel_split, is_pointwise
from pipeline.graph.ops import Graph, Node, Ops, gs
from pipeline.graph.patterns import conv_geometry, conv_weights, is_plain_convolution, set_conv_weights

_NARROW = 16  # channels: this many or fewer leave the tensor cores half idle


class Block(NamedTuple):
    """The pixels that are folded into one."""

    rows: int
    columns: int


_UNFOLDED = Block(1, 1)
_PAIR = Block(1, 2)
_SQUARE = Block(2, 2)


class Stage(NamedTuple):
    """The part of a network that works at one resolution."""

    nodes: list[Node]
    exits: list[Node]  # the convolutions that halve the resolution again


def fold_pixels(graph: Graph, int8: bool) -> None:
    """Fold the stem where TensorRT is slow on it, and the stage after the second convolution if that is narrow."""
    first = _first_convolution(graph)
    if first is None:
        return
    stem = _foldable_stage(first)
    if stem is None or len(stem.exits) != 1 or not all(map(is_pointwise, stem.nodes)):
        return
    second = stem.exits[0]
    stage = _foldable_stage(second)

    ops = Ops(graph)
    stem_block = _fold_first_convolution(ops, first, int8)
    if stage is not None and any(map(_is_narrow_convolution, stage.nodes)):
        _refold(ops, second, stem_block, _PAIR)
        _fold_stage(ops, stage)
    elif stem_block != _UNFOLDED:
        _refold(ops, second, stem_block, _UNFOLDED)


def _first_convolution(graph: Graph) -> Node | None:
    """The convolution that halves the image, if the image's sides allow folding two stages further on."""
    for node in graph.nodes:
        if _downsamples_by(node, 2) and channel_count(node.inputs[0]) == 3:
            fixed_sides = [side for side in node.inputs[0].shape[2:] if isinstance(side, int)]
            return None if any(side % 8 for side in fixed_sides) else node
    return None


def _is_narrow_convolution(node: Node) -> bool:
    if not is_plain_convolution(node) or conv_geometry(node).kernel == [1, 1]:
        return False
    return 0 < channel_count(node.inputs[0]) <= _NARROW


def _fold_first_convolution(ops: Ops, conv: Node, int8: bool) -> Block:
    """Fold the input or the output of the first convolution, if that helps. Returns the block of its output."""
    is_3x3 = conv_geometry(conv).kernel == [3, 3]
    output_channels = conv.inputs[1].shape[0]
    if int8 and not is_3x3:  # only a 3x3 kernel reads three INT8 channels without their being padded to 32
        _fold_image(ops, conv)
    elif not int8 and is_3x3 and output_channels <= _NARROW:
        _refold(ops, conv, _UNFOLDED, _SQUARE)
        return _SQUARE
    return _UNFOLDED


def _fold_image(ops: Ops, conv: Node) -> None:
    """Give a convolution its image folded by 2x2, through a 3x3 convolution that only copies, into 32 channels."""
    _refold(ops, conv, _SQUARE, _UNFOLDED)
    copying = np.zeros((32, 3, 3, 3))
    copying[:12, :, 1:, 1:] = np.eye(12).reshape(12, 3, 2, 2)
    conv.inputs[0] = ops("Conv", conv.inputs[0], copying, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    kernel, bias = conv_weights(conv)
    set_conv_weights(ops, conv, np.pad(kernel, ((0, 0), (0, 32 - 12), (0, 0), (0, 0))), bias)


def _fold_stage(ops: Ops, stage: Stage) -> None:
    """Make a stage work on pairs of pixels, and its exits unfold them."""
    for node in stage.nodes:
        if node.op == "Conv":
            _refold(ops, node, _PAIR, _PAIR)
        elif node.op == "Split" and len(node.inputs) > 1:
            node.inputs[1] = ops.constant(2 * node.inputs[1].values)
    for conv in stage.exits:
        _refold(ops, conv, _PAIR, _UNFOLDED)


def _refold(ops: Ops, conv: Node, source: Block, target: Block) -> None:
    """Make a convolution read a map that is folded by `source`, and write one that is folded by `target`."""
    kernel, bias = conv_weights(conv)
    outputs, inputs, kernel_rows, kernel_columns = kernel.shape
    geometry = conv_geometry(conv)
    stride = np.array(geometry.strides)  # this and the other pairs are (rows, columns)
    pad = np.array(geometry.pads[:2])

    # The first and the last source block that one target block reads, counted from the one in which it starts.
    last_pixel = stride * np.subtract(target, 1) - pad + geometry.kernel - 1
    first_block = -pad // source
    last_block = last_pixel // source
    rows, columns = last_block - first_block + 1

    # Each pixel of a target block gets the old kernel, at its own place in a window of whole source blocks.
    windows = np.zeros((outputs, *target, inputs, rows * source.rows, columns * source.columns), np.float32)
    for y, x in product(range(target.rows), range(target.columns)):
        top, left = stride * (y, x) - pad - first_block * source
        windows[:, y, x, :, top : top + kernel_rows, left : left + kernel_columns] = kernel

    # The pixels of each source block then move from the window into the input channels.
    folded_bias = bias.repeat(target.rows * target.columns)
    blocks = windows.reshape(len(folded_bias), inputs, rows, source.rows, columns, source.columns)
    folded_kernel = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(len(folded_bias), -1, rows, columns)
    set_conv_weights(ops, conv, folded_kernel, folded_bias)

    folded_stride = stride * target // source
    pad_before = -first_block
    pad_after = np.maximum(last_block - folded_stride + 1, 0)
    conv.attrs["strides"] = folded_stride.tolist()
    conv.attrs["pads"] = pad_before.tolist() + pad_after.tolist()


def _foldable_stage(entry: Node) -> Stage | None:
    """The stage that starts at a convolution's output. None unless all its nodes can work on folded maps."""
    nodes: dict[int, Node] = {}
    exits: dict[int, Node] = {}
    queue = list(entry.outputs)
    while queue:
        tensor = queue.pop(0)
        if not tensor.inputs:  # an input of the graph, which nothing would fold
            return None
        for node in (*tensor.inputs, *tensor.outputs):
            if node is entry or id(node) in nodes:
                continue
            if _downsamples_by(node, 2) and node.inputs[0] is tensor:
                exits[id(node)] = node
            elif _downsamples_by(node, 1) or is_pointwise(node) or is_constant_channel_split(node):
                nodes[id(node)] = node
                queue += [other for other in (*node.inputs, *node.outputs) if isinstance(other, gs.Variable)]
            else:
                return None
    return Stage(list(nodes.values()), list(exits.values()))


def _downsamples_by(node: Node, factor: int) -> bool:
    """Whether a node is a plain convolution that divides both sides of a map by exactly `factor`."""
    if not is_plain_convolution(node):
        return False
    geometry = conv_geometry(node)
    if geometry.strides != [factor, factor] or geometry.dilations != [1, 1]:
        return False
    top, left, bottom, right = geometry.pads
    rows, columns = geometry.kernel
    return 1 <= rows - top - bottom <= factor and 1 <= columns - left - right <= factor
