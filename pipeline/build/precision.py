"""Which part of a graph runs in FP16.

The network does, with whatever then only selects or moves its values. Box arithmetic does not: above 512, FP16 steps
by half a pixel. A weakly typed build is told so with `half_and_exact`, a strongly typed one with `to_half`.
"""

from typing import NamedTuple

import numpy as np
import onnx

from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer, standard_opset, to_graph, to_model
from pipeline.graph.patterns import (
    CONVOLUTIONS,
    QUANTIZING,
    SIMPLE_ACTIVATIONS,
    input_dependent_names,
    regions_between_convolutions,
    silu_input,
    subgraphs,
)

_LAYERS = {*CONVOLUTIONS, "Gemm", "MatMul"}
_ACTIVATIONS = {*SIMPLE_ACTIVATIONS, "Clip"}
_RESHAPING = {"Concat", "Flatten", "Identity", "Reshape", "Shape", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_SELECTING = {"ArgMax", "Gather", "GatherElements", "Min", "ReduceMax", "ScatterElements", "Slice", "TopK"}
# What normalisation and attention are made of, whether an exporter writes them as one node or as many.
_SUMMING = {"Einsum", "Pow", "ReduceL2", "ReduceMean", "ReduceSum", "Softmax", "Sqrt"}
_NORMALIZING = {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"}
_FP16_SCALES_OPSET = 19  # the first in which QuantizeLinear takes FP16


class PinnedTensors(NamedTuple):
    """The names of the tensors whose precision TensorRT may not choose."""

    half: set[str]  # FP16
    exact: set[str]  # FP32: all that is computed after the FP16 part


def is_quantized(model: onnx.ModelProto) -> bool:
    """Whether a graph has QuantizeLinear or DequantizeLinear nodes."""
    return any(node.op_type in QUANTIZING for node in model.graph.node)


def half_and_exact(model: onnx.ModelProto, exact_attention: bool = False) -> PinnedTensors:
    """Choose the tensors to pin to FP16 and to FP32 in a weakly typed build.

    TensorRT 8 finds no kernel for layers of both kinds that it has fused. So after the last convolutions nothing is
    pinned to FP16, and neither is a convolution that FP32 arithmetic reads directly.

    `exact_attention` ends the FP16 part at the first normalisation or attention.
    """
    graph = to_graph(model)
    network = _network_nodes(graph)
    half_nodes = _half_nodes(graph, network)

    exact: set[str] = set()
    if exact_attention:
        attention = _attention_nodes(graph, network)
        starts = [node.outputs[0].name for node in graph.nodes if id(node) in attention]
        exact = set(input_dependent_names(graph.nodes, starts))
        half_nodes -= {id(node) for node in graph.nodes if node.outputs[0].name in exact}
    for node in graph.nodes:
        if id(node) in half_nodes or id(node) in network:
            continue
        floats = filter(_is_float, node.inputs)
        if any(tensor.name in exact or id(producer(tensor)) in half_nodes for tensor in floats):
            exact.update(tensor.name for tensor in node.outputs)

    region_of = regions_between_convolutions(graph)
    exact_regions = {region_of(name) for name in exact}
    half = set()
    for node in graph.nodes:
        if id(node) not in half_nodes:
            continue
        output = node.outputs[0]
        if node.op in CONVOLUTIONS:
            may_fuse_with_exact = any(reader.outputs[0].name in exact for reader in output.outputs)
        else:
            may_fuse_with_exact = region_of(output.name) in exact_regions
        if not may_fuse_with_exact:
            half.add(output.name)
    return PinnedTensors(half, exact)


def to_half(model: onnx.ModelProto, exact_attention: bool = False) -> onnx.ModelProto:
    """Give a graph FP16 types, for a strongly typed build.

    Its inputs and outputs stay FP32, and with `exact_attention` so do normalisation and attention.
    """
    if is_quantized(model) and standard_opset(model).version < _FP16_SCALES_OPSET:
        model = onnx.version_converter.convert_version(model, _FP16_SCALES_OPSET)
    graph = to_graph(model)
    ops = Ops(graph)
    network = _network_nodes(graph)
    half_nodes = _half_nodes(graph, network)
    if exact_attention:
        half_nodes -= _attention_nodes(graph, network)
    casts = _Casts(ops, [node for node in graph.nodes if id(node) in half_nodes])

    for node in list(graph.nodes):
        inputs = []
        for index, tensor in enumerate(node.inputs):
            is_resize_argument = node.op == "Resize" and index > 0  # scales are FP32 whatever the data is
            if id(node) in half_nodes and not is_resize_argument:
                inputs.append(casts.as_half(tensor))
            else:
                inputs.append(casts.as_float(tensor))
        node.inputs = inputs

    for index, output in enumerate(graph.outputs):
        widened = casts.as_float(output)
        if widened is not output:
            widened.name = output.name
            widened.dtype = np.float32
            widened.shape = output.shape
            output.name = ops.name("half")
            graph.outputs[index] = widened
    return to_model(graph)


class _Casts:
    """Gives the FP32 tensors of a graph in either precision, once `half_nodes` yield FP16. Each is converted once."""

    def __init__(self, ops: Ops, half_nodes: list[Node]) -> None:
        self._ops = ops
        self._half_names = {tensor.name for node in half_nodes for tensor in node.outputs if _is_float(tensor)}
        self._converted: dict[str, Tensor] = {}

    def as_half(self, tensor: Tensor) -> Tensor:
        if not _is_float(tensor) or tensor.name in self._half_names:
            return tensor
        return self._convert(tensor, np.float16)

    def as_float(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self._half_names:
            return tensor
        return self._convert(tensor, np.float32)

    def _convert(self, tensor: Tensor, dtype: type) -> Tensor:
        if tensor.name not in self._converted:
            if isinstance(tensor, gs.Constant):
                self._converted[tensor.name] = self._ops.constant(_round_to_half(tensor.values))
            else:
                self._converted[tensor.name] = self._ops.cast(tensor, dtype)
        return self._converted[tensor.name]


def _round_to_half(values: np.ndarray) -> np.ndarray:
    """Round to FP16 without new infinities or zeros: a scale or an epsilon of 0 would break the graph."""
    limits = np.finfo(np.float16)
    magnitudes = np.clip(np.abs(values), limits.smallest_subnormal, limits.max)
    return (np.sign(values) * magnitudes).astype(np.float16)


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype == np.float32


def _network_nodes(graph: Graph) -> set[int]:
    """The ids of the convolutions and matrix products, and of all nodes that their values come from."""
    network: set[int] = set()
    for node in reversed(graph.nodes):
        readers = [reader for tensor in node.outputs for reader in tensor.outputs if reader.op != "Shape"]
        if node.op in _LAYERS or any(id(reader) in network for reader in readers):
            network.add(id(node))
    return network


def _attention_nodes(graph: Graph, network: set[int]) -> set[int]:
    """The ids of the network's normalisation and attention, whose sums and squares can overflow FP16.

    Those are the nodes that form such values, and all that lie between two of them with no weighted layer on the way.
    """
    from_pixels = input_dependent_names(graph.nodes, [tensor.name for tensor in graph.inputs])
    cores = set()
    between = []
    for node in graph.nodes:
        if id(node) not in network:
            continue
        multiplies_activations = node.op == "MatMul" and all(tensor.name in from_pixels for tensor in node.inputs)
        if node.op in _SUMMING | _NORMALIZING or multiplies_activations:
            cores.add(id(node))
        elif node.op not in {*_LAYERS, *QUANTIZING, "Shape"}:
            between.append(node)

    after = set(cores)
    for node in between:
        if any(id(producer(tensor)) in after for tensor in node.inputs):
            after.add(id(node))
    before = set(cores)
    for node in reversed(between):
        if any(id(reader) in before for tensor in node.outputs for reader in tensor.outputs):
            before.add(id(node))
    return after & before


def _half_nodes(graph: Graph, network: set[int]) -> set[int]:
    """The ids of the nodes that run in FP16. Those that compute from shapes alone, such as grids, do not."""
    from_pixels = input_dependent_names(graph.nodes, [tensor.name for tensor in graph.inputs])
    half: set[int] = set()
    for node in filter(_can_change_type, graph.nodes):
        computed = [tensor for tensor in node.inputs if _is_float(tensor) and not isinstance(tensor, gs.Constant)]
        if id(node) in network:
            if node.op in QUANTIZING or any(tensor.name in from_pixels for tensor in computed):
                half.add(id(node))
        elif computed and all(id(producer(tensor)) in half for tensor in computed):
            adds_constants = node.op == "Concat" and len(computed) < len(node.inputs)
            if not adds_constants and (node.op in _RESHAPING | _SELECTING or _is_activation(node)):
                half.add(id(node))
    return half


def _can_change_type(node: Node) -> bool:
    """Whether a node's types are all known, and none of them is fixed by an attribute or a subgraph."""
    if node.op == "Cast" or subgraphs(node):
        return False
    return all(tensor.dtype is not None for tensor in (*node.inputs, *node.outputs) if tensor.name)


def _is_activation(node: Node) -> bool:
    """Whether a node is a convolution's activation, or either node of a SiLU."""
    if node.op == "Sigmoid":
        return all(silu_input(reader) is node.inputs[0] for reader in node.outputs[0].outputs)
    if node.op in _ACTIVATIONS:
        return producer(node.inputs[0], "Conv") is not None
    return silu_input(node) is not None
