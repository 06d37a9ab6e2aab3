"""Converting a graph to FP32, and to the operator set that every supported TensorRT reads."""

import logging

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pipeline.errors import PipelineError
from pipeline.graph.onnxfile import nested_graphs
from pipeline.graph.ops import OPSET, Node, Ops, standard_opset, to_graph, to_model
from pipeline.graph.patterns import constant_value

log = logging.getLogger("pipeline")


def widen_to_fp32(model: onnx.ModelProto) -> None:
    """Turn FP16 into FP32, in place, and drop the inner shapes, which are often stale.

    That loses nothing, since the build chooses the precision.
    """
    for graph in nested_graphs(model.graph):
        del graph.value_info[:]
        for tensor in graph.initializer:
            _widen_constant(tensor)
        for node in graph.node:
            for attribute in node.attribute:
                _widen_constant(attribute.t)
                if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                    attribute.i = TensorProto.FLOAT
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def _widen_constant(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT16:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def raise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert a model of an older opset to ours."""
    current = standard_opset(model).version
    if current >= OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise PipelineError(f"cannot convert opset {current} ({error}). Export with opset {OPSET}.") from error


def lower_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert a simplified model of a newer opset to ours, or warn and return it as it is.

    ONNX's own converter lacks most steps down.
    """
    current = standard_opset(model).version
    if current <= OPSET:
        return model
    graph = to_graph(model)
    ops = Ops(graph)
    for node in graph.nodes:
        if not node.domain and onnx.defs.has(node.op, OPSET):
            _lower_arguments(ops, node)
            _drop_newer_attributes(node, current)
    lowered = to_model(graph)
    standard_opset(lowered).version = OPSET
    try:
        onnx.checker.check_model(lowered)
    except onnx.checker.ValidationError as error:
        cause = str(error).splitlines()[0]
        log.warning("warning: the graph stays at opset %d, which TensorRT 8 may not read (%s)", current, cause)
        return model
    return lowered


def _lower_arguments(ops: Ops, node: Node) -> None:
    """Write the arguments whose form has changed since our opset in their old form."""
    if node.op.startswith("Reduce") and len(node.inputs) == 2:
        axes = constant_value(node.inputs[1])
        takes_attribute = "axes" in onnx.defs.get_schema(node.op, OPSET).attributes
        if takes_attribute and axes is not None and axes.size:
            node.attrs["axes"] = axes.tolist()
            node.inputs.pop()
    elif node.op == "Split" and "num_outputs" in node.attrs:
        axis = node.attrs.get("axis", 0)
        if all(part.shape and isinstance(part.shape[axis], int) for part in node.outputs):
            del node.attrs["num_outputs"]
            node.inputs = [node.inputs[0], ops.constant([part.shape[axis] for part in node.outputs])]
    elif node.op == "GridSample" and node.attrs.get("mode") in ("linear", "cubic"):
        node.attrs["mode"] = "bi" + node.attrs["mode"]


def _drop_newer_attributes(node: Node, current: int) -> None:
    """Remove the attributes that our opset lacks, where they only state the default."""
    known = onnx.defs.get_schema(node.op, OPSET).attributes
    for name, attribute in onnx.defs.get_schema(node.op, current).attributes.items():
        if name in known or name not in node.attrs:
            continue
        value = node.attrs[name]
        default = attribute.default_value
        if value in (default.s.decode(), default.i) or (name == "dilations" and set(value) == {1}):
            del node.attrs[name]
