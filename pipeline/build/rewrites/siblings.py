"""Convolutions that read the same tensor."""

from pipeline.build.rewrites.maps import channel_count
from pipeline.graph.ops import Graph, Node
from pipeline.graph.patterns import ConvGeometry, conv_geometry, is_plain_convolution

_SAME_3X3 = ConvGeometry(kernel=[3, 3], strides=[1, 1], pads=[1, 1, 1, 1], dilations=[1, 1])
_MAX_CHANNELS = 64  # with more, the fused convolution is faster all the same


def prevent_sibling_fusion(graph: Graph) -> None:
    """Keep TensorRT from fusing two 3x3 convolutions of one tensor, after which each activation needs its own layer.

    It does not fuse them if they state the same padding in different ways.
    """
    for tensor in graph.tensors().values():
        if not 0 < channel_count(tensor) <= _MAX_CHANNELS:
            continue
        siblings = [node for node in tensor.outputs if _is_same_3x3(node)]
        if len(siblings) > 1:
            del siblings[1].attrs["pads"]
            siblings[1].attrs["auto_pad"] = "SAME_UPPER"


def _is_same_3x3(node: Node) -> bool:
    return is_plain_convolution(node) and conv_geometry(node) == _SAME_3X3
