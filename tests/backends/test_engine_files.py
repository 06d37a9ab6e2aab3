"""Engines that are damaged, stale or another tool's."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest

from pipeline import Detector, PipelineError
from pipeline import spec as specs
from pipeline.models.files import read_sidecar
from tests.support import cli, fake_engine, photos, reference, share_found


def one_message(engine):
    done = cli("detect", photos()[0], "--model", engine)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(("plan", "cause"), [(b"pl", "truncated to 2 of 4"), (b"", "truncated"), (b"plop", "damaged")])
def test_a_damaged_engine_gives_the_command_that_rebuilds_it(exported, tmp_path, plan, cause):
    engine = fake_engine(tmp_path / "my model.engine", exported("yolov8n.pt"))
    engine.write_bytes(plan)
    message = one_message(engine)
    assert cause in message and f"build {tmp_path}/yolov8n.onnx -o '{engine}' --fp16 --batch 32" in message


@pytest.fixture
def copy(exported, built, tmp_path):
    original = built(exported("yolov8n.pt"))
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
def test_a_bare_plan_with_the_four_outputs_runs(copy):
    specs.sidecar_path(copy).unlink()
    with Detector(copy) as detector:
        assert share_found(detector.stream(photos()), reference("yolov8n"), 0.9) >= 0.95
    assert "another tool" in cli("inspect", copy).stdout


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
