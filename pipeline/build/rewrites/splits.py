"""Rewrites that do without a Split."""

import numpy as np

from pipeline.build.rewrites.maps import is_constant_channel_split
from pipeline.graph.ops import Graph, Node, Ops, Tensor, producer, replace
from pipeline.graph.patterns import activated_convolution, conv_weights, is_plain_convolution, silu_input


def rejoin_splits(graph: Graph) -> None:
    """Where a Concat takes all the parts of a Split in order, give it the whole tensor: that saves copying them."""
    for node in graph.nodes:
        if node.op == "Concat":
            _rejoin_first_split(node)


def _rejoin_first_split(concat: Node) -> None:
    parts = list(concat.inputs)
    for start, part in enumerate(parts):
        split = producer(part, "Split")
        if split is None or split.attrs.get("axis", 0) != concat.attrs["axis"]:
            continue
        stop = start + len(split.outputs)
        if parts[start:stop] == list(split.outputs):
            concat.inputs = [*parts[:start], split.inputs[0], *parts[stop:]]
            return


def divide_convolutions(graph: Graph) -> None:
    """Replace a convolution whose channels are split by one for each part, which writes straight into its Concat."""
    ops = Ops(graph)
    splits = [node for node in graph.nodes if is_constant_channel_split(node)]
    for split in splits:
        whole = split.inputs[0]
        conv = activated_convolution(whole)
        if conv is None or not is_plain_convolution(conv):
            continue
        other_readers = [node for node in whole.outputs if node is not split]
        if not all(node.op == "Concat" and node.attrs["axis"] == 1 for node in other_readers):
            continue
        parts = _convolve_parts(ops, conv, split)
        for old, new in zip(split.outputs, parts, strict=True):
            replace(old, new)
        for concat in other_readers:
            _replace_by_parts(concat, whole, parts)


def _convolve_parts(ops: Ops, conv: Node, split: Node) -> list[Tensor]:
    """Compute each output of `split` by a convolution and an activation of its own."""
    sections: int | np.ndarray = len(split.outputs)  # of equal size, unless the Split lists their sizes
    if len(split.inputs) > 1:
        sections = np.cumsum(split.inputs[1].values)[:-1]
    weights = conv_weights(conv)
    kernels = np.split(weights.kernel, sections)
    biases = np.split(weights.bias, sections)
    last = split.inputs[0].inputs[0]  # the activation, or the convolution if it has none

    parts = []
    for number, (kernel, bias) in enumerate(zip(kernels, biases, strict=True)):
        part = ops("Conv", conv.inputs[0], kernel, bias, **conv.attrs)
        part.inputs[0].name = f"{conv.name or conv.outputs[0].name}.part{number}"
        if silu_input(last) is not None:
            part = ops("Mul", part, ops("Sigmoid", part))
        elif last is not conv:
            part = ops(last.op, part, **last.attrs)
        parts.append(part)
    return parts


def _replace_by_parts(concat: Node, whole: Tensor, parts: list[Tensor]) -> None:
    inputs = []
    for tensor in concat.inputs:
        if tensor is whole:
            inputs.extend(parts)
        else:
            inputs.append(tensor)
    concat.inputs = inputs
