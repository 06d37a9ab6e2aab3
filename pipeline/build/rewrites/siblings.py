"""Convolutions that read the same tensor."""

from pipeline.build.rewrites.patterns import channels, is_dense
from pipeline.graph.ops import Graph, geometry

_SAME = ([3, 3], [1, 1], [1, 1, 1, 1], [1, 1])


def keep_apart(graph: Graph) -> None:
    """TensorRT merges two like convolutions of one tensor, and then needs a layer for each one's activation.

    It does not if they state their padding in different ways. Beyond 64 channels, merging is faster all the same.
    """
    for tensor in (tensor for tensor in graph.tensors().values() if 0 < (channels(tensor) or 0) <= 64):
        for second in [node for node in tensor.outputs if is_dense(node) and geometry(node) == _SAME][1:2]:
            del second.attrs["pads"]
            second.attrs["auto_pad"] = "SAME_UPPER"
