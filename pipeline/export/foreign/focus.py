"""The Focus stem of YOLOX and older YOLOv5, which stacks the four pixels of each 2x2 block as channels."""

from typing import NamedTuple

import numpy as np

from pipeline.graph.ops import Graph, Node, Ops, Tensor, producer
from pipeline.graph.patterns import constant_value, conv_geometry, is_plain_convolution

_CORNERS = {(0, 0), (0, 1), (1, 0), (1, 1)}
_TO_THE_END = 2**31 - 1  # exporters write at least this as the end of an open slice
_ROWS = 2
_COLUMNS = 3


class FocusStem(NamedTuple):
    concat: Node
    source: Tensor  # what it slices
    corners: list[tuple[int, int]]  # for each input of the Concat, its (y, x) in the block


def find_focus(graph: Graph) -> FocusStem | None:
    """The graph's first Focus, if it has one."""
    for node in graph.nodes:
        if node.op != "Concat" or node.attrs["axis"] != 1 or len(node.inputs) != 4:
            continue
        sources, corners = zip(*map(_undo_slicing, node.inputs), strict=True)
        if all(source is sources[0] for source in sources) and set(corners) == _CORNERS:
            return FocusStem(node, sources[0], list(corners))
    return None


def merge_focus(graph: Graph) -> None:
    """Replace a Focus and the convolution after it by one convolution with twice the kernel and stride."""
    focus = find_focus(graph)
    if focus is None:
        return
    for conv in list(focus.concat.outputs[0].outputs):
        if is_plain_convolution(conv) and conv_geometry(conv).dilations == [1, 1]:
            _absorb(Ops(graph), conv, focus)
    graph.cleanup()


def _absorb(ops: Ops, conv: Node, focus: FocusStem) -> None:
    geometry = conv_geometry(conv)
    parts = np.split(conv.inputs[1].values, 4, axis=1)
    outputs, inputs, rows, columns = parts[0].shape
    kernel = np.zeros((outputs, inputs, 2 * rows, 2 * columns), np.float32)
    for (y, x), part in zip(focus.corners, parts, strict=True):
        kernel[..., y::2, x::2] = part
    conv.inputs = [focus.source, ops.constant(kernel), *conv.inputs[2:]]
    conv.attrs["kernel_shape"] = [2 * rows, 2 * columns]
    conv.attrs["strides"] = [2 * stride for stride in geometry.strides]
    conv.attrs["pads"] = [2 * pad for pad in geometry.pads]


def _undo_slicing(tensor: Tensor) -> tuple[Tensor, tuple[int | None, int | None]]:
    """What `tensor` is `[..., y::2, x::2]` of, and (y, x), with None for an axis that is not sliced so."""
    starts: dict[int, int] = {}
    while True:
        node = producer(tensor, "Slice")
        if node is None:
            break
        added = _starts_by_axis(node)
        if added is None or not added.keys() <= {_ROWS, _COLUMNS} - starts.keys():
            break
        starts.update(added)
        tensor = node.inputs[0]
    return tensor, (starts.get(_ROWS), starts.get(_COLUMNS))


def _starts_by_axis(node: Node) -> dict[int, int] | None:
    """Where a Slice starts on each of its axes, if it takes every other element up to the end."""
    arguments = [constant_value(tensor) for tensor in node.inputs[1:]]
    constants = [values.tolist() for values in arguments if values is not None]
    if len(constants) != 4:
        return None
    starts, ends, axes, steps = constants
    if any(step != 2 for step in steps) or any(end < _TO_THE_END for end in ends):
        return None
    return {axis % 4: start for axis, start in zip(axes, starts, strict=True)}
