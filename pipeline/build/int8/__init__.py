"""INT8 by explicit quantisation: Q/DQ nodes placed for TensorRT's fusions, calibrated and checked on the CPU."""

from typing import TYPE_CHECKING

from pipeline.build.int8.options import Options

if TYPE_CHECKING:
    import onnx

    from pipeline.spec import Spec

__all__ = ["Options", "quantize"]


def quantize(model: "onnx.ModelProto", spec: "Spec", options: Options) -> "onnx.ModelProto":
    """See `quantizer.quantize`. It is imported late, so that `build --help` can read `Options` at no cost."""
    from pipeline.build.int8 import quantizer

    return quantizer.quantize(model, spec, options)
