"""Constant folding and the removal of what exporters leave behind."""

import onnx

from pipeline.errors import require

# Versions of onnxsim without a pass ignore its name.
_SKIPPED_PASSES = (
    "fuse_attention",  # this and the next write operators that only ONNX Runtime has
    "fuse_gqa",
    "fuse_pad_into_pool",  # in older versions, a MaxPool then ignores a border of zeros
)


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equivalent model whose constants are initializers. Dynamic dimensions stay dynamic."""
    onnxsim = require("onnxsim", "export")
    simpler: onnx.ModelProto = onnxsim.simplify(model, skipped_optimizers=list(_SKIPPED_PASSES))[0]
    graph = simpler.graph
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    return simpler
