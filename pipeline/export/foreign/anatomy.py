"""The parts of a foreign graph: the learned body, the arithmetic after it, and the selection of boxes at its end."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pipeline.export.check import probe_pictures
from pipeline.export.foreign.source import Source
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer

PLUGINS = {"EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}
RESHAPING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_SELECTING = {"NonMaxSuppression", "TopK", "NonZero", "ArgMax", *PLUGINS}
_LEARNED = {"Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"}


def constant(tensor: Tensor) -> np.ndarray | None:
    """The value of a weight, or of a constant that an exporter wrote as a node."""
    while node := producer(tensor):
        if node.op == "Constant" and isinstance(node.attrs.get("value"), gs.Constant):
            return np.asarray(node.attrs["value"].values)
        if node.op not in ("Identity", "Cast"):
            return None
        tensor = node.inputs[0]
    return np.asarray(tensor.values) if isinstance(tensor, gs.Constant) else None


def _nodes(graph: Graph) -> Iterator[Node]:
    """In order, each after those of its subgraphs."""
    for node in graph.nodes:
        yield from _inner(node)
        yield node


def _inner(node: Node) -> list[Node]:
    return [inner for value in node.attrs.values() if isinstance(value, gs.Graph) for inner in _nodes(value)]


def _reads(node: Node) -> list[Tensor]:
    return [tensor for part in (node, *_inner(node)) for tensor in part.inputs]


class Anatomy:
    """Shapes come from a run of the graph, so they are known whatever shape inference makes of it."""

    def __init__(self, source: Source) -> None:
        self.source, self.graph = source, gs.import_onnx(source.model).toposort()
        self.nodes = list(_nodes(self.graph))
        self.tensors = self.graph.tensors()

        self.live = {source.input}  # the tensors whose values depend on the pixels
        for node in self.nodes:
            if node.op not in ("Shape", "Size") and any(tensor.name in self.live for tensor in _reads(node)):
                self.live.update(tensor.name for tensor in node.outputs if tensor.name)
        self.learned = [node for node in self.graph.nodes if self._is_learned(node)]
        if not self.learned:
            raise source.no_detector("has no learned layer")
        self.stem = self.ancestors(self.learned[0].inputs[:1])  # what it does to its input itself
        self.body = {
            tensor.name for node in self.ancestors(node.outputs[0] for node in self.learned) for tensor in node.outputs
        }

        self.selected: set[str] = set()  # the tensors that depend on a choice among the predictions
        for node in self.graph.nodes:
            parts = [node, *_inner(node)]
            chooses = any(part.op in _SELECTING and part.outputs[0].name in self.live - self.body for part in parts)
            if chooses or any(tensor.name in self.selected for tensor in _reads(node)):
                self.selected.update(tensor.name for part in parts for tensor in part.outputs if tensor.name)
        self._shapes = self._measure()

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Empty for what is selected or does not depend on the pixels."""
        return self._shapes.get(tensor.name, ())

    def sides(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape without the batch and without axes of length one."""
        shape = self.shape(tensor)
        return tuple(side for side in shape[shape[:1] == (self.source.batch,) :] if side != 1)

    def count(self, tensor: Tensor) -> int:
        """The numbers for each image."""
        return math.prod(self.shape(tensor)) // self.source.batch

    def ancestors(self, tensors: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda _: False) -> list[Node]:
        """The nodes through which pixels reach these tensors, nearest first, back to where `stop` says."""
        queue, seen = list(tensors), {}
        for tensor in queue:
            node = producer(tensor)
            if node and tensor.name in self.live and not stop(tensor) and id(node) not in seen:
                seen[id(node)] = node
                queue += _reads(node)
        return list(seen.values())

    def decoding(self, tensor: Tensor) -> list[Node]:
        """The nodes between the body and this tensor, nearest first."""
        return self.ancestors([tensor], lambda earlier: earlier.name in self.body)

    def values(self, tensors: list[Tensor], planes: np.ndarray) -> list[np.ndarray]:
        return self.source.run(self.source.cut([tensor.name for tensor in tensors]), planes)

    def _is_learned(self, node: Node) -> bool:
        if node.op not in _LEARNED or node.outputs[0].name not in self.live:
            return False
        weight = constant(node.inputs[1])  # a 4x4 matrix only turns centres and sizes into corners
        return not (node.op == "MatMul" and weight is not None and weight.shape == (4, 4))

    def _measure(self) -> dict[str, tuple[int, ...]]:
        lists = ("SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase", "Loop")
        wanted = self.live - self.selected
        names = [t.name for node in self.graph.nodes if node.op not in lists for t in node.outputs if t.name in wanted]
        graph = self.source.cut(names)
        ops = Ops(graph)
        graph.outputs = [ops("Shape", tensor) for tensor in graph.outputs]
        for tensor in graph.outputs:
            tensor.dtype = np.int64
        shapes = self.source.run(graph, probe_pictures(self.source.batch, *self.source.size))
        return {name: tuple(shape.tolist()) for name, shape in zip(names, shapes, strict=True)}
