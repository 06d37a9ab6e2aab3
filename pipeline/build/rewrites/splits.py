"""Rewrites that do without a Split."""

import numpy as np

from pipeline.build.rewrites.patterns import is_dense, weights
from pipeline.graph.ops import Graph, Ops, activated_convolution, gs, producer, replace


def rejoin_splits(graph: Graph) -> None:
    """Where a Concat takes all the parts of a Split in order, give it the whole tensor: that saves copying them."""
    for concat in (node for node in graph.nodes if node.op == "Concat"):
        for start, tensor in enumerate(concat.inputs):
            split = producer(tensor, "Split")
            if split is None or split.attrs.get("axis", 0) != concat.attrs["axis"]:
                continue
            stop = start + len(split.outputs)
            if list(concat.inputs[start:stop]) == list(split.outputs):
                concat.inputs = [*concat.inputs[:start], split.inputs[0], *concat.inputs[stop:]]
                break


def divide_convolutions(graph: Graph) -> None:
    """Make a convolution whose channels are split into one for each part, which writes straight into its Concat."""
    ops = Ops(graph)
    for split in [node for node in graph.nodes if node.op == "Split" and node.attrs.get("axis") == 1]:
        whole = split.inputs[0]
        conv, last = activated_convolution(whole), producer(whole)
        joins = [node for node in whole.outputs if node is not split]
        if (
            conv is None
            or last is None
            or not is_dense(conv)
            or not all(isinstance(tensor, gs.Constant) for tensor in split.inputs[1:])
            or not all(node.op == "Concat" and node.attrs["axis"] == 1 for node in joins)
        ):
            continue
        cuts = np.cumsum(split.inputs[1].values)[:-1] if split.inputs[1:] else len(split.outputs)
        parts = []
        for number, own in enumerate(zip(*(np.split(values, cuts) for values in weights(conv)), strict=True)):
            part = ops("Conv", conv.inputs[0], *own, **conv.attrs)
            part.inputs[0].name = f"{conv.name or conv.outputs[0].name}.part{number}"
            if last.op == "Mul":
                part = ops("Mul", part, ops("Sigmoid", part))
            elif last is not conv:
                part = ops(last.op, part, **last.attrs)
            replace(split.outputs[number], part)
            parts.append(part)
        for join in joins:
            join.inputs = [part for tensor in join.inputs for part in (parts if tensor is whole else [tensor])]
