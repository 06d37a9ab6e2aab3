"""Writing quantisation into a graph, as QuantizeLinear and DequantizeLinear nodes: symmetric INT8 on FP32 tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from pipeline.build.int8 import rounding
from pipeline.build.int8.groups import ScaleGroup, moved_inputs
from pipeline.build.int8.ranges import STEPS
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer, to_model
from pipeline.graph.patterns import conv_weights


@dataclass(frozen=True)
class Setting:
    """How one group is quantised. The fields are keys of the calibration file."""

    group: str
    scale: float
    shifts: tuple[tuple[float, ...], ...]  # for each convolution that reads it, what is added to the bias
    roundings: tuple[str, ...] = ()  # for each of them, from `rounding.choose`; without, the nearest steps are taken


def setting_for(graph: Graph, group: ScaleGroup, limit: float, pixels: Mapping[str, list[np.ndarray]]) -> Setting:
    """The setting for a range of `limit`, with rounded kernels, and biases that undo the mean error of all rounding.

    That error is far from zero: activations crowd just under 0, and are mostly positive otherwise.
    """
    scale = limit / STEPS
    shifts = []
    roundings = []
    for node in convolutions(graph.tensors(), group):
        values = np.hstack(pixels[node.inputs[0].name], dtype=np.float32)
        rounded_values = np.rint(values / scale).clip(-STEPS - 1, STEPS) * scale
        kernel = conv_weights(node).kernel
        roundings.append(rounding.choose(kernel, rounded_values))
        exact = _response(kernel, values.mean(axis=1))
        rounded = _response(rounding.apply(kernel, roundings[-1]), rounded_values.mean(axis=1))
        shifts.append(tuple((exact - rounded).tolist()))
    return Setting(group.name, scale, tuple(shifts), tuple(roundings))


def insert(model: onnx.ModelProto, groups: Sequence[ScaleGroup], settings: Sequence[Setting]) -> onnx.ModelProto:
    """A copy of `model` with the groups that have a setting in INT8."""
    graph = gs.import_onnx(model)
    ops = Ops(graph)
    tensors = graph.tensors()
    groups_by_name = {group.name: group for group in groups}
    for setting in settings:
        group = groups_by_name[setting.group]
        for name in group.tensors:
            _quantise_for_readers(ops, tensors[name], group, setting.scale)
        for number, node in enumerate(convolutions(tensors, group)):
            kernel, bias = conv_weights(node)
            scales = rounding.kernel_scales(kernel)
            if setting.roundings:
                kernel = rounding.apply(kernel, setting.roundings[number])
            quantised = _quantise(ops, ops.constant(kernel), scales, axis=0)
            node.inputs = [node.inputs[0], quantised, ops.constant(np.array(setting.shifts[number]) + bias)]
    return to_model(graph)


def convolutions(tensors: Mapping[str, Tensor], group: ScaleGroup) -> list[Node]:
    """The nodes of the convolutions that read a group."""
    return [producer(tensors[name]) for name in group.convolutions]


def _quantise_for_readers(ops: Ops, tensor: Tensor, group: ScaleGroup, scale: float) -> None:
    """Round `tensor` for each node that computes with it.

    TensorRT moves each QuantizeLinear up to the layer that computes the values, and merges equal ones there.
    """
    for node in list(tensor.outputs):
        stays_in_group = moved_inputs(node) and node.outputs[0].name in group.tensors
        if node.op != "Shape" and not stays_in_group:
            rounded = _quantise(ops, tensor, np.array(scale, np.float32))
            node.inputs = [rounded if given is tensor else given for given in node.inputs]


def _quantise(ops: Ops, tensor: Tensor, scale: np.ndarray, **attributes: int) -> Tensor:
    """`tensor` through a QuantizeLinear and a DequantizeLinear: symmetric INT8."""
    zero = np.zeros_like(scale, np.int8)
    integers = ops("QuantizeLinear", tensor, scale, zero, **attributes)
    return ops("DequantizeLinear", integers, scale, zero, **attributes)


def _response(kernel: np.ndarray, means: np.ndarray) -> np.ndarray:
    """What a convolution, grouped or not, gives without its bias where each input channel is constant."""
    inputs_per_group = kernel.shape[1]
    grouped_means = means.reshape(-1, inputs_per_group, 1)
    grouped_weights = kernel.sum(axis=(2, 3)).reshape(len(grouped_means), -1, inputs_per_group)
    return (grouped_weights @ grouped_means).ravel()
