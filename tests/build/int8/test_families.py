"""Real networks: where the Q/DQ nodes go, and what comes out."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from pipeline import Detector
from pipeline.build.int8 import guard, images, qdq, statistics
from pipeline.build.int8.groups import find_groups
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.errors import PipelineError
from pipeline.graph import onnxfile
from pipeline.graph.ops import gs, producer, to_graph
from tests.build.simulation import with_wrong_rewrite
from tests.support import DEMO, SCENES, data, photos, reference, share_found

MOVES = ("Concat", "Split", "Slice", "MaxPool", "Resize")


def candidates_of(path):
    model, spec = onnxfile.load_detector(path)
    return onnxfile.detach_tail(model, spec), spec


def scales_met(tensor):
    """The scale at which each reader of a tensor's values takes them, or None for one that takes floats."""
    for node in tensor.outputs:
        if node.op in MOVES:
            yield from (scale for output in node.outputs for scale in scales_met(output))
        elif node.op != "Shape":
            yield float(node.inputs[1].values) if node.op == "QuantizeLinear" else None


@pytest.mark.parametrize(
    ("weights", "flags", "last", "attention"),
    [
        (DEMO, [], 2, 0),
        ("yolov8n", ["--imgsz", 256, "--aspect"], 6, 0),
        ("yolov8n-seg", ["--imgsz", 256], 10, 0),
        ("yolo11n-pose", ["--imgsz", 256], 9, 3),
        ("yolov5n.pt", [], 2, 0),
        ("yolov7-tiny-narrow.pt", [], 3, 0),
        ("yolox_nano.onnx", [], 9, 0),
    ],
)
def test_every_family_is_quantised_by_structure(exported, caplog, weights, flags, last, attention):
    model, spec = candidates_of(exported(weights, *flags))
    quantized = quantize(model, spec, Int8Options(SCENES[0].parent, calib_images=4, max_float=0, no_guard=True))
    assert "without them" not in caplog.text
    onnx.checker.check_model(quantized, full_check=True)
    graph = gs.import_onnx(quantized)
    floats = [node for node in graph.nodes if node.op == "Conv" and isinstance(node.inputs[1], gs.Constant)]
    assert len(floats) == last + attention
    for node in graph.nodes:
        if node.op == "Conv" and (weight := producer(node.inputs[1], "DequantizeLinear")):
            assert producer(node.inputs[0], "DequantizeLinear")
            assert weight.inputs[1].shape == node.inputs[2].shape  # a scale for each output channel
        if node.op == "Add" and not attention and None not in set(scales_met(node.outputs[0])):
            assert all(producer(tensor, "DequantizeLinear") for tensor in node.inputs)
        for tensor in node.outputs:
            assert len(set(scales_met(tensor))) <= 1, f"{tensor.name} would need converting"


def test_a_wrong_rewrite_is_left_out(exported, monkeypatch, caplog):
    model, spec = candidates_of(exported(DEMO))
    options = Int8Options(SCENES[0].parent, calib_images=4, max_float=0)
    monkeypatch.setattr("pipeline.build.int8.quantizer.for_int8", lambda model: model)
    without_rewrites = quantize(model, spec, options)
    assert "without them" not in caplog.text
    monkeypatch.setattr("pipeline.build.int8.quantizer.for_int8", with_wrong_rewrite)
    assert quantize(model, spec, options) == without_rewrites
    assert "without them" in caplog.text


@pytest.mark.parametrize("weights", ["yolov8n-seg.pt", "yolo11n-pose.pt"])
def test_masks_and_keypoints_pass_the_guard(exported, weights):
    model, spec = candidates_of(exported(weights))
    quantized = quantize(model, spec, Int8Options(data("coco-calib"), calib_images=12, max_float=0))
    paths = [str(path) for path in photos(4)]
    agreement = guard.compare(spec, images.run(model, spec, paths), images.run(quantized, spec, paths))
    assert 0 < agreement.detail_error < 0.1 * agreement.matched


def test_yolox_nano_collapses_in_plain_int8_and_the_search_saves_it(exported):
    model, spec = candidates_of(exported("yolox_nano.onnx"))
    options = Int8Options(data("coco-calib"), calib_images=12)
    with pytest.raises(PipelineError, match="much worse than the float one"):
        quantize(model, spec, replace(options, max_float=0))
    assert sum(node.op_type == "DequantizeLinear" for node in quantize(model, spec, options).graph.node) > 2 * 70


def test_corrected_biases_remove_most_of_the_mean_error(exported):
    """Seen on the real output of a depthwise and of a pointwise convolution."""
    model, spec = candidates_of(exported("yolox_nano.onnx"))
    graph, paths = to_graph(model), [str(path) for path in photos(6)]
    groups, tensors = find_groups(graph), graph.tensors()
    for depthwise in (True, False):
        group = next(
            group
            for group in groups[8:]
            if len(group.tensors) == 1
            and (producer(tensors[group.convolutions[0]]).attrs.get("group", 1) > 1) == depthwise
        )
        corrected = qdq.setting_for(graph, group, 40.0, statistics.collect(model, spec, [group], paths).pixels)
        plain = qdq.Setting(group.name, corrected.scale, tuple((0.0,) * len(shift) for shift in corrected.shifts))
        name = group.convolutions[0]
        exact, before, after = (
            np.mean(
                [found[name] for found in images.run(qdq.insert(model, groups, chosen), spec, paths, [name])], (0, 2, 3)
            )
            for chosen in ([], [plain], [corrected])
        )
        assert np.abs(after - exact).mean() < 0.3 * np.abs(before - exact).mean()


@pytest.mark.gpu
def test_the_int8_engine_finds_what_the_original_finds(exported, tuned):
    engine, wanted = tuned(exported("yolov8n.pt"), "--int8", "--calib", data("coco-calib")), reference("yolov8n")
    with Detector(engine) as detector:
        results = list(detector.stream(photos()))
    assert share_found(results, wanted, 0.7) >= 0.85
    assert sum(map(len, results)) == pytest.approx(sum(len(record["detections"]) for record in wanted), rel=0.15)
