"""A little on top of onnx-graphsurgeon, for everything that edits graphs."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

OPSET = 17  # the newest that TensorRT 8.6 reads
IR_VERSION = 9
CONVOLUTIONS = {"Conv", "ConvTranspose"}
QUANTIZING = {"QuantizeLinear", "DequantizeLinear"}

Graph = Any
Node = Any
Tensor = Any


class Ops:
    """Appends nodes to a graph: `ops("Add", x, 1.0)`.

    Python floats become FP32 constants and Python integers INT64 ones; arrays keep their type.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._taken = {*graph.tensors(), *(node.name for node in graph.nodes)}
        self._count = 0

    def __call__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Tensor:
        """The node's output, or the list of them if there are several."""
        results = [gs.Variable(self.name(op)) for _ in range(outputs)]
        arguments = [value if isinstance(value, gs.Tensor) else self.constant(value) for value in inputs]
        self.graph.nodes.append(gs.Node(op, self.name(op), attributes, arguments, results))
        return results[0] if outputs == 1 else results

    def name(self, stem: str) -> str:
        """A name that nothing in the graph has."""
        while (name := f"{stem}.{self._count}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name

    def constant(self, value: Any) -> Tensor:
        array = np.array(value, order="C")
        return gs.Constant(self.name("constant"), array.astype(np.float32) if array.dtype == np.float64 else array)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return self("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def slice(self, tensor: Tensor, start: int, stop: int, axis: int = -1) -> Tensor:
        return self("Slice", tensor, [start], [stop], [axis])

    def concat(self, tensors: list[Tensor], axis: int = -1) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self("Concat", *tensors, axis=axis)

    def reduce(self, op: str, tensor: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        """ReduceMax, ReduceSum and their kin, whose axes moved from an attribute to an input between opsets."""
        if op == "ReduceSum" or self.graph.opset >= 18:
            return self(op, tensor, [axis], keepdims=int(keepdims))
        return self(op, tensor, axes=[axis], keepdims=int(keepdims))

    def corners(self, centre: Tensor, size: Tensor) -> Tensor:
        """Centres and sizes [...,2] as x1, y1, x2, y2 [...,4]."""
        half = self("Mul", size, 0.5)
        return self.concat([self("Sub", centre, half), self("Add", centre, half)])


def standard_opset(model: onnx.ModelProto) -> onnx.OperatorSetIdProto:
    return next(entry for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def to_graph(model: onnx.ModelProto) -> Graph:
    """An editable graph whose tensors have their types and shapes, as far as those can be inferred."""
    return gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True))


def to_model(graph: Graph) -> onnx.ModelProto:
    """The graph without dead nodes, in order, and without inner shapes, which edits may have outdated."""
    model: onnx.ModelProto = gs.export_onnx(graph.cleanup().toposort())
    del model.graph.value_info[:]
    model.ir_version = max(IR_VERSION, onnx.helper.find_min_ir_version_for(list(model.opset_import), True))
    return model


def producer(tensor: Tensor, op: str | None = None) -> Node | None:
    """The node that makes `tensor`, if there is one and it is an `op`."""
    return next((node for node in tensor.inputs if op in (None, node.op)), None)


def replace(old: Tensor, new: Tensor) -> None:
    """Make every node that reads `old` read `new`."""
    for node in list(old.outputs):
        node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def geometry(conv: Node) -> tuple[list[int], list[int], list[int], list[int]]:
    """A 2D convolution's kernel, strides, pads and dilations."""
    defaults = {"strides": [1, 1], "pads": [0, 0, 0, 0], "dilations": [1, 1]}
    strides, pads, dilations = (list(conv.attrs.get(name, value)) for name, value in defaults.items())
    return list(conv.inputs[1].shape[2:]), strides, pads, dilations


def activated_convolution(tensor: Tensor) -> Node | None:
    """The convolution that gives `tensor`, directly or through SiLU or a one-node activation."""
    node = producer(tensor)
    if node and node.op in ("Relu", "LeakyRelu", "HardSwish"):
        return producer(node.inputs[0], "Conv")
    if node and node.op == "Mul":
        for value, gate in (node.inputs, node.inputs[::-1]):
            if (sigmoid := producer(gate, "Sigmoid")) and sigmoid.inputs[0] is value:
                return producer(value, "Conv")
    return producer(tensor, "Conv")


def between_convolutions(graph: Graph) -> Callable[[str], str]:
    """The convolutions cut a graph into regions. A function that names the region of each float tensor."""

    def floats(tensors: Iterable[Tensor]) -> list[str]:
        variables = (tensor for tensor in tensors if isinstance(tensor, gs.Variable) and tensor.name)
        return [tensor.name for tensor in variables if tensor.dtype is None or tensor.dtype == np.float32]

    return components(floats((*node.inputs, *node.outputs)) for node in graph.nodes if node.op not in CONVOLUTIONS)


def components(links: Iterable[list[str]]) -> Callable[[str], str]:
    """A function that gives the same name for all names that are linked, directly or not."""
    parent: dict[str, str] = {}

    def root(name: str) -> str:
        while (above := parent.get(name, name)) != name:
            name = above
        return name

    for names in links:
        for name in names[1:]:
            parent[root(name)] = root(names[0])
    return root
