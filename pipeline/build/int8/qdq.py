"""Writing quantisation into a graph, as QuantizeLinear and DequantizeLinear nodes: symmetric INT8 on FP32 tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from pipeline.build.int8.placement import Group, moved_inputs
from pipeline.build.int8.ranges import STEPS
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, to_model


@dataclass(frozen=True)
class Setting:
    """How one group is quantised."""

    group: str
    scale: float
    shifts: tuple[tuple[float, ...], ...]  # for each convolution that reads it, what is added to the bias


def fit(graph: Graph, group: Group, limit: float, pixels: Mapping[str, list[np.ndarray]]) -> Setting:
    """The setting for a range of `limit`, with biases that undo the mean error of rounding inputs and weights.

    That error is far from zero: activations crowd just under 0, and are mostly positive otherwise.
    """
    scale, shifts = limit / STEPS, []
    for node in convolutions(graph.tensors(), group):
        values, weights = np.hstack(pixels[node.inputs[0].name], dtype=np.float32), node.inputs[1].values
        rounded = _round(weights, _weight_scales(weights)[:, None, None, None])
        shift = _response(weights, values.mean(axis=1)) - _response(rounded, _round(values, scale).mean(axis=1))
        shifts.append(tuple(shift.tolist()))
    return Setting(group.name, scale, tuple(shifts))


def insert(model: onnx.ModelProto, groups: Sequence[Group], settings: Sequence[Setting]) -> onnx.ModelProto:
    """A copy of `model` with the groups that have a setting in INT8."""
    graph, by_name = gs.import_onnx(model), {group.name: group for group in groups}
    ops, tensors = Ops(graph), graph.tensors()
    for setting in settings:
        group = by_name[setting.group]
        # TensorRT moves each QuantizeLinear up to the layer that computes the values, and merges equal ones there.
        for tensor in (tensors[name] for name in group.tensors):
            for node in list(tensor.outputs):
                if node.op != "Shape" and not (moved_inputs(node) and node.outputs[0].name in group.tensors):
                    rounded = _pair(ops, tensor, np.array(setting.scale, np.float32))
                    node.inputs = [rounded if given is tensor else given for given in node.inputs]
        for node, shift in zip(convolutions(tensors, group), setting.shifts, strict=True):
            source, weights, *bias = node.inputs
            node.inputs = [
                source,
                _pair(ops, ops.constant(weights.values), _weight_scales(weights.values), axis=0),
                ops.constant(np.array(shift) + (bias[0].values if bias else 0)),
            ]
    return to_model(graph)


def convolutions(tensors: Mapping[str, Tensor], group: Group) -> Iterator[Node]:
    return (tensors[name].inputs[0] for name in group.convolutions)


def _pair(ops: Ops, tensor: Tensor, scale: np.ndarray, **axis: int) -> Tensor:
    """`tensor` through a QuantizeLinear and a DequantizeLinear: symmetric INT8."""
    zero = np.zeros_like(scale, np.int8)
    return ops("DequantizeLinear", ops("QuantizeLinear", tensor, scale, zero, **axis), scale, zero, **axis)


def _weight_scales(weights: np.ndarray) -> np.ndarray:
    """One for each output channel. The floor keeps the scale of a dead channel above zero in FP16."""
    return np.maximum(np.abs(weights).max(axis=(1, 2, 3)) / STEPS, 2.0**-23)


def _round(values: np.ndarray, scale: float | np.ndarray) -> np.ndarray:
    return np.rint(values / scale).clip(-STEPS - 1, STEPS) * scale


def _response(weights: np.ndarray, means: np.ndarray) -> np.ndarray:
    """What a convolution, grouped or not, gives without its bias where each input channel is constant."""
    means = means.reshape(-1, weights.shape[1], 1)
    return (weights.sum(axis=(2, 3)).reshape(len(means), -1, weights.shape[1]) @ means).ravel()
