"""The parts of a foreign graph: the learned body, the decoding after it, and the selection of boxes at its end."""

import math
from collections import deque
from collections.abc import Container, Iterable

import numpy as np

from pipeline.export.foreign.file import ForeignFile
from pipeline.graph.ops import Node, Ops, Tensor, gs, producer
from pipeline.graph.patterns import CONVOLUTIONS, constant_value, input_dependent_names, tensors_read, with_nested_nodes

NMS_OPS = {"NonMaxSuppression", "EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}
RESHAPING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_SELECTING = {"TopK", "NonZero", "ArgMax", *NMS_OPS}
_LEARNED = {*CONVOLUTIONS, "ConvInteger", "QLinearConv", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"}
_MAY_YIELD_SEQUENCES = {"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase", "Loop"}


class Anatomy:
    """A foreign graph, divided into its parts.

    Shapes come from a run of the graph, so they are known whatever shape inference makes of it.

    Attributes:
        nodes: all nodes in order, those of subgraphs included.
        tensors: all tensors of the outer graph, by name.
        learned: the convolutions and matrix products.
        preprocessing: the nodes between the input and the first of those.
        from_pixels: the names of the tensors whose values depend on the pixels.
        body: of those, the ones up to the last learned layers.
        selected: the names of the tensors that depend on a choice among the predictions, such as NMS or top-k.
    """

    def __init__(self, file: ForeignFile) -> None:
        self.file = file
        self.graph = gs.import_onnx(file.model).toposort()
        self.nodes = [part for node in self.graph.nodes for part in with_nested_nodes(node)]
        self.tensors = self.graph.tensors()
        self.from_pixels = input_dependent_names(self.nodes, [file.input_name])

        self.learned = [node for node in self.graph.nodes if self._is_learned(node)]
        if not self.learned:
            raise file.no_detector("has no learned layer")
        self.preprocessing = self.ancestors([self.learned[0].inputs[0]])
        body_nodes = self.ancestors(node.outputs[0] for node in self.learned)
        self.body = {tensor.name for node in body_nodes for tensor in node.outputs}
        self.selected = self._find_selected()
        self._shapes = self._measure_shapes()

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """A tensor's shape. Empty if it is selected or does not depend on the pixels."""
        return self._shapes.get(tensor.name, ())

    def squeezed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape without the batch and without axes of length one."""
        shape = self.shape(tensor)
        if shape and shape[0] == self.file.batch:
            shape = shape[1:]
        return tuple(length for length in shape if length != 1)

    def size_per_image(self, tensor: Tensor) -> int:
        """How many numbers a tensor holds for each image."""
        return math.prod(self.shape(tensor)) // self.file.batch

    def selection_nodes(self) -> list[Node]:
        """The nodes that choose among the predictions, and all that follow them."""
        return [node for node in self.nodes if node.outputs[0].name in self.selected]

    def ancestors(self, tensors: Iterable[Tensor], stop_at: Container[str] = ()) -> list[Node]:
        """The nodes through which pixels reach `tensors`, nearest first, back to the tensors named in `stop_at`."""
        found: dict[int, Node] = {}
        queue = deque(tensors)
        while queue:
            tensor = queue.popleft()
            if tensor.name not in self.from_pixels or tensor.name in stop_at:
                continue
            node = producer(tensor)
            if node is not None and id(node) not in found:
                found[id(node)] = node
                queue.extend(tensors_read(node))
        return list(found.values())

    def decoding(self, tensor: Tensor) -> list[Node]:
        """The nodes between the body and a tensor, nearest first."""
        return self.ancestors([tensor], stop_at=self.body)

    def tables_behind(self, tensors: list[Tensor]) -> list[Tensor]:
        """The outputs of the 3D Concats after the body through which all of `tensors` has passed, last first."""
        if not tensors:
            return []
        tables = []
        for node in reversed(self.graph.nodes):
            table = node.outputs[0]
            if node.op != "Concat" or len(self.shape(table)) != 3 or table.name in self.body:
                continue
            bypassing = self.ancestors(tensors, stop_at={table.name})
            if not any(other.outputs[0].name in self.body for other in bypassing):
                tables.append(table)
        return tables

    def _is_learned(self, node: Node) -> bool:
        if node.op not in _LEARNED or node.outputs[0].name not in self.from_pixels:
            return False
        if node.op != "MatMul":
            return True
        weight = constant_value(node.inputs[1])
        return weight is None or weight.shape != (4, 4)  # a 4x4 matrix only turns centres and sizes into corners

    def _find_selected(self) -> set[str]:
        after_body = self.from_pixels - self.body
        selected: set[str] = set()
        for node in self.graph.nodes:
            parts = list(with_nested_nodes(node))
            selects = any(part.op in _SELECTING and part.outputs[0].name in after_body for part in parts)
            if selects or any(tensor.name in selected for tensor in tensors_read(node)):
                selected.update(tensor.name for part in parts for tensor in part.outputs if tensor.name)
        return selected

    def _measure_shapes(self) -> dict[str, tuple[int, ...]]:
        wanted = self.from_pixels - self.selected
        nodes = [node for node in self.graph.nodes if node.op not in _MAY_YIELD_SEQUENCES]
        names = [tensor.name for node in nodes for tensor in node.outputs if tensor.name in wanted]
        graph = self.file.extract(names)
        ops = Ops(graph)
        graph.outputs = [ops("Shape", tensor) for tensor in graph.outputs]
        for tensor in graph.outputs:
            tensor.dtype = np.int64
        shapes = self.file.run(graph, self.file.probe_batch())
        return {name: tuple(shape.tolist()) for name, shape in zip(names, shapes, strict=True)}


def last_operator(tensor: Tensor, skipping: Container[str]) -> str:
    """The operator that made a tensor, going back past those in `skipping`. Empty if no node made it."""
    node = producer(tensor)
    while node is not None and node.op in skipping:
        node = producer(node.inputs[0])
    return "" if node is None else str(node.op)
