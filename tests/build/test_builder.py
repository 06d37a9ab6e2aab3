"""Strongly typed builds with TensorRT-RTX, whose parser and builder are TensorRT 11's and need no GPU."""

import onnx
import pytest

from pipeline import Detector, PipelineError, onnxfile
from pipeline.build.builder import Settings, prepare
from pipeline.build.engine_file import usable_tail
from pipeline.build.int8 import Options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.precision import exact_tensors, to_half
from pipeline.export.tails import attach_tail
from pipeline.runtime import trt
from pipeline.shapes import profile_for
from tests.support import data, photos, reference, share_found


def candidates(path):
    model, spec = onnxfile.load(path)
    return onnxfile.detach_tail(model, spec), spec


def build(api, model, spec, precision):
    builder, (network, _parser), config = prepare(model, spec, profile_for(model, spec, 8, {}), Settings(precision, 0))
    config.num_compute_capabilities = 1
    config.set_compute_capability(api.ComputeCapability.SM89, 0)
    assert builder.build_serialized_network(network, config), trt.complaint()
    ports = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
    assert {port.dtype for port in ports} <= {api.float32, api.int32}
    return [(layer.type.name, layer.get_output(0).dtype.name) for layer in network]


@pytest.mark.parametrize(
    "recipe",
    [
        ["yolov8n.pt"],
        ["yolov8n.pt", "--aspect"],
        ["yolov8n-seg.pt"],
        ["yolo11n-pose.pt"],
        ["yolov5n.pt"],
        ["yolox_nano.onnx"],
    ],
    ids=" ".join,
)
def test_fp16_graphs_build_strongly_typed(exported, use_tensorrt, recipe):
    api, (model, spec) = use_tensorrt("tensorrt_rtx"), candidates(exported(*recipe))
    spec = usable_tail(spec)
    assert spec.tail == "runtime"  # this TensorRT has no plugins
    assert {dtype for kind, dtype in build(api, model, spec, "fp16") if kind == "CONVOLUTION"} == {"HALF"}


def test_fp32_graphs_build_strongly_typed(exported, use_tensorrt):
    api, (model, spec) = use_tensorrt("tensorrt_rtx"), candidates(exported("yolov8n.pt"))
    assert "HALF" not in {dtype for _, dtype in build(api, model, usable_tail(spec), "fp32")}


def test_int8_graphs_build_strongly_typed(exported, use_tensorrt):
    api, (model, spec) = use_tensorrt("tensorrt_rtx"), candidates(exported("yolov8n.pt", "--imgsz", "256x320"))
    layers = build(
        api, quantize(model, spec, Options(data("coco-calib"), "max", 16, 0, guard=False)), usable_tail(spec), "int8"
    )
    assert layers.count(("QUANTIZE", "INT8")) > 50 and ("DEQUANTIZE", "FLOAT") not in layers


def test_an_operator_that_tensorrt_lacks_is_named(exported, use_tensorrt):
    use_tensorrt("tensorrt_rtx")
    model, spec = candidates(exported("yolov8n.pt"))
    with pytest.raises(PipelineError, match=r"EfficientNMS_TRT.*--plugin"):
        prepare(model, spec, {}, Settings())


def test_the_fp16_graph_finds_the_reference_with_boxes_in_fp32(exported, tmp_path):
    model, spec = candidates(exported("yolov8n.pt"))
    half = to_half(model)
    onnx.checker.check_model(half, full_check=True)
    onnxfile.save(attach_tail(half, spec), spec, tmp_path / "half.onnx")
    with Detector(tmp_path / "half.onnx") as detector:
        results = list(detector.stream(photos(3)))
    assert share_found(results, reference("yolov8n")[:3], 0.98) == 1
    left = results[0].xyxy[:, 0]
    assert (left[left > 512] % 0.5).any()


def test_a_weakly_typed_build_pins_the_arithmetic_after_the_last_convolutions(exported):
    model, _ = candidates(exported("yolov8n.pt"))
    exact = exact_tensors(model)
    pinned = {node.op_type for node in model.graph.node if exact.intersection(node.output)}
    assert "cand_boxes" in exact and {"Softmax", "Sigmoid", "Add"} <= pinned and not pinned & {"Conv", "TopK", "Resize"}
