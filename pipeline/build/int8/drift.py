"""Undoing the drift of the scores. Rounding blurs the evidence for an object, so that scores sink on average."""

import math
from collections.abc import Iterable

import numpy as np
import onnx

from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer, to_graph, to_model
from pipeline.graph.patterns import conv_weights, is_constant_convolution, set_conv_weights
from pipeline.spec import SCORES

IMAGES = 128  # the most on which the drift is measured
_USUAL_THRESHOLDS = (0.15, 0.6)
_HALF_TRUST = 50  # with this many detections, chance is as large as the usual drift
_LARGEST_SHIFT = 0.25  # more would hide a collapse from the guard
_PASSING_ON = ("Identity", "Reshape", "Transpose", "ReduceMax", "TopK")  # they move or pick their first input's values
_GATHERING = ("Gather", "GatherElements")


def logit_shift(float_scores: Iterable[np.ndarray], int8_scores: Iterable[np.ndarray]) -> float:
    """What to add to the logits, for as many detections as in float to pass the usual thresholds.

    The arguments hold the scores after NMS, image by image. They are compared by rank, over all images together.
    """
    floats = np.sort(np.concatenate(list(float_scores)))[::-1]
    int8s = np.sort(np.concatenate(list(int8_scores)))[::-1]
    count = min(len(floats), len(int8s))
    low, high = _USUAL_THRESHOLDS
    ranks = np.flatnonzero((floats[:count] > low) & (floats[:count] < high))
    gaps = _logit(floats[ranks]) - _logit(int8s[ranks])
    shift = gaps.sum() / (len(gaps) + _HALF_TRUST)
    return float(np.clip(shift, -_LARGEST_SHIFT, _LARGEST_SHIFT))


def shift_logits(model: onnx.ModelProto, shift: float) -> onnx.ModelProto:
    """The model with `shift` added to the biases of its `score_channels`."""
    if not shift:
        return model
    graph = to_graph(model)
    ops = Ops(graph)
    for node, channels in score_channels(graph):
        kernel, bias = conv_weights(node)
        shifted = bias.copy()
        shifted[channels] += shift
        set_conv_weights(ops, node, kernel, shifted)
    return to_model(graph)


def score_channels(graph: Graph) -> list[tuple[Node, slice]]:
    """The convolutions and their channels that give the class logits, or objectness where the head has that.

    Empty for a head that `export` did not make itself, or that does not end in convolutions.
    """
    scores = next(tensor for tensor in graph.outputs if tensor.name == SCORES)
    sigmoid, *others = _origins(scores)
    if sigmoid is not None and sigmoid.op == "Mul":  # objectness times the best class
        sigmoid = producer(sigmoid.inputs[0])
    if others or sigmoid is None or sigmoid.op != "Sigmoid":
        return []

    logits = sigmoid.inputs[0]
    channels = slice(None)
    column = producer(logits, "Gather")
    if column is not None and isinstance(column.inputs[1], gs.Constant):  # objectness, beside each anchor's box
        logits, index = column.inputs
        channels = slice(int(index.values), None, logits.shape[-1])
    nodes = _origins(logits)
    if any(node is None or not is_constant_convolution(node) for node in nodes):
        return []
    return [(node, channels) for node in nodes]


def _origins(tensor: Tensor) -> list[Node]:
    """The nodes that compute a tensor's values, with None for an input or a constant."""
    node = producer(tensor)
    if node is None:
        return [None]
    if node.op == "Concat":
        return [origin for part in node.inputs for origin in _origins(part)]
    # A Gather with constant indices takes a column, and leaves the others for something else.
    picks_candidates = node.op in _GATHERING and isinstance(node.inputs[1], gs.Variable)
    if picks_candidates or node.op in _PASSING_ON:
        return _origins(node.inputs[0])
    return [node]


def _logit(scores: np.ndarray) -> np.ndarray:
    below_one = np.minimum(scores.astype(np.float64), math.nextafter(1, 0))
    return np.log(below_one / (1 - below_one))
