"""One-channel models. Their exports take RGB like any other, and turn it grey with the weights that OpenCV uses."""

import numpy as np

from pipeline.graph.ops import Graph, Ops, gs, replace
from pipeline.graph.patterns import is_dense_convolution

# The shares of red, green and blue (ITU-R BT.601). They add up to 1, so a grey picture keeps its levels.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)


def to_grey(images: np.ndarray) -> np.ndarray:
    """Turn RGB [B,3,H,W] into grey [B,1,H,W]."""
    return np.asarray((images * _LUMA).sum(axis=1, keepdims=True))


def take_rgb(graph: Graph, is_nhwc: bool = False) -> None:
    """Give a graph whose input has one channel an RGB input of the same name, type and layout.

    A convolution that reads the old input gets the conversion in its weights. Any other reader gets it from nodes.
    """
    ops = Ops(graph)
    old = graph.inputs[0]
    axis = 3 if is_nhwc else 1
    shape = list(old.shape)
    shape[axis] = 3
    rgb = gs.Variable(old.name, old.dtype, shape)
    old.name = ops.name("grey")
    graph.inputs = [rgb]

    for node in list(old.outputs):
        if is_dense_convolution(node) and not is_nhwc:
            node.inputs = [rgb, ops.constant(node.inputs[1].values * _LUMA), *node.inputs[2:]]

    takes_integers = old.dtype != np.float32
    levels = ops.cast(rgb, np.float32) if takes_integers else rgb
    shares = ops("Mul", levels, np.moveaxis(_LUMA, 1, axis))
    grey = ops("ReduceSum", shares, [axis], keepdims=1)
    if takes_integers:
        grey = ops.cast(ops("Round", grey), old.dtype)
    replace(old, grey)
    graph.cleanup().toposort()
