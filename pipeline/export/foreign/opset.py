"""Bringing a graph to the operator set that every supported TensorRT reads."""

import logging

import onnx

from pipeline.errors import PipelineError
from pipeline.export.foreign.anatomy import constant
from pipeline.graph.ops import OPSET, Node, Ops, standard_opset, to_graph, to_model

log = logging.getLogger("pipeline")


def raised(model: onnx.ModelProto) -> onnx.ModelProto:
    current = standard_opset(model).version
    if current >= OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise PipelineError(f"cannot convert opset {current} ({error}). Export with opset {OPSET}.") from error


def lowered(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's own converter lacks most steps down. Needs a simplified model, and returns it as it is if it cannot."""
    current = standard_opset(model).version
    if current <= OPSET:
        return model
    graph = to_graph(model)
    ops = Ops(graph)
    for node in graph.nodes:
        if not node.domain and onnx.defs.has(node.op, OPSET):
            _lower(ops, node, current)
    result = to_model(graph)
    standard_opset(result).version = OPSET
    try:
        onnx.checker.check_model(result)
    except onnx.checker.ValidationError as error:
        cause = str(error).splitlines()[0]
        log.warning("warning: the graph stays at opset %d, which TensorRT 8 may not read (%s)", current, cause)
        return model
    return result


def _lower(ops: Ops, node: Node, current: int) -> None:
    attrs, known = node.attrs, onnx.defs.get_schema(node.op, OPSET).attributes
    if node.op.startswith("Reduce") and "axes" in known and len(node.inputs) == 2:
        if (axes := constant(node.inputs[1])) is not None and axes.size:
            attrs["axes"] = axes.tolist()
            node.inputs.pop()
    elif node.op == "Split" and "num_outputs" in attrs:
        sizes = [output.shape[attrs.get("axis", 0)] if output.shape else None for output in node.outputs]
        if all(isinstance(size, int) for size in sizes):
            del attrs["num_outputs"]
            node.inputs = [node.inputs[0], ops.constant(sizes)]
    elif node.op == "GridSample" and attrs.get("mode") in ("linear", "cubic"):
        attrs["mode"] = "bi" + attrs["mode"]
    for name, attribute in onnx.defs.get_schema(node.op, current).attributes.items():
        if name in attrs and name not in known:
            default = attribute.default_value
            if attrs[name] in (default.s.decode(), default.i) or (name == "dilations" and set(attrs[name]) == {1}):
                del attrs[name]
