"""The safer forms of a build: what each changes, and when a build turns to them."""

import logging
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from pipeline import PipelineError
from pipeline.build import attempts, builder, workflow
from pipeline.build.builder import BuildError, Settings, build_plan
from pipeline.build.forms import Form, formed_graph, forms_to_try
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.precision import half_and_exact, to_half
from pipeline.build.verification import samples
from pipeline.build.verification.check import check_backend
from pipeline.build.workflow import build_engine
from pipeline.cli import main
from pipeline.errors import InternalError, OutOfMemoryError
from pipeline.gpu import trt
from pipeline.graph import onnxfile
from pipeline.graph.ops import to_graph
from pipeline.graph.shapes import profile_for
from pipeline.models.files import read_sidecar
from tests.build import simulation
from tests.build.simulation import candidates
from tests.support import DEMO, SCENES


def pretend_version(monkeypatch, version):
    monkeypatch.setattr(trt, "api", lambda: SimpleNamespace(__version__=version))
    monkeypatch.setattr(trt, "has_plugin", lambda name: True)
    monkeypatch.setattr(trt, "load_plugins", lambda libraries: None)


def int8_graph(model, spec):
    return quantize(model, spec, Int8Options(SCENES[0].parent, "max", 4, 0, no_guard=True))


@pytest.mark.parametrize(
    ("recipe", "precision", "version", "precautions"),
    [
        ([DEMO], "fp16", "8.6.0", ["no_rewrites", "runtime_tail"]),
        ([DEMO], "fp32", "11.0.0", ["runtime_tail"]),
        ([DEMO], "int8", "8.6.0", ["no_rewrites", "runtime_tail"]),
        ([DEMO], "int8", "10.3.0", ["no_rewrites", "float_scales", "weak_typing", "runtime_tail"]),
        (["yolo11n-pose"], "fp16", "10.3.0", ["no_rewrites", "exact_attention", "weak_typing"]),
        (["yolo11n-pose"], "fp16", "11.0.0", ["no_rewrites", "exact_attention"]),
    ],
)
def test_only_forms_that_change_something_are_tried(exported, monkeypatch, recipe, precision, version, precautions):
    model, spec = candidates(exported(*recipe))
    if precision == "int8":
        model = int8_graph(model, spec)
    pretend_version(monkeypatch, version)
    wanted = [Form(**dict.fromkeys(precautions[:count], True)) for count in range(len(precautions) + 1)]
    assert list(forms_to_try(model, spec, precision)) == wanted


@pytest.mark.parametrize(("layout", "precision"), [("yolo11n-pose", "int8"), ("yolov8n-rtdetr", "fp16")])
def test_every_strongly_typed_form_builds(exported, api, layout, precision):
    model, spec = candidates(exported(layout))
    if precision == "int8":
        model = int8_graph(model, spec)
    forms = list(forms_to_try(model, spec, precision))
    assert any(form.exact_attention for form in forms)
    for form in forms[1:]:
        assert build_plan(model, spec, profile_for(model, spec, 2, {}), Settings(precision, 0, form=form), None)


def test_exact_attention_leaves_the_convolutions_in_fp16(exported):
    model, _ = candidates(exported("yolov8n-rtdetr"))
    typed = to_half(model, exact_attention=True)
    onnx.checker.check_model(typed, full_check=True)
    nodes = to_graph(typed).nodes
    assert {node.outputs[0].dtype for node in nodes if node.op == "Conv"} == {np.dtype(np.float16)}
    summing = [node for node in nodes if node.op in ("Softmax", "LayerNormalization")]
    assert summing and {node.outputs[0].dtype for node in summing} == {np.dtype(np.float32)}
    pins = half_and_exact(model, exact_attention=True)
    assert pins.half and not pins.half & pins.exact and {node.outputs[0].name for node in summing} <= pins.exact


def test_fp32_scales_leave_nothing_in_fp16(exported, monkeypatch):
    model, spec = candidates(exported(DEMO))
    model = int8_graph(model, spec)
    pretend_version(monkeypatch, "11.0.0")
    for form, has_half in ((Form(), True), (Form(float_scales=True), False)):
        weights = formed_graph(model, spec, "int8", form).model.graph.initializer
        assert (onnx.TensorProto.FLOAT16 in {weight.data_type for weight in weights}) == has_half


@pytest.mark.parametrize(
    ("reason", "is_memory"),
    [
        ("2: [virtualMemoryBuffer.cpp::resizePhysical::140] Error Code 2: OutOfMemory (no further information)", True),
        ("Could not find any implementation for node Conv_3 due to insufficient workspace", True),
        ("Error Code 10: Internal Error (Could not find any implementation for node Conv_3.)", False),
    ],
)
def test_memory_is_blamed_only_when_it_ran_out(reason, is_memory):
    error = builder._failure(reason, Settings())
    assert reason in str(error) and isinstance(error, OutOfMemoryError) == ("lower batch" in str(error)) == is_memory


@pytest.fixture
def outcomes(exported, tmp_path, monkeypatch):
    """What each build of m.onnx will give in turn: an error, or a function that makes its engine from the graph."""
    waiting = []

    def build_plan(model, *_):
        outcome = waiting.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome(model).SerializeToString()

    def check_engine(file, gpu, baseline):
        model = onnx.load_from_string(file.plan)
        return check_backend(simulation.as_engine(model, file.sidecar.spec, tmp_path / "engine.onnx"), baseline)

    (tmp_path / "work").mkdir()
    shutil.copy(exported(DEMO), tmp_path / "work" / "m.onnx")
    monkeypatch.chdir(tmp_path / "work")
    pretend_version(monkeypatch, "8.6.0")
    card = SimpleNamespace(name="An Ada", compute_capability="8.9", current=nullcontext, memory=lambda: (0, 0))
    monkeypatch.setattr(workflow, "gpu_count", lambda: 1)
    monkeypatch.setattr(workflow, "open_gpu", lambda ordinal: card)
    monkeypatch.setattr(attempts, "build_plan", build_plan)
    monkeypatch.setattr(attempts, "check_engine", check_engine)
    monkeypatch.setattr(attempts, "measure_speed", lambda file, gpu: 1000.0)
    yield waiting
    assert not waiting


RIGHT = simulation.rounded_to_half
WRONG = simulation.with_corrupted_weight


def test_a_right_engine_is_built_once_and_keeps_its_figures(outcomes, capsys):
    outcomes.append(RIGHT)
    assert main(["build", "m.onnx"]) == 0
    kept = read_sidecar(Path("m.engine")).verification
    assert (kept.form, kept.images_per_second) == ("default", 1000) and kept.matched > 0.9 * kept.objects > 0
    assert f"{kept.matched} of {kept.objects} objects match. The engine runs 1,000 images/s" in capsys.readouterr().err


def test_a_failed_build_and_a_wrong_engine_lead_to_safer_forms(outcomes, capsys):
    outcomes += [BuildError("TensorRT could not build the engine (no kernel)."), WRONG, RIGHT]
    assert main(["build", "m.onnx"]) == 0
    said = capsys.readouterr().err
    assert "(no kernel). Building it again without the rewrites" in said and "disagrees with m.onnx: at batch 1" in said
    sidecar = read_sidecar(Path("m.engine"))
    assert sidecar.spec.tail == "runtime" and "NMS outside the engine" in sidecar.verification.form


def test_if_no_form_is_right_the_old_engine_stays(outcomes, capsys):
    outcomes += [RIGHT, BuildError("TensorRT could not build the engine (no kernel)."), WRONG, WRONG]
    build_engine("m.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["build", "m.onnx"]) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert "(no kernel). 2 safer forms failed too" in error and "memory" not in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_lack_of_memory_ends_the_build_at_once(outcomes):
    outcomes.append(OutOfMemoryError("TensorRT ran out of memory"))
    with pytest.raises(OutOfMemoryError):
        build_engine("m.onnx")


def test_an_engine_that_does_not_run_is_not_written(outcomes, monkeypatch):
    def crash(*_):
        raise InternalError("TensorRT could not run the engine")

    outcomes += [RIGHT] * 3
    monkeypatch.setattr(attempts, "check_engine", crash)
    with pytest.raises(PipelineError, match="could not run the engine"):
        build_engine("m.onnx")
    assert not Path("m.engine").exists()


def test_a_threshold_that_nothing_reaches_is_checked_on_a_copy_without_it(outcomes, monkeypatch):
    monkeypatch.setattr(samples, "SEARCH_SECONDS", 0)
    model, spec = onnxfile.load(Path("m.onnx"))
    onnxfile.save(model, replace(spec, thresholds=replace(spec.thresholds, conf=0.999)), Path("m.onnx"))
    outcomes += [WRONG, WRONG, RIGHT, RIGHT]
    sidecar = read_sidecar(build_engine("m.onnx"))
    assert sidecar.spec.tail == "efficient" and sidecar.verification.form == "without the rewrites for speed"
    assert sidecar.verification.matched > 0


@pytest.mark.parametrize(("speed", "batch", "warns"), [(990.0, 32, True), (1300.0, 32, False), (990.0, 2, False)])
def test_int8_that_is_no_faster_than_its_fp16_twin_is_pointed_out(outcomes, monkeypatch, caplog, speed, batch, warns):
    outcomes += [RIGHT, RIGHT]
    build_engine("m.onnx")
    monkeypatch.setattr(attempts, "measure_speed", lambda file, gpu: speed)
    with caplog.at_level(logging.WARNING, "pipeline"):
        build_engine("m.onnx", int8=True, batch=batch, calib=SCENES[0].parent, calib_images=6, max_float=0)
    assert ("no faster than m.engine (990 against 1,000 images/s)" in caplog.text) == warns
