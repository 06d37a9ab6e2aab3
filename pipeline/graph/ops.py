"""Building and editing graphs, on top of onnx-graphsurgeon."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

OPSET = 17  # the newest that TensorRT 8.6 reads
IR_VERSION = 9
STANDARD_DOMAINS = ("", "ai.onnx")

Graph = Any
Node = Any
Tensor = Any


class Ops:
    """Appends nodes to a graph: `ops("Add", x, 1.0)`.

    An input that is no tensor becomes a constant, as `constant` describes. Nodes and tensors are named in the order in
    which they are made. TensorRT's timing caches and stored calibrations depend on those names.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._taken = {*graph.tensors(), *(node.name for node in graph.nodes)}
        self._count = 0

    def __call__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Tensor:
        """Append a node. Returns its output, or the list of them if it has several."""
        results = [gs.Variable(self.name(op)) for _ in range(outputs)]
        arguments = [self._as_tensor(value) for value in inputs]
        self.graph.nodes.append(gs.Node(op, self.name(op), attributes, arguments, results))
        if outputs == 1:
            return results[0]
        return results

    def _as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, gs.Tensor):
            return value
        return self.constant(value)

    def name(self, prefix: str) -> str:
        """Reserve a name that nothing in the graph has."""
        while f"{prefix}.{self._count}" in self._taken:
            self._count += 1
        name = f"{prefix}.{self._count}"
        self._taken.add(name)
        return name

    def constant(self, value: Any) -> Tensor:
        """A constant tensor. Python integers become INT64 and doubles FP32; NumPy's other types are kept."""
        array = np.array(value, order="C")
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        elif array.dtype.kind == "i" and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.int64)  # NumPy 1 makes INT32 of them on Windows
        return gs.Constant(self.name("constant"), array)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        """Convert a tensor to a NumPy type."""
        return self("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def slice(self, tensor: Tensor, start: int, stop: int, axis: int = -1) -> Tensor:
        """Take `start:stop` along one axis."""
        return self("Slice", tensor, [start], [stop], [axis])

    def concat(self, tensors: list[Tensor], axis: int = -1) -> Tensor:
        """Join tensors. A single one is returned as it is."""
        if len(tensors) == 1:
            return tensors[0]
        return self("Concat", *tensors, axis=axis)

    def reduce(self, op: str, tensor: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        """Apply ReduceMax, ReduceSum or the like, whose axes moved from an attribute to an input between opsets."""
        if op == "ReduceSum" or self.graph.opset >= 18:
            return self(op, tensor, [axis], keepdims=int(keepdims))
        return self(op, tensor, axes=[axis], keepdims=int(keepdims))

    def corners(self, centre: Tensor, size: Tensor) -> Tensor:
        """Turn centres and sizes [...,2] into x1, y1, x2, y2 [...,4]."""
        half = self("Mul", size, 0.5)
        return self.concat([self("Sub", centre, half), self("Add", centre, half)])


def standard_opset(model: onnx.ModelProto) -> onnx.OperatorSetIdProto:
    """The model's entry for ONNX's own operators."""
    return next(entry for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)


def to_graph(model: onnx.ModelProto) -> Graph:
    """An editable graph whose tensors have their types and shapes, as far as those can be inferred."""
    return gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True))


def to_model(graph: Graph) -> onnx.ModelProto:
    """The graph as a model: sorted, without dead nodes, and without inner shapes, which edits may have outdated."""
    model: onnx.ModelProto = gs.export_onnx(graph.cleanup().toposort())
    del model.graph.value_info[:]
    needed = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(IR_VERSION, needed)
    return model


def producer(tensor: Tensor, op: str | None = None) -> Node | None:
    """The node that makes `tensor`. None if there is none, or if `op` is given and it is another operator."""
    for node in tensor.inputs:
        if op is None or node.op == op:
            return node
    return None


def replace(old: Tensor, new: Tensor) -> None:
    """Make every node that reads `old` read `new`."""
    for node in list(old.outputs):
        node.inputs = [new if tensor is old else tensor for tensor in node.inputs]
