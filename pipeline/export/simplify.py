"""Constant folding and the removal of what exporters leave behind."""

import onnx

from pipeline.errors import require


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equivalent model whose constants are initializers. Dynamic dimensions stay dynamic."""
    simpler: onnx.ModelProto = require("onnxsim", "export").simplify(model)[0]
    for node in [n for n in simpler.graph.node if n.op_type == "Constant" and n.attribute[0].name == "value"]:
        simpler.graph.initializer.append(node.attribute[0].t)
        simpler.graph.initializer[-1].name = node.output[0]
        simpler.graph.node.remove(node)
    return simpler
