"""Engines that are damaged, stale or another tool's."""

import hashlib
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import onnx
import pytest

from pipeline import Detector, PipelineError
from pipeline import spec as specs
from pipeline.backends.tensorrt.engine import Engine
from pipeline.models.files import EngineFile, read_sidecar
from pipeline.outputs.records import record
from tests.support import DEMO, SCENES, cli, fake_engine, photos, reference, share_found


class Loading(Exception):
    """An engine has passed the checks that come before its loading."""


def one_message(engine):
    done = cli("detect", SCENES[0], "--model", engine)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(("plan", "cause"), [(b"pl", "truncated to 2 of 4"), (b"", "truncated"), (b"plop", "damaged")])
def test_a_damaged_engine_gives_the_command_that_rebuilds_it(exported, tmp_path, plan, cause):
    engine = fake_engine(tmp_path / "my model.engine", exported(DEMO))
    engine.write_bytes(plan)
    message = one_message(engine)
    assert cause in message and f"build {tmp_path}/demo.onnx -o '{engine}' --fp16 --batch 32" in message


@pytest.mark.parametrize(
    ("portable", "capability", "cause"),
    [
        (False, "8.9", "another kind of GPU"),
        (True, "7.5", "needs an Ampere or later GPU"),
        (True, "8.0", None),
        (True, "12.0", None),
    ],
)
def test_only_a_portable_engine_is_loaded_on_another_gpu(exported, use_tensorrt, tmp_path, portable, capability, cause):
    made = {"tensorrt": use_tensorrt("tensorrt_lean").__version__, "compute_capability": "9.0", "portable": portable}
    file = EngineFile.read(fake_engine(tmp_path / "a.engine", exported(DEMO), **made))
    gpu = SimpleNamespace(name="A card", compute_capability=capability, on_release=Mock(side_effect=Loading))
    with pytest.raises(PipelineError if cause else Loading, match=cause) as raised:
        Engine(file, gpu)
    assert "--portable" not in str(raised.value)


@pytest.mark.gpu
def test_a_portable_engine_finds_the_same(exported, built, tmp_path):
    original = built(exported(DEMO), "--portable")
    engine = shutil.copy(original, tmp_path / "moved.engine")
    specs.sidecar_path(engine).write_text(specs.dumps(replace(read_sidecar(original), compute_capability="8.6")))
    with Detector(exported(DEMO)) as on_cpu, Detector(engine) as on_gpu:
        assert share_found(on_gpu.stream(SCENES), map(record, on_cpu.stream(SCENES)), 0.9) >= 0.95


@pytest.fixture
def copy(exported, tuned, tmp_path):
    original = tuned(exported(DEMO))
    shutil.copy(specs.sidecar_path(original), tmp_path / "copy.engine.json")
    return shutil.copy(original, tmp_path / "copy.engine")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "cause"),
    [({"tensorrt": "7.2.3"}, "TensorRT 7.2.3"), ({"compute_capability": "5.3", "gpu": "Nano"}, "Nano")],
)
def test_an_engine_for_another_machine_gives_the_command_too(copy, change, cause):
    specs.sidecar_path(copy).write_text(specs.dumps(replace(read_sidecar(copy), **change)))
    message = one_message(copy)
    assert cause in message and "python -m pipeline build" in message


@pytest.mark.gpu
@pytest.mark.parametrize("sidecar", [True, False])
def test_a_plan_that_tensorrt_rejects_gives_the_command_too(copy, sidecar):
    plan, made = copy.read_bytes()[:100_000], read_sidecar(copy)
    copy.write_bytes(plan)
    specs.sidecar_path(copy).write_text(
        specs.dumps(replace(made, size=len(plan), sha256=hashlib.sha256(plan).hexdigest()))
    )
    if not sidecar:
        specs.sidecar_path(copy).unlink()
    assert "python -m pipeline build" in one_message(copy)


@pytest.mark.gpu
def test_one_of_our_engines_is_not_guessed_at_without_its_sidecar(copy):
    specs.sidecar_path(copy).unlink()
    assert "needs copy.engine.json" in one_message(copy)


@pytest.mark.gpu
def test_another_tools_plan_with_the_four_outputs_runs(exported, built, models_folder, tmp_path):
    graph = models_folder / "anonymous.onnx"
    if not graph.exists():
        model = onnx.load(exported(DEMO))
        del model.metadata_props[:]
        graph.write_bytes(model.SerializeToString().replace(b"cand_", b"best_"))
    plan = shutil.copy(built(graph), tmp_path / "bare.engine")
    with Detector(exported(DEMO)) as on_cpu, Detector(plan) as on_gpu:
        assert share_found(on_gpu.stream(SCENES), map(record, on_cpu.stream(SCENES)), 0.9) >= 0.95
    assert "without a JSON file" in cli("inspect", plan).stdout


@pytest.mark.gpu
def test_an_ultralytics_engine_runs_with_its_header_or_without(built, ultralytics_onnx, tmp_path):
    plan, engine = built(ultralytics_onnx).read_bytes(), tmp_path / "theirs.engine"
    header = json.dumps({"task": "detect", "names": {str(i): f"thing {i}" for i in range(80)}}).encode()
    for data, name in ((len(header).to_bytes(4, "little") + header + plan, "thing 62"), (plan, "62")):
        engine.write_bytes(data)
        with Detector(engine) as detector:
            results = list(detector.stream(photos()))
        assert share_found(results, reference("yolov8n"), 0.9) >= 0.95 and results[0].class_name[0] == name
    header = header.replace(b"detect", b"pose  ")
    engine.write_bytes(len(header).to_bytes(4, "little") + header + plan)
    with pytest.raises(PipelineError, match="cannot tell what the outputs"):
        Detector(engine)
    assert "built by Ultralytics" in cli("inspect", engine).stdout
