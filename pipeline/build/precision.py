"""Which part of a graph runs in FP16.

The network does, with whatever then only selects or moves its values. Box arithmetic does not: above 512, FP16 steps
by half a pixel.
"""

import numpy as np
import onnx

from pipeline.graph.ops import (
    CONVOLUTIONS,
    QUANTIZING,
    Graph,
    Node,
    Ops,
    Tensor,
    between_convolutions,
    gs,
    producer,
    standard_opset,
    to_graph,
    to_model,
)

_HEAVY = {*CONVOLUTIONS, "Gemm", "MatMul"}
_MOVES = {"Concat", "Flatten", "Gather", "GatherElements", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
_MOVES |= {"Transpose", "Unsqueeze", "ArgMax", "ReduceMax", "TopK", "ScatterElements", "Min", "Shape"}
_ACTIVATIONS = {"Relu", "LeakyRelu", "HardSwish", "Clip"}


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(node.op_type in QUANTIZING for node in model.graph.node)


def half_and_exact(model: onnx.ModelProto) -> tuple[set[str], set[str]]:
    """The names of the tensors to pin to FP16, and of those to pin to FP32, which are computed after the FP16 part.

    TensorRT 8 finds no kernel for layers of both kinds that it has fused. So after the last convolutions nothing is
    pinned to FP16, and neither is a convolution that FP32 arithmetic reads directly.
    """
    graph = to_graph(model)
    network = _network(graph)
    half, after = _half_nodes(graph, network), set[str]()
    for node in graph.nodes:
        follows = any(t.name in after or id(producer(t)) in half for t in node.inputs if _is_float(t))
        if follows and id(node) not in half and id(node) not in network:
            after.update(tensor.name for tensor in node.outputs)
    region = between_convolutions(graph)
    mixed, pinned = set(map(region, after)), set()
    for node in (node for node in graph.nodes if id(node) in half):
        output = node.outputs[0]
        read_exactly = any(reader.outputs[0].name in after for reader in output.outputs)
        if not (read_exactly if node.op in CONVOLUTIONS else region(output.name) in mixed):
            pinned.add(output.name)
    return pinned, after


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph with FP16 types, for a strongly typed build. Its inputs and outputs stay FP32."""
    if is_quantized(model) and standard_opset(model).version < 19:
        model = onnx.version_converter.convert_version(model, 19)  # the first with FP16 scales
    graph = to_graph(model)
    ops, half, nodes = Ops(graph), _half_nodes(graph, _network(graph)), list(graph.nodes)
    narrowed = {t.name for node in nodes if id(node) in half for t in node.outputs if _is_float(t)}
    converted: dict[tuple[str, bool], Tensor] = {}

    def convert(tensor: Tensor, narrow: bool) -> Tensor:
        if not _is_float(tensor) or narrow == (tensor.name in narrowed):
            return tensor
        if (tensor.name, narrow) not in converted:
            converted[tensor.name, narrow] = (
                ops.constant(_narrow(tensor.values))
                if isinstance(tensor, gs.Constant)
                else ops.cast(tensor, np.float16 if narrow else np.float32)
            )
        return converted[tensor.name, narrow]

    for node in nodes:
        data = 1 if node.op == "Resize" else len(node.inputs)  # its scales are FP32 whatever the data is
        node.inputs = [convert(t, id(node) in half and i < data) for i, t in enumerate(node.inputs)]
    for index, output in enumerate(graph.outputs):
        if output.name in narrowed:
            wide = graph.outputs[index] = convert(output, False)
            wide.name, wide.dtype, wide.shape, output.name = output.name, np.float32, output.shape, ops.name("half")
    return to_model(graph)


def _narrow(values: np.ndarray) -> np.ndarray:
    """FP16 without new infinities or zeros: a scale or an epsilon of 0 would break the graph."""
    limits = np.finfo(np.float16)
    return (np.sign(values) * np.clip(np.abs(values), limits.smallest_subnormal, limits.max)).astype(np.float16)


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype == np.float32


def _network(graph: Graph) -> set[int]:
    """The ids of convolutions and matrix products, and of all nodes that their values come from."""
    found: set[int] = set()
    for node in reversed(graph.nodes):
        readers = (reader for tensor in node.outputs for reader in tensor.outputs if reader.op != "Shape")
        if node.op in _HEAVY or any(id(reader) in found for reader in readers):
            found.add(id(node))
    return found


def _half_nodes(graph: Graph, network: set[int]) -> set[int]:
    half = set()
    pixels = {tensor.name for tensor in graph.inputs}  # what depends on the inputs' values, not only on their shapes
    for node in graph.nodes:
        if node.op != "Shape" and any(tensor.name in pixels for tensor in node.inputs):
            pixels.update(tensor.name for tensor in node.outputs)
        floats = [t for t in node.inputs if _is_float(t) and not isinstance(t, gs.Constant)]
        known = all(t.dtype is not None for t in [*node.inputs, *node.outputs] if t.name)
        if not known or node.op == "Cast" or any(isinstance(value, gs.Graph) for value in node.attrs.values()):
            continue
        if id(node) in network:
            narrow = node.op in QUANTIZING or any(tensor.name in pixels for tensor in floats)
        else:
            follows = bool(floats) and all(id(producer(tensor)) in half for tensor in floats)
            mixes = node.op == "Concat" and len(floats) < len(node.inputs)
            narrow = follows and not mixes and (node.op in _MOVES or _activates(node))
        if narrow:
            half.add(id(node))
    return half


def _activates(node: Node) -> bool:
    """Whether a node is a convolution's activation, or half of its SiLU."""
    if node.op == "Mul":
        return any((gate := producer(t, "Sigmoid")) and gate.inputs[0] in node.inputs for t in node.inputs)
    if node.op == "Sigmoid":
        return all(reader.op == "Mul" and node.inputs[0] in reader.inputs for reader in node.outputs[0].outputs)
    return node.op in _ACTIVATIONS and producer(node.inputs[0], "Conv") is not None
