"""Giving convolutions channel counts that suit tensor cores."""

from collections import defaultdict

import numpy as np

from pipeline.build.rewrites.patterns import is_dense, is_pointwise, set_weights, weights
from pipeline.graph.ops import Graph, Ops, components


def pad_channels(graph: Graph, growth: float) -> None:
    """Round the channels between convolutions up to a multiple of 32, if they grow by a factor of at most `growth`."""
    ops = Ops(graph)
    passing = [node for node in graph.nodes if is_pointwise(node) or (node.op == "MaxPool" and len(node.outputs) == 1)]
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


def _spread(values: np.ndarray, mask: np.ndarray, axis: int) -> np.ndarray:
    """`values` at the places of `mask` along an axis, and zeros between."""
    result = np.zeros((*values.shape[:axis], len(mask), *values.shape[axis + 1 :]), np.float32)
    result[(slice(None),) * axis + (mask,)] = values
    return result
