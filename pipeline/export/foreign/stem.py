"""The start of a foreign graph: making it take FP32 NCHW RGB from 0 to 1, at as little cost as is exact."""

import numpy as np

from pipeline.export.foreign.preprocessing import Normalisation
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, replace
from pipeline.graph.patterns import conv_geometry, is_dense_convolution
from pipeline.spec import INPUT

_TO_NCHW = [0, 3, 1, 2]
_TO_NHWC = [0, 2, 3, 1]


def replace_input(graph: Graph, normalisation: Normalisation, is_nhwc: bool) -> None:
    """Give a graph our input, `images`.

    A convolution that reads the old input gets the normalisation in its weights. Any other reader gets it from nodes.
    """
    old = graph.inputs[0]
    namesake = graph.tensors().get(INPUT)
    if namesake is not None:
        namesake.name = Ops(graph).name(INPUT)
    shape = [old.shape[axis] for axis in _TO_NCHW] if is_nhwc else list(old.shape)
    images = gs.Variable(INPUT, np.float32, shape)
    graph.inputs = [images]
    ops = Ops(graph)

    old_nchw = _as_float_nchw(old, is_nhwc)
    if old_nchw is not None:
        for node in list(old_nchw.outputs):
            if is_dense_convolution(node):
                _fold_into_convolution(ops, node, images, normalisation)

    normalised = _normalise(ops, images, normalisation)
    if is_nhwc:
        if old_nchw is not None:
            replace(old_nchw, normalised)
        normalised = ops("Transpose", normalised, perm=_TO_NHWC)
    if old.dtype != np.float32:
        normalised = ops.cast(ops("Round", normalised), old.dtype)
    replace(old, normalised)
    graph.cleanup().toposort()


def _as_float_nchw(old: Tensor, is_nhwc: bool) -> Tensor | None:
    """The old input as FP32 NCHW, if it is that or the graph starts by transposing it to that."""
    if old.dtype != np.float32:
        return None
    if not is_nhwc:
        return old
    for node in old.outputs:
        if node.op == "Transpose" and node.attrs.get("perm") == _TO_NCHW:
            return node.outputs[0]
    return None


def _normalise(ops: Ops, images: Tensor, normalisation: Normalisation) -> Tensor:
    """Apply the normalisation with nodes, leaving out the steps that would change nothing."""
    if normalisation.order != [0, 1, 2]:
        images = ops("Gather", images, normalisation.order, axis=1)
    if (normalisation.gain != 1).any():
        images = ops("Mul", images, normalisation.gain)
    if normalisation.offset.any():
        images = ops("Add", images, normalisation.offset)
    return images


def _fold_into_convolution(ops: Ops, conv: Node, images: Tensor, normalisation: Normalisation) -> None:
    """Make a convolution of the old input read `images`, with the normalisation in its kernel and bias."""
    kernel = conv.inputs[1].values
    to_rgb = np.argsort(normalisation.order)
    new_kernel = ops.constant((kernel * normalisation.gain)[:, to_rgb])
    optional_bias = list(conv.inputs[2:])
    if not normalisation.offset.any():
        conv.inputs = [images, new_kernel, *optional_bias]
    elif _is_padded(conv):
        # The padding is zero after the mean is taken off, so in the bias the mean would spoil the border.
        shifted = ops("Add", images, (normalisation.offset / normalisation.gain)[:, to_rgb])
        conv.inputs = [shifted, new_kernel, *optional_bias]
    else:
        bias = optional_bias[0].values if optional_bias else 0
        shift = (kernel * normalisation.offset).sum(axis=(1, 2, 3))
        conv.inputs = [images, new_kernel, ops.constant(bias + shift)]


def _is_padded(conv: Node) -> bool:
    return any(conv_geometry(conv).pads) or conv.attrs.get("auto_pad", "NOTSET").startswith("SAME")
