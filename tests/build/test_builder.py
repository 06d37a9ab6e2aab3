"""Strongly typed builds with TensorRT-RTX, whose parser and builder are TensorRT 11's and need no GPU."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

from pipeline import Detector, PipelineError
from pipeline.build.builder import Settings, build_plan, prepare
from pipeline.build.engine_file import usable_tail
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.precision import half_and_exact, to_half
from pipeline.build.rewrites import for_many_candidates
from pipeline.gpu import trt
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import to_graph
from pipeline.graph.shapes import profile_for
from pipeline.graph.tails import attach_tail
from pipeline.spec import BOXES, INPUT, NETWORK_NAME
from tests.build.simulation import candidates
from tests.support import DEMO, FLOAT_RECIPES, OTHER_FAMILIES, SCENES, assert_same

RECIPES = [[DEMO], [DEMO, "--aspect"], *FLOAT_RECIPES, *OTHER_FAMILIES]


def recipe_id(recipe):
    return " ".join(getattr(word, "name", word) for word in recipe)


def build(api, model, spec, precision):
    builder, (network, _parser), config = prepare(model, spec, profile_for(model, spec, 8, {}), Settings(precision, 0))
    assert builder.build_serialized_network(network, config), trt.complaint()
    ports = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
    assert {port.dtype for port in ports} <= {api.float32, api.int32}
    return [(layer.type.name, layer.get_output(0).dtype.name) for layer in network]


@pytest.mark.parametrize("recipe", RECIPES, ids=recipe_id)
def test_fp16_graphs_build_strongly_typed(exported, api, recipe):
    model, spec = candidates(exported(*recipe))
    spec = usable_tail(spec)
    assert spec.tail == "runtime" or spec.end_to_end  # this TensorRT has no plugins
    assert {dtype for kind, dtype in build(api, model, spec, "fp16") if kind == "CONVOLUTION"} == {"HALF"}


def test_fp32_graphs_build_strongly_typed(exported, api):
    model, spec = candidates(exported(DEMO))
    assert "HALF" not in {dtype for _, dtype in build(api, model, usable_tail(spec), "fp32")}


@pytest.mark.parametrize("recipe", RECIPES, ids=recipe_id)
def test_int8_graphs_build_strongly_typed(exported, api, recipe):
    model, spec = candidates(exported(*recipe))
    model = quantize(model, spec, Int8Options(SCENES[0].parent, "max", 4, 0, no_guard=True))
    nodes = Counter(node.op_type for node in model.graph.node)
    assert nodes["QuantizeLinear"] > nodes["Conv"]  # most convolutions have two: for the input and for the weights
    layers = build(api, model, usable_tail(spec), "int8")
    assert layers.count(("QUANTIZE", "INT8")) == nodes["QuantizeLinear"] and ("DEQUANTIZE", "FLOAT") not in layers


@pytest.mark.parametrize("tail", ["efficient", "onnx", "runtime"])
@pytest.mark.parametrize(("precision", "passes"), [("fp16", [1920, 1920]), ("fp32", [3840])])
def test_many_candidates_are_ranked_in_two_passes_whatever_the_tail(
    exported, api, monkeypatch, tail, precision, passes
):
    model, spec = onnxfile.load(exported(DEMO, "--imgsz", 640))
    spec = replace(spec, tail=tail, candidates=3840)
    before_the_tail = []
    monkeypatch.setattr("pipeline.build.builder.attach_tail", lambda m, *_, **__: before_the_tail.append(m) or m)
    prepare(onnxfile.detach_tail(model, spec), spec, {}, Settings(precision))
    ranking = [node for node in to_graph(before_the_tail[0]).nodes if node.op == "TopK"]
    assert [int(node.inputs[1].values[0]) for node in ranking] == passes


def test_only_a_detector_gets_our_network_name(exported, api):
    model, spec = candidates(exported(DEMO, "--nms", "runtime"))
    assert prepare(model, spec, {}, Settings()).parsed.network.name == NETWORK_NAME
    assert prepare(model, None, {}, Settings()).parsed.network.name != NETWORK_NAME


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorRT-RTX takes a timing cache, but puts nothing in
def test_a_build_keeps_its_timing_cache_and_shows_signs_of_life(exported, api, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("pipeline.build.monitor.HEARTBEAT_SECONDS", 0.05)
    model, spec = candidates(exported(DEMO, "--nms", "runtime"))
    cache, profile = tmp_path / "new" / "timings", profile_for(model, spec, 2, {})
    for damage in (False, False, True):
        if damage:
            cache.write_bytes(b"junk")
        with caplog.at_level(logging.INFO, "pipeline"):
            assert build_plan(model, spec, profile, Settings("fp16", 3, 512, cache, overwrite_cache=damage), None)
        assert len(cache.read_bytes()) > 4
    assert "Still building" in caplog.text


def test_an_operator_that_tensorrt_lacks_is_named(exported, api):
    model, spec = candidates(exported(DEMO))
    with pytest.raises(PipelineError, match=r"EfficientNMS_TRT.*with plugin"):
        prepare(model, spec, {}, Settings())


def test_the_fp16_graph_finds_the_same_with_boxes_in_fp32(exported, tmp_path):
    model, spec = candidates(exported(DEMO))
    half = to_half(model)
    onnx.checker.check_model(half, full_check=True)
    onnxfile.save(attach_tail(half, spec), spec, tmp_path / "half.onnx")
    with Detector(tmp_path / "half.onnx") as narrow, Detector(exported(DEMO)) as exact:
        for scene in SCENES[:3]:
            assert_same(narrow(scene), exact(scene), pixels=0.5)
    pixels = np.random.default_rng(0).random((1, 3, 256, 256), np.float32)
    (boxes,) = open_session(half).run([BOXES], {INPUT: pixels})
    assert (boxes != boxes.astype(np.float16)).mean() > 0.9


@pytest.mark.parametrize("recipe", [[DEMO, "--imgsz", "640"], *FLOAT_RECIPES], ids=recipe_id)
def test_a_weakly_typed_build_pins_no_neighbours_to_different_precisions(exported, recipe):
    model = for_many_candidates(candidates(exported(*recipe))[0])
    half, exact = half_and_exact(model)
    assert len(half) > 100 and not any(half.intersection(n.input) for n in model.graph.node if n.output[0] in exact)
    assert not any(node.output[0] in half for node in model.graph.node if node.op_type in ("TopK", "Min"))


def test_a_weakly_typed_build_pins_the_arithmetic_after_the_last_convolutions(exported):
    model, _ = candidates(exported("yolov8n", "--imgsz", 256))  # the demo's head has no softmax
    half, exact = half_and_exact(model)
    assert not half & exact and all(node.output[0] in half for node in model.graph.node if node.op_type == "Conv")
    pinned = {node.op_type for node in model.graph.node if exact.intersection(node.output)}
    assert "cand_boxes" in exact and {"Softmax", "Sigmoid", "Add"} <= pinned and not pinned & {"Conv", "TopK", "Resize"}
