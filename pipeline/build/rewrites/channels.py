"""Rewrites that give convolutions channel counts which suit tensor cores."""

from collections import defaultdict

import numpy as np

from pipeline.build.rewrites.patterns import geometry, is_dense, joins_channels, set_weights, weights
from pipeline.graph import Graph, Node, Ops, activated_convolution, components, gs, producer

_HALVING = ([3, 3], [2, 2], [1, 1, 1, 1], [1, 1])
_BY_CHANNEL = {"Sigmoid", "Mul", "Add", "Relu", "LeakyRelu", "HardSwish", "MaxPool"}


def fold_stem(graph: Graph) -> None:
    """Let a narrow first convolution put each 2x2 block of its output into channels, for the second to read there."""
    ops, images = Ops(graph), graph.inputs[0]
    if any(isinstance(side, int) and side % 4 for side in images.shape[2:]):
        return
    for second in [node for node in graph.nodes if is_dense(node) and geometry(node) == _HALVING]:
        first = activated_convolution(second.inputs[0])
        if not (first and first.inputs[0] is images and is_dense(first) and geometry(first) == _HALVING):
            continue
        kernel, bias = weights(first)
        readers = 2 if producer(second.inputs[0], "Mul") else 1  # SiLU reads its input twice
        if len(kernel) > 16 or len(second.inputs[0].outputs) > 1 or len(first.outputs[0].outputs) > readers:
            continue
        shifted = [np.pad(kernel, ((0, 0), (0, 0), (y, 2 - y), (x, 2 - x))) for y in (0, 2) for x in (0, 2)]
        set_weights(ops, first, np.concatenate(shifted), np.tile(bias, 4))
        first.attrs.update(strides=[4, 4], pads=[1, 1, 0, 0])
        kernel, bias = weights(second)
        blocks = np.pad(kernel, ((0, 0), (0, 0), (1, 0), (1, 0))).reshape(len(kernel), -1, 2, 2, 2, 2)
        set_weights(ops, second, blocks.transpose(0, 3, 5, 1, 2, 4).reshape(len(kernel), -1, 2, 2), bias)
        second.attrs.update(strides=[1, 1], pads=[1, 1, 0, 0])


def pad_channels(graph: Graph, growth: float) -> None:
    """Round the channels between convolutions up to a multiple of 32, if they grow by a factor of at most `growth`."""
    ops, passing = Ops(graph), [node for node in graph.nodes if _passes_channels(node)]
    region = components([tensor.name for tensor in (*node.inputs, *node.outputs)] for node in passing)
    regions = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.outputs:
            regions[region(tensor.name)].append((node, tensor))
    barred = {region(tensor.name) for tensor in (*graph.inputs, *graph.outputs)}
    inner = set(map(id, passing))

    for key, members in regions.items():
        readers = [node for _, tensor in members for node in tensor.outputs if id(node) not in inner]
        sources = [node for node, _ in members if id(node) not in inner]
        if (
            key in barred
            or not all(map(is_dense, readers + sources))
            or any(n.inputs[0] in graph.inputs for n in sources)
        ):
            continue
        real: dict[str, np.ndarray] = {}  # for each tensor, which of its new channels are the old ones
        for node, tensor in members:
            if id(node) not in inner:
                count = node.inputs[1].shape[0]
                padded = -(-count // 32) * 32
                real[tensor.name] = np.arange(padded if padded <= growth * count else count) < count
                continue
            given = [real[source.name] for source in node.inputs]
            if node.op != "Concat" and not all(np.array_equal(given[0], other) for other in given):
                break
            real[tensor.name] = np.concatenate(given) if node.op == "Concat" else given[0]
        else:
            for node in sources:
                if not (mask := real[node.outputs[0].name]).all():
                    set_weights(ops, node, *(_spread(values, mask, 0) for values in weights(node)))
            for node in readers:
                if not (mask := real[node.inputs[0].name]).all():
                    kernel, bias = weights(node)
                    set_weights(ops, node, _spread(kernel, mask, 1), bias)


def _passes_channels(node: Node) -> bool:
    computed = all(isinstance(tensor, gs.Variable) for tensor in node.inputs) and len(node.outputs) == 1
    return computed and (node.op in _BY_CHANNEL or joins_channels(node))


def _spread(values: np.ndarray, mask: np.ndarray, axis: int) -> np.ndarray:
    """`values` at the places of `mask` along an axis, and zeros between."""
    result = np.zeros((*values.shape[:axis], len(mask), *values.shape[axis + 1 :]), np.float32)
    result[(slice(None),) * axis + (mask,)] = values
    return result
