"""Constant folding and the removal of what exporters leave behind."""

import onnx

from pipeline.errors import require


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equivalent model. Dynamic dimensions stay dynamic."""
    simpler: onnx.ModelProto = require("onnxsim", "export").simplify(model)[0]
    return simpler
