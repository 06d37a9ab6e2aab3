"""Cutting a network into small parts whose kernels can be timed apart.

TensorRT files a timing under the layer's settings and the layout of its tensors. So a part holds a convolution with all
that TensorRT may fuse with it, and with the nodes that decide where its input and output lie in memory.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import onnx

from pipeline.build.forms import FormedGraph
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer, to_graph, to_model
from pipeline.graph.patterns import CONVOLUTIONS, QUANTIZING, SIMPLE_ACTIVATIONS, connected_components
from pipeline.graph.shapes import Profile, ShapeRange

_TIMED = {*CONVOLUTIONS, "MaxPool"}
_FUSED_AFTER = {*SIMPLE_ACTIVATIONS, "Add", "Clip", "HardSigmoid", "Mul", "Sigmoid"}
_PLACING_INPUTS = {*QUANTIZING, "Slice", "Split"}
_PLACING_OUTPUTS = {*QUANTIZING, "Concat"}


class Part(NamedTuple):
    """A graph of its own, cut from a larger one."""

    graph: FormedGraph
    profile: Profile
    layers: int  # convolutions and poolings
    fingerprint: str  # the same for parts that differ only in their names and weights


class _Cut(NamedTuple):
    """Some nodes of a graph, in its order, and the tensors that link them to the rest."""

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]


def cut_into_parts(formed: FormedGraph, profile: Profile) -> list[Part]:
    """The distinct parts of a graph, the largest first. Those whose inputs' shapes are not known are left out."""
    graph = to_graph(formed.model)
    ranges = _shape_ranges(formed.model, profile)
    parts = {}
    for group in _fused_groups(graph):
        cut = _cut_out(graph, group)
        if not all(tensor.name in ranges for tensor in cut.inputs):
            continue
        part_profile = {tensor.name: ranges[tensor.name] for tensor in cut.inputs}
        fingerprint = _fingerprint(cut, part_profile, formed)
        if fingerprint not in parts:
            model = _as_model(cut, part_profile, graph.opset)
            layers = sum(node.op in _TIMED for node in group)
            parts[fingerprint] = Part(formed._replace(model=model), part_profile, layers, fingerprint)
    return sorted(parts.values(), key=lambda part: -part.layers)


def _shape_ranges(model: onnx.ModelProto, profile: Profile) -> Profile:
    """The range of each float tensor whose shape follows from those of the inputs."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    del fixed.graph.value_info[:]
    shapes = defaultdict(list)
    for point in ShapeRange._fields:
        for value in fixed.graph.input:
            if value.name in profile:
                lengths = getattr(profile[value.name], point)
                for dimension, length in zip(value.type.tensor_type.shape.dim, lengths, strict=True):
                    dimension.dim_value = length
        for name, tensor in to_graph(fixed).tensors().items():
            is_float = tensor.dtype in (np.float16, np.float32)
            if is_float and tensor.shape and all(isinstance(length, int) and length > 0 for length in tensor.shape):
                shapes[name].append(tuple(tensor.shape))
    return {name: ShapeRange(*found) for name, found in shapes.items() if len(found) == len(ShapeRange._fields)}


def _fused_groups(graph: Graph) -> list[list[Node]]:
    """Sort the layers, and the arithmetic after them, into groups within which TensorRT may fuse."""
    members: dict[str, Node] = {}  # by the name of their output
    order: dict[str, int] = {}
    links = []
    for node in graph.nodes:
        name = node.outputs[0].name
        sources = [source for tensor in node.inputs if (source := _before_quantizing(tensor).name) in members]
        if node.op in _TIMED:
            kernel = node.inputs[1].shape[2:] if node.op in CONVOLUTIONS and node.inputs[1].shape else None
            siblings = f"{node.op} of {_before_quantizing(node.inputs[0]).name}: {kernel} {sorted(node.attrs.items())}"
            links.append([name, siblings])
        elif node.op in _FUSED_AFTER and sources:
            convolutions = [source for source in sources if members[source].op in CONVOLUTIONS]
            links.append([name, *(convolutions or [max(sources, key=order.__getitem__)])])
        else:
            continue
        members[name] = node
        order[name] = len(order)

    group_of = connected_components(links)
    groups = defaultdict(list)
    for name, node in members.items():
        groups[group_of(name)].append(node)
    return list(groups.values())


def _before_quantizing(tensor: Tensor) -> Tensor:
    while (node := producer(tensor)) is not None and node.op in QUANTIZING:
        tensor = node.inputs[0]
    return tensor


def _cut_out(graph: Graph, group: list[Node]) -> _Cut:
    """A group with the nodes that place its outputs and its inputs."""

    def readers(node: Node) -> Iterable[Node]:
        return (reader for tensor in node.outputs for reader in tensor.outputs if reader.op in _PLACING_OUTPUTS)

    def makers(node: Node) -> Iterable[Node]:
        return (maker for tensor in node.inputs for maker in tensor.inputs if maker.op in _PLACING_INPUTS)

    def is_needed_outside(tensor: Tensor) -> bool:
        return not tensor.outputs or any(id(reader) not in chosen for reader in tensor.outputs)

    with_readers = _reached(group, readers)
    chosen = {id(node) for node in _reached(with_readers, makers)}
    nodes = [node for node in graph.nodes if id(node) in chosen]
    made = {tensor.name for node in nodes for tensor in node.outputs}
    read = {tensor.name: tensor for node in nodes for tensor in node.inputs if isinstance(tensor, gs.Variable)}
    inputs = [tensor for name, tensor in read.items() if name and name not in made]
    outputs = [tensor for node in with_readers for tensor in node.outputs if is_needed_outside(tensor)]
    return _Cut(nodes, inputs, outputs)


def _reached(start: list[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    reached = {id(node): node for node in start}
    pending = list(start)
    while pending:
        for node in neighbours(pending.pop()):
            if id(node) not in reached:
                reached[id(node)] = node
                pending.append(node)
    return list(reached.values())


def _as_model(cut: _Cut, profile: Profile, opset: int) -> onnx.ModelProto:
    copies = {}
    for tensor in cut.inputs:
        sizes = zip(*profile[tensor.name], strict=True)
        # Axes of one name are known to be equal, as they are in the whole graph.
        shape = [most if least == most else f"{axis}:{least}:{most}" for axis, (least, _, most) in enumerate(sizes)]
        copies[tensor.name] = gs.Variable(tensor.name, tensor.dtype, shape)
    part = gs.Graph(inputs=list(copies.values()), opset=opset)

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor.name not in copies:
            is_constant = isinstance(tensor, gs.Constant)
            copies[tensor.name] = gs.Constant(tensor.name, tensor.values) if is_constant else gs.Variable(tensor.name)
        return copies[tensor.name]

    for node in cut.nodes:
        part.nodes.append(node.copy(list(map(copy_of, node.inputs)), list(map(copy_of, node.outputs))))
    ops = Ops(part)
    for tensor in cut.outputs:
        # A graph's output has a fixed layout, which would change that of the tensor itself.
        output = ops.reduce("ReduceMax", copy_of(tensor), 1, keepdims=True)
        output.dtype = tensor.dtype or cut.inputs[0].dtype
        part.outputs.append(output)
    return to_model(part)


def _fingerprint(cut: _Cut, profile: Profile, formed: FormedGraph) -> str:
    numbers: dict[str, int] = {}

    def described(tensor: Tensor) -> object:
        if isinstance(tensor, gs.Constant):
            is_argument = tensor.values.dtype == np.int64  # such as a slice's bounds, and no weight
            return tensor.values.tolist() if is_argument else (tensor.values.shape, tensor.values.dtype.name)
        pins = [tensor.name in names for names in formed.pins or ()]
        return numbers.setdefault(tensor.name, len(numbers)), str(tensor.dtype), profile.get(tensor.name), pins

    lines: list[object] = [formed.weakly_typed, formed.allow_int8]
    for node in cut.nodes:
        lines.append((node.op, sorted(node.attrs.items()), *map(described, node.inputs), *map(described, node.outputs)))
    lines += map(described, cut.outputs)
    return hashlib.sha256(repr(lines).encode()).hexdigest()
