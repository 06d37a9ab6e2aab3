"""Choosing many candidates quickly."""

from pipeline.graph.onnxfile import CANDIDATE_COUNT
from pipeline.graph.ops import Graph, Node, Ops, replace

_LARGEST_QUICK_K = 2048  # beyond this, TensorRT's TopK takes six times as long
_STRUCK_OUT = -6e4  # below any logit, and still finite in FP16


def rank_in_two_passes(graph: Graph) -> None:
    """Replace each large TopK of candidates: take the best half, strike those out, and take the best of the rest."""
    count = graph.tensors().get(CANDIDATE_COUNT)
    if count is None or count.values[0] <= _LARGEST_QUICK_K:
        return
    ops = Ops(graph)
    for node in list(count.outputs):
        if node.op == "TopK":
            _split_top_k(ops, node, int(count.values[0]))


def _split_top_k(ops: Ops, top_k: Node, count: int) -> None:
    ranks = top_k.inputs[0]
    first_values, first_indices = ops("TopK", ranks, [count // 2], axis=1, outputs=2)
    # Min makes a tensor of _STRUCK_OUT with the right shape and type, whatever the batch size and the precision.
    struck_out = ops("Min", first_values, _STRUCK_OUT)
    rest = ops("ScatterElements", ranks, first_indices, struck_out, axis=1)
    second_values, second_indices = ops("TopK", rest, [count - count // 2], axis=1, outputs=2)
    values, indices = top_k.outputs
    replace(values, ops.concat([first_values, second_values], axis=1))
    replace(indices, ops.concat([first_indices, second_indices], axis=1))
