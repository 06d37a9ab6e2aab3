"""Rewrites that keep a network's function and make its engine faster."""

from pipeline.graph import Graph, producer


def rewrite(graph: Graph) -> Graph:
    _rejoin_splits(graph)
    return graph


def _rejoin_splits(graph: Graph) -> None:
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
