"""The check of an engine against its graph. On the CPU, simulated engines go through the same comparison."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from pipeline import build_engine
from pipeline.build import forms
from pipeline.build.attempts import EngineRecipe, _build
from pipeline.build.builder import Settings
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.pictures import some_pictures
from pipeline.build.precision import half_and_exact, to_half
from pipeline.build.rewrites import for_fp16
from pipeline.build.verification import samples
from pipeline.build.verification.check import Baseline, check_backend, check_engine, measure_speed
from pipeline.graph.ops import Ops, to_graph, to_model
from pipeline.graph.shapes import profile_for
from pipeline.models.files import EngineFile, read_sidecar
from pipeline.spec import EXTRAS, PROTOS, SCORES
from tests.build import simulation
from tests.build.simulation import candidates
from tests.export.foreign.graphs import V5, V6, V8, Nas, save
from tests.export.foreign.test_detr import Detr, DFine, RfDetr, RtDetr
from tests.support import DEMO, OTHER_FAMILIES, SCENES

FAULTS = {
    "corrupted weight": simulation.with_corrupted_weight,
    "wrong rewrite": simulation.with_wrong_rewrite,
    "overflow": simulation.with_overflow,
}
RECIPES = [
    [DEMO],
    [DEMO, "--aspect"],
    ["yolov8n-seg"],
    ["yolo11n-pose"],
    ["yolov8n-obb"],
    ["yolo26n", "--nms", "none"],
    ["yolov7-d6-narrow.pt", "--imgsz", "256x320"],  # of all, it amplifies rounding most
]


@pytest.fixture(autouse=True)
def patient_search(monkeypatch):
    monkeypatch.setattr(samples, "SEARCH_SECONDS", 3600)


@pytest.fixture
def judge(tmp_path):
    """judge(graph, baseline): the verdict on a graph that stands in for an engine."""

    def verdict(model, baseline, batch=2):
        engine = simulation.as_engine(model, baseline.samples[0].spec, tmp_path / "engine.onnx", batch)
        return check_backend(engine, baseline)

    return verdict


def with_output_changed(model, name, change):
    """The graph with `change(ops, tensor)` in place of one output."""
    graph = to_graph(model)
    ops = Ops(graph)
    index = [output.name for output in graph.outputs].index(name)
    old = graph.outputs[index]
    old.name = "unchanged"
    new = change(ops, old)
    new.name = name
    graph.outputs[index] = new.to_variable(old.dtype, old.shape)
    return to_model(graph)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: " ".join(getattr(w, "name", w) for w in recipe))
def test_rounding_passes_with_a_wide_margin_and_faults_do_not(exported, judge, recipe):
    model, spec = candidates(exported(*recipe))
    baseline = Baseline.of(model, spec, "fp16")
    verdict = judge(simulation.rounded_to_half(for_fp16(model)), baseline)
    assert verdict.fault is None and verdict.matched > 0.9 * verdict.objects > 50
    gaps = verdict.by_batch[1].typical_gaps()
    assert gaps.score > 0 and all(4 * gap < limit for gap, limit in zip(gaps, baseline.limits, strict=True))
    for name, spoil in FAULTS.items():
        assert judge(simulation.rounded_to_half(spoil(model)), baseline, batch=1).fault, name


def test_the_overflow_is_no_fault_in_fp32(exported, judge):
    model, spec = candidates(exported(DEMO))
    verdict = judge(simulation.with_overflow(model), Baseline.of(model, spec, "fp32"))
    assert verdict.fault is None and verdict.matched == verdict.objects


@pytest.mark.parametrize(
    ("layout", "output", "change"),
    [
        ("yolov8n-seg", PROTOS, lambda ops, protos: ops("Neg", protos)),
        ("yolo11n-pose", EXTRAS, lambda ops, keypoints: ops("Mul", keypoints, 0.8)),
        ("yolov8n-obb", EXTRAS, lambda ops, angles: ops("Add", angles, 0.3)),
    ],
    ids=["masks", "keypoints", "angles"],
)
def test_a_fault_in_the_details_alone_is_caught(exported, judge, layout, output, change):
    model, spec = candidates(exported(layout))
    verdict = judge(with_output_changed(model, output, change), Baseline.of(model, spec, "fp16"))
    assert "masks, keypoints or angles are off" in verdict.fault


def test_a_fault_in_the_last_place_of_a_full_batch_is_caught(exported, judge):
    def silence_the_sixteenth(ops, scores):
        batch = ops.slice(ops("Shape", scores), 0, 1)
        return ops("Mul", scores, ops("Slice", np.float32([[1]] * 15 + [[0]]), [0], batch, [0]))

    model, spec = candidates(exported(DEMO))
    verdict = judge(with_output_changed(model, SCORES, silence_the_sixteenth), Baseline.of(model, spec, "fp16"), 16)
    assert verdict.fault == "at batch 16, nothing is right in 1 of the images"


def test_an_engine_without_nms_is_caught(exported, tmp_path):
    model, spec = candidates(exported(DEMO))
    engine = simulation.as_engine(model, replace(spec, end_to_end=True), tmp_path / "engine.onnx")
    assert "objects are too many" in check_backend(engine, Baseline.of(model, spec, "fp16")).fault


def test_int8_is_held_to_its_own_simulation(exported, judge):
    model, spec = candidates(exported(DEMO))
    options = Int8Options(SCENES[0].parent, calib_images=8, max_float=0)
    quantized = quantize(model, spec, options)
    baseline = Baseline.of(quantized, spec, "int8", some_pictures(options.calib, spec.canvas))
    assert judge(simulation.rounded_to_half(quantized), baseline).fault is None
    spoiled = quantize(simulation.with_corrupted_weight(model), spec, replace(options, no_guard=True))
    assert judge(spoiled, baseline).fault


def test_the_users_pictures_are_enough_if_they_show_objects(exported):
    model, spec = candidates(exported(DEMO))
    pictures = list(some_pictures(SCENES[0].parent, spec.canvas))
    assert len(Baseline.of(model, spec, "fp16", pictures).samples) == samples.USERS_PICTURES
    blank = Baseline.of(model, spec, "fp16", [np.zeros((90, 120, 3), np.uint8)] * 6)
    assert samples.too_few_objects(blank.samples[:6]) and not samples.too_few_objects(blank.samples)


@pytest.mark.parametrize(("share", "needs_generated"), [(0.3, True), (0.8, False)])
def test_a_wrong_rewrite_is_caught_whichever_pictures_show_it(exported, judge, share, needs_generated):
    model, spec = candidates(exported(DEMO))
    baseline = Baseline.of(model, spec, "fp16", some_pictures(SCENES[0].parent, spec.canvas))
    assert judge(simulation.rounded_to_half(model), baseline).fault is None
    fault = judge(simulation.with_wrong_rewrite(model, share), baseline).fault
    assert fault.startswith("on generated images") == needs_generated


def test_the_full_and_the_smallest_canvas_are_covered(exported):
    model, spec = candidates(exported(DEMO, "--aspect"))
    baseline = Baseline.of(model, spec, "fp16", some_pictures(SCENES[0].parent, spec.canvas))
    areas = {sample.placement.canvas_height * sample.placement.canvas_width for sample in baseline.samples}
    assert {256 * 256, min(map(np.prod, spec.canvas.smaller))} <= areas


def test_the_search_makes_a_trained_model_fire(exported):
    model, spec = candidates(exported("yolo11n-pose.pt"))
    *bred, blocks = Baseline.of(model, spec, "fp16").samples
    assert blocks.clear_objects() == 0 and sum(sample.clear_objects() for sample in bred) >= 12


def test_without_a_baked_threshold_a_model_that_sees_nothing_is_checked_all_the_same(exported, judge):
    model, spec = candidates(exported(DEMO, "--nms", "runtime"))

    def timid(graph):
        return with_output_changed(graph, SCORES, lambda ops, scores: ops("Mul", scores, 0.01))

    baseline = Baseline.of(timid(model), spec, "fp16")
    assert samples.too_few_objects(baseline.samples)
    assert judge(simulation.rounded_to_half(timid(model)), baseline).fault is None
    assert judge(timid(simulation.with_corrupted_weight(model)), baseline).fault


@pytest.fixture
def gpu():
    from pipeline.gpu.opening import open_gpu

    return open_gpu(0)


def own_engine(model, spec, gpu, folder, **precautions):
    profile = profile_for(model, spec, 4, {})
    recipe = EngineRecipe(model, spec, spec.origin, profile, Settings("fp16", 0), gpu, folder / "own.engine")
    return _build(recipe, forms.Form(**precautions))


@pytest.mark.gpu
def test_the_demos_engine_agrees_with_its_graph_and_with_no_other(exported, tuned, gpu):
    model, spec = candidates(exported(DEMO))
    engine = EngineFile.read(tuned(exported(DEMO)))
    verdict = check_engine(engine, gpu, Baseline.of(model, spec, "fp16"))
    assert list(verdict.by_batch) == [1, 32] and verdict.fault is None and verdict.matched > 0.9 * verdict.objects > 0
    assert check_engine(engine, gpu, Baseline.of(simulation.with_wrong_rewrite(model), spec, "fp16")).fault
    assert measure_speed(engine, gpu) > 0


def assert_right_as_first_built(engine):
    verification = read_sidecar(engine).verification
    assert verification.form == "default"
    assert verification.matched >= 0.6 * verification.objects > 0


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", OTHER_FAMILIES, ids=lambda recipe: recipe[0])
def test_the_engine_of_each_kind_of_checkpoint_passes(exported, built, recipe):
    assert_right_as_first_built(built(exported(*recipe), "--batch", 2))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", [V8, V5, V6, Nas, Detr, RtDetr, DFine], ids=lambda family: family.__name__)
def test_the_engine_of_each_kind_of_onnx_file_passes(exported, built, tmp_path, family):
    assert_right_as_first_built(built(exported(save(family(), tmp_path / "theirs.onnx", opset=17)), "--batch", 2))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS, ids=lambda name: name.split()[-1])
def test_a_faulty_engine_is_caught_builds_its_own(exported, gpu, tmp_path, fault):
    model, spec = candidates(exported(DEMO))
    verdict = check_engine(own_engine(FAULTS[fault](model), spec, gpu, tmp_path), gpu, Baseline.of(model, spec, "fp16"))
    print(verdict.fault, verdict.by_batch[1].figures())
    assert verdict.fault


@pytest.mark.gpu
def test_after_a_wrong_rewrite_build_goes_without_and_builds_its_own(exported, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(forms, "for_fp16", simulation.with_wrong_rewrite)
    engine = build_engine(exported(DEMO), output=tmp_path / "x.engine", batch=4, opt_level=0)
    assert "the engine disagrees" in caplog.text
    assert read_sidecar(engine).verification.form == "without the rewrites for speed"


@pytest.mark.gpu
def test_the_safest_form_of_a_model_with_attention_is_right_and_builds_its_own(exported, gpu, tmp_path):
    model, spec = candidates(exported(save(RfDetr(), tmp_path / "detr.onnx", opset=17)))
    assert half_and_exact(model, exact_attention=True) != half_and_exact(model)
    engine = own_engine(model, spec, gpu, tmp_path, no_rewrites=True, exact_attention=True, runtime_tail=True)
    verdict = check_engine(engine, gpu, Baseline.of(model, spec, "fp16"))
    assert verdict.fault is None and verdict.matched > 0.9 * verdict.objects > 0


@pytest.mark.gpu
def test_the_strongly_typed_graph_is_right_on_any_version_builds_its_own(exported, gpu, tmp_path, monkeypatch):
    """TensorRT 8 takes the FP16 types as a hint, and must still be told to leave the boxes in FP32."""

    def typed_graph(model, *_):
        rewritten = for_fp16(model)
        typed = to_half(rewritten)
        assert onnx.TensorProto.FLOAT16 in {weight.data_type for weight in typed.graph.initializer}
        if forms.trt.strongly_typed():
            return forms.FormedGraph(typed, weakly_typed=False)
        return forms.FormedGraph(typed, weakly_typed=True, pins=half_and_exact(rewritten)._replace(half=set()))

    monkeypatch.setattr("pipeline.build.builder.formed_graph", typed_graph)
    model, spec = candidates(exported(DEMO))
    verdict = check_engine(own_engine(model, spec, gpu, tmp_path), gpu, Baseline.of(model, spec, "fp16"))
    print(verdict.by_batch[1].figures())
    assert verdict.fault is None and verdict.matched > 0.9 * verdict.objects > 0
