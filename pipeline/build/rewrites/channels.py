"""Giving convolutions channel counts that suit tensor cores.

Pointwise nodes and pools pass channels on as they are, and so link tensors into regions. A region is padded as a
whole: the convolutions that write into it fill the new channels with zeros, and those that read it ignore them.
"""

import math
from collections import defaultdict

import numpy as np

from pipeline.build.rewrites.maps import is_pointwise
from pipeline.graph.ops import Graph, Node, Ops
from pipeline.graph.patterns import connected_components, conv_weights, is_plain_convolution, set_conv_weights

_MULTIPLE = 32


def pad_channels(graph: Graph, max_growth: float) -> None:
    """Round the channels between convolutions up to a multiple of 32, where they grow by at most this factor."""
    ops = Ops(graph)
    passing = {id(node): node for node in graph.nodes if _passes_channels(node)}
    region_of = connected_components(_tensor_names(node) for node in passing.values())
    exposed = {region_of(tensor.name) for tensor in (*graph.inputs, *graph.outputs)}
    producers = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.outputs:
            producers[region_of(tensor.name)].append(node)

    for region, nodes in producers.items():
        writers = [node for node in nodes if id(node) not in passing]
        readers = [reader for node in nodes for reader in node.outputs[0].outputs if id(reader) not in passing]
        if region in exposed or not all(map(is_plain_convolution, writers + readers)):
            continue
        if any(writer.inputs[0] in graph.inputs for writer in writers):  # the stem is left to `fold_pixels`
            continue
        masks = _original_channels(nodes, max_growth)
        if masks is not None:
            _pad_region(ops, writers, readers, masks)


def _passes_channels(node: Node) -> bool:
    return is_pointwise(node) or (node.op == "MaxPool" and len(node.outputs) == 1)


def _tensor_names(node: Node) -> list[str]:
    return [tensor.name for tensor in (*node.inputs, *node.outputs)]


def _original_channels(nodes: list[Node], max_growth: float) -> dict[str, np.ndarray] | None:
    """For the output of each of a region's nodes, a mask over its padded channels that is true for the original ones.

    None if the region cannot be padded, because the inputs of an elementwise node would no longer line up.
    """
    masks: dict[str, np.ndarray] = {}
    for node in nodes:
        if node.op == "Conv":
            count = node.inputs[1].shape[0]
            mask = np.arange(_padded_count(count, max_growth)) < count
        elif node.op == "Concat":
            mask = np.concatenate([masks[tensor.name] for tensor in node.inputs])
        else:
            mask = masks[node.inputs[0].name]
            if not all(np.array_equal(mask, masks[tensor.name]) for tensor in node.inputs):
                return None
        masks[node.outputs[0].name] = mask
    return masks


def _padded_count(count: int, max_growth: float) -> int:
    padded = math.ceil(count / _MULTIPLE) * _MULTIPLE
    return padded if padded <= max_growth * count else count


def _pad_region(ops: Ops, writers: list[Node], readers: list[Node], masks: dict[str, np.ndarray]) -> None:
    for conv in writers:
        mask = masks[conv.outputs[0].name]
        if not mask.all():
            kernel, bias = conv_weights(conv)
            set_conv_weights(ops, conv, _insert_zeros(kernel, mask, axis=0), _insert_zeros(bias, mask, axis=0))
    for conv in readers:
        mask = masks[conv.inputs[0].name]
        if not mask.all():
            kernel, bias = conv_weights(conv)
            set_conv_weights(ops, conv, _insert_zeros(kernel, mask, axis=1), bias)


def _insert_zeros(values: np.ndarray, mask: np.ndarray, axis: int) -> np.ndarray:
    """Lengthen an axis to that of `mask`, with `values` where it is true and zeros elsewhere."""
    shape = list(values.shape)
    shape[axis] = len(mask)
    result = np.zeros(shape, np.float32)
    result.swapaxes(0, axis)[mask] = values.swapaxes(0, axis)
    return result
