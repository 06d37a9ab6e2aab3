"""A foreign ONNX file as it is: its image input, its metadata, and any of its tensors on ONNX Runtime."""

import ast
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pipeline.errors import PipelineError, command
from pipeline.export.foreign.options import Options
from pipeline.export.sizes import DEFAULT_SIZE, Size, aligned, show_size
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import Graph, gs, to_model

log = logging.getLogger("pipeline")


class Source:
    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        self.model = onnxfile.load(path)[0]
        self.metadata = onnxfile.metadata(self.model)
        _widen(self.model.graph)
        graph = self.model.graph
        weights = {weight.name for weight in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        images = [value for value in inputs if len(_shape(value)) == 4]
        if len(images) != 1:
            listed = ", ".join(f"{value.name} {_shape(value)}" for value in inputs)
            raise self.no_detector(f"takes {listed or 'no input'}, not one batch of images")
        self.input, shape = images[0].name, _shape(images[0])
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(images[0].type.tensor_type.elem_type)
        self.whole = self.dtype.kind != "f"  # it takes whole levels
        # TensorRT has no bytes inside a network, so they stay only where an operator needs them.
        if self.whole and _only_cast(graph, self.input):
            images[0].type.tensor_type.elem_type, self.dtype = TensorProto.FLOAT, np.dtype(np.float32)
        self.nhwc = self._is_nhwc(shape, options.layout)
        sides = shape[1:3] if self.nhwc else shape[2:]
        self.size, self.free_size = self._size(sides, options.size), not all(sides)
        self.dynamic, self.batch = shape[0] is None, shape[0] or 1

        # A pair of numbers per image takes the boxes back to the photo's size. That is the runtime's job.
        others = [value for value in inputs if value is not images[0]]
        self.rescales = len(others) == 1 and _shape(others[0])[1:] == [2]
        if self.rescales:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(others[0].type.tensor_type.elem_type)
            graph.initializer.append(numpy_helper.from_array(np.ones((self.batch, 2), dtype), others.pop().name))
        kept = [images[0], *others]
        del graph.input[:]
        graph.input.extend(kept)

    def no_detector(self, what: str) -> PipelineError:
        return PipelineError(
            f"{self.path} {what}, so it is no detector that export can adopt. To build an engine from it as it is: "
            + command("build", self.path)
        )

    def note(self, key: str) -> Any:
        """A metadata value, which YOLO exporters write as a Python literal; None if it is absent or something else."""
        try:
            return ast.literal_eval(self.metadata.get(key, "None"))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            return None

    def cut(self, names: Sequence[str]) -> Graph:
        """The part of the graph that computes these tensors, with a fixed input shape."""
        graph = gs.import_onnx(self.model)
        tensors = graph.tensors()
        graph.outputs = [tensors[name] for name in names]
        for output in graph.outputs:
            output.dtype, output.shape = np.float32, None
        graph.cleanup(remove_unused_graph_inputs=True)
        if others := [tensor.name for tensor in graph.inputs if tensor.name != self.input]:
            raise PipelineError(f"{self.path} needs {', '.join(others)} besides the image. Export it without that.")
        graph.inputs[0].shape = [self.batch, *self.size, 3] if self.nhwc else [self.batch, 3, *self.size]
        domains = {node.domain or "" for node in graph.nodes} | {"", "ai.onnx"}
        graph.import_domains = [entry for entry in self.model.opset_import if entry.domain in domains]
        return graph

    def feed(self, planes: np.ndarray) -> dict[str, np.ndarray]:
        """[B,3,H,W] in the file's own units, laid out and typed for its input."""
        array = planes.transpose(0, 2, 3, 1) if self.nhwc else planes
        return {self.input: np.ascontiguousarray(array if self.dtype.kind == "f" else array.round(), self.dtype)}

    def run(self, graph: Graph, planes: np.ndarray, also: Sequence[str] = ()) -> list[np.ndarray]:
        """The outputs of a part of the graph, and then the tensors named in `also`."""
        model = to_model(graph)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in also)
        try:
            return list(open_session(model).run(None, self.feed(planes)))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            fix = "Give the size it was trained at with --imgsz." if self.free_size else "Export it again."
            raise PipelineError(
                f"{self.path} does not run on ONNX Runtime at size {show_size(self.size)} "
                f"({error.__cause__ or error}). {fix}"
            ) from error

    def _is_nhwc(self, shape: list[int | None], layout: str | None) -> bool:
        axes = {"nchw": shape[1], "nhwc": shape[3]}
        fitting = [name for name in axes if axes[name] == 3] or [name for name in axes if axes[name] is None]
        if not fitting:
            raise PipelineError(f"{self.path} takes {shape}, but only models with three colour channels are supported")
        if layout and layout not in fitting:
            raise PipelineError(f"--layout {layout} does not fit the input of {self.path}, {shape}. Leave it out.")
        if not layout and len(fitting) > 1:
            raise PipelineError(f"the input of {self.path}, {shape}, may be NCHW or NHWC. Say which with --layout.")
        return (layout or fitting[0]) == "nhwc"

    def _size(self, sides: list[int | None], asked: Size | None) -> Size:
        noted, stride = self.note("imgsz"), self.note("stride")
        if not (isinstance(noted, list) and len(noted) == 2 and all(isinstance(side, int) for side in noted)):
            noted = None
        wanted = asked or noted or DEFAULT_SIZE
        size = sides[0] or wanted[0], sides[1] or wanted[1]
        if asked and size != asked:
            raise PipelineError(
                f"{self.path} has its size, {show_size(size)}, built in. Leave out --imgsz, or export it again."
            )
        if all(sides):
            return size
        if not (asked or noted):
            log.info("%s takes any size: using %s (change it with --imgsz)", self.path.name, show_size(size))
        return aligned(size, stride) if isinstance(stride, int) and stride > 0 else size


def _shape(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def _only_cast(graph: onnx.GraphProto, name: str) -> bool:
    moving = ("Identity", "Transpose", "Gather", "Slice")
    return all(
        node.op_type in ("Cast", "Shape") or (node.op_type in moving and _only_cast(graph, node.output[0]))
        for node in graph.node
        if name in node.input
    )


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _widen(outer: onnx.GraphProto) -> None:
    """FP16 becomes FP32, which loses nothing: `build` chooses the precision. Inner shapes, often stale, are dropped."""
    for graph in _graphs(outer):
        del graph.value_info[:]
        attributes = [(node.op_type, attribute) for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for _, attribute in attributes)):
            if tensor.data_type == TensorProto.FLOAT16:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        for op, attribute in attributes:
            if (op, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
                attribute.i = TensorProto.FLOAT
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
