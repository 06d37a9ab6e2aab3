"""Choosing many candidates."""

from pipeline.graph.onnxfile import CANDIDATE_COUNT
from pipeline.graph.ops import Graph, Ops, replace

QUICK = 2048  # beyond this K, TensorRT's TopK takes six times as long
FAR_BELOW = -6e4  # any logit, and still finite in FP16


def rank_in_two_passes(graph: Graph) -> None:
    """Take the best half of the candidates, strike them out, and take the best of the rest."""
    count = graph.tensors().get(CANDIDATE_COUNT)
    if count is None or (total := int(count.values[0])) <= QUICK:
        return
    ops = Ops(graph)
    for top in [node for node in count.outputs if node.op == "TopK"]:
        ranks = top.inputs[0]
        first = ops("TopK", ranks, [total // 2], axis=1, outputs=2)
        rest = ops("ScatterElements", ranks, first[1], ops("Min", first[0], FAR_BELOW), axis=1)
        second = ops("TopK", rest, [total - total // 2], axis=1, outputs=2)
        for old, *parts in zip(top.outputs, first, second, strict=True):
            replace(old, ops.concat(parts, axis=1))
