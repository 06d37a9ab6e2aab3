"""One step from a checkpoint or another tool's file, and the cache behind it."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from pipeline import Detector, PipelineError
from pipeline.cli import main
from pipeline.models import cache, store
from pipeline.models.cache import runnable_model
from pipeline.models.devices import parse_device
from tests.support import DEMO, ROOT, SCENES, assert_same

PROGRAM = """
import json, sys, pipeline
found = pipeline.Detector(sys.argv[1], device=sys.argv[3], conf=0.0001, iou=0.9)(sys.argv[2])
print(json.dumps([len(found), list(sys.modules)]))
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def commands(empty_cache, monkeypatch):
    """The exports and builds that are run. They only write their verb."""
    ran = []

    def run(verb, source, target, *flags, held):
        ran.append((verb, *flags))
        target.write_text(verb)

    monkeypatch.setattr(cache, "run_subcommand", run)
    return ran


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(ordinal=0, name="T4", compute_capability="7.5", __version__="10.3")
    monkeypatch.setattr(cache, "gpu_count", lambda: 1)
    monkeypatch.setattr(cache, "wake", lambda ordinal: None)
    monkeypatch.setattr(cache, "open_gpu", lambda ordinal: gpu)
    monkeypatch.setattr(cache.trt, "api", lambda: gpu)
    return gpu


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "best.pt").write_bytes(b"weights")
    return tmp_path / "best.pt"


def start(model, device):
    words = [sys.executable, "-c", PROGRAM, model, SCENES[0], device]
    return subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def messages_of(process):
    """Of a run that found more than the default threshold lets through, and stayed clear of torch."""
    out, messages = process.communicate()
    assert process.returncode == 0, messages
    count, modules = json.loads(out)
    assert count > 3 and not {"torch", "pipeline.export", "pipeline.build"}.intersection(modules)
    return messages


def test_processes_that_start_together_export_once(empty_cache, exported, tmp_path):
    (tmp_path / "user").mkdir()
    model = shutil.copy(DEMO, tmp_path / "user" / "-my best.pt")
    together = [start(model, "cpu"), start(model, "cpu")]
    assert "".join(map(messages_of, together)).count("Exporting") == 1
    assert messages_of(start(model, "cpu")) == ""
    assert list(model.parent.iterdir()) == [model]
    with Detector(model, device="cpu") as one_step, Detector(exported(DEMO)) as by_hand:
        assert_same(one_step(SCENES[1]), by_hand(SCENES[1]))
    assert main(["bench", "--model", str(model), "--device", "cpu", "--seconds", "0.01"]) == 0


@pytest.mark.gpu
def test_a_checkpoint_runs_as_an_engine(exported):
    with Detector(DEMO) as one_step, Detector(exported(DEMO)) as on_cpu:
        assert "TensorRT" in one_step.backend
        found = one_step(SCENES[1])
        expected = on_cpu(SCENES[1])
    assert sorted(found.class_name) == sorted(expected.class_name)
    assert sorted(found.xyxy.sum(1)) == pytest.approx(sorted(expected.xyxy.sum(1)), abs=4)
    assert "Building" not in messages_of(start(DEMO, "cuda:0"))


@pytest.mark.filterwarnings("ignore")
def test_another_tools_file_runs_or_says_which_command_it_needs(empty_cache, tmp_path):
    from tests.export.foreign import graphs

    with Detector(graphs.save(graphs.V8(), tmp_path / "theirs.onnx"), device="cpu", conf=0.01) as detector:
        assert len(detector(SCENES[0])) > 0
    paddle = graphs.Paddle()
    unclear = graphs.save(paddle, tmp_path / "unclear.onnx", function=paddle.predict)
    with pytest.raises(PipelineError, match=r"(?s)--head ppyoloe.*python -m pipeline export .*unclear\.onnx"):
        Detector(unclear, device="cpu")
    assert len([entry for entry in store.models_folder().iterdir() if entry.is_dir()]) == 1


def test_the_content_is_the_key_and_not_the_name(commands, checkpoint):
    first = runnable_model(checkpoint, "cpu")
    assert runnable_model(shutil.copy(checkpoint, checkpoint.with_name("copy.pt")), "cpu") == first
    checkpoint.write_bytes(b"WEIGHTS")
    assert runnable_model(checkpoint, "cpu") != first
    assert commands == [("export", "--nms", "runtime")] * 2


def test_weights_in_a_file_of_their_own_are_part_of_the_key(commands, exported, tmp_path):
    graph = onnx.load(exported(DEMO))
    del graph.metadata_props[:]
    onnx.save(graph, tmp_path / "theirs.onnx", save_as_external_data=True, location="weights.bin")
    first = runnable_model(tmp_path / "theirs.onnx", "cpu")
    weights = tmp_path / "weights.bin"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert runnable_model(tmp_path / "theirs.onnx", "cpu") != first


def test_an_engine_is_made_for_each_gpu_tensorrt_and_larger_batch(commands, gpu, checkpoint):
    engines = [runnable_model(checkpoint)]
    assert runnable_model(checkpoint, "cuda", batch=8) == runnable_model(engines[0]) == engines[0]
    engines.append(runnable_model(checkpoint, batch=64))
    assert commands[-1] == ("build", "--device", 0, "--batch", 64)
    for name in ("name", "compute_capability", "__version__"):
        setattr(gpu, name, "other")
        engines.append(runnable_model(checkpoint))
    assert len(set(engines)) == 5
    assert [verb for verb, *_ in commands] == ["export"] + ["build"] * 5


def test_our_own_onnx_file_is_built_only_for_a_gpu_that_is_named(commands, gpu, exported):
    model = exported(DEMO)
    assert runnable_model(model) == runnable_model(model, "cpu") == model
    assert runnable_model(model, "cuda:0").read_text() == "build"
    assert commands == [("export", "--nms", "runtime"), ("build", "--device", 0)]


def test_a_gpu_that_cannot_be_used_is_passed_over_unless_it_is_named(commands, gpu, checkpoint, monkeypatch, caplog):
    def refuse(ordinal):
        raise PipelineError("cannot import tensorrt")

    monkeypatch.setattr(cache, "open_gpu", refuse)
    assert runnable_model(checkpoint).suffix == ".onnx"
    assert "on the CPU" in caplog.text and "cannot import tensorrt" in caplog.text
    with pytest.raises(PipelineError, match="cannot import tensorrt"):
        runnable_model(checkpoint, 0)


def test_a_caller_waits_for_the_one_that_is_at_work(commands, checkpoint, monkeypatch):
    waiting = threading.Event()
    run = cache.run_subcommand
    monkeypatch.setattr(cache, "announce", lambda message: message.startswith("Waiting") and waiting.set())
    monkeypatch.setattr(cache, "run_subcommand", lambda *words, held: waiting.wait(30) and run(*words, held=held))
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(runnable_model, [checkpoint] * 2, ["cpu"] * 2)
    assert first == second and len(commands) == 1


@pytest.mark.parametrize("damage", ["unfinished", "deleted", "cut"])
def test_an_entry_that_is_not_whole_is_made_again(commands, checkpoint, damage):
    model = runnable_model(checkpoint, "cpu")
    draft = model.with_name(".draft.part.onnx")
    draft.touch()
    if damage == "cut":
        model.write_text("ex")
    else:
        model.with_name("index.json" if damage == "unfinished" else model.name).unlink()
    assert runnable_model(checkpoint, "cpu").read_text() == "export"
    assert len(commands) == 2 and not draft.exists()


def test_a_checkpoint_that_changes_meanwhile_is_not_kept(commands, checkpoint, monkeypatch):
    run = cache.run_subcommand
    monkeypatch.setattr(cache, "run_subcommand", lambda *words, held: run(*words, held=checkpoint.write_text("later")))
    with pytest.raises(PipelineError, match="changed while it was read"):
        runnable_model(checkpoint, "cpu")
    assert not list(store.models_folder().rglob("*.onnx"))


def test_a_full_cache_loses_what_has_been_unused_longest(commands, checkpoint, monkeypatch):
    def model_of(content):
        checkpoint.write_text(content)
        return runnable_model(checkpoint, "cpu")

    models = [model_of(content) for content in "abc"]
    for seconds, model in enumerate(models):
        os.utime(model.with_name("index.json"), (seconds, seconds))
    monkeypatch.setattr(store, "MAX_BYTES", 3 * sum(file.stat().st_size for file in models[0].parent.iterdir()))
    model_of("a")
    models.append(model_of("d"))
    assert [model.exists() for model in models] == [True, False, True, True]
    monkeypatch.setattr(store, "MAX_BYTES", 0)
    model_of("e")
    assert [model.exists() for model in models] == [True, False, False, True]  # those were used today


def test_a_cache_that_cannot_be_written_names_the_way_out(checkpoint, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(checkpoint))
    with pytest.raises(PipelineError, match="Set XDG_CACHE_HOME"):
        runnable_model(checkpoint, "cpu")


def test_a_published_name_is_found_in_the_weights_folder(commands, checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    Path("weights").mkdir()
    checkpoint.rename("weights/yolo11n.pt")
    assert runnable_model("yolo11n.pt", "cpu").name == "yolo11n.onnx"
    with pytest.raises(PipelineError, match=r"best\.pt does not exist"):
        runnable_model("best.pt", "cpu")


def test_devices_are_named_as_in_torch():
    assert [parse_device(name) for name in ("auto", "CPU", 1, "2", "cuda", "cuda:3")] == ["auto", "cpu", 1, 2, 0, 3]
    for name in ("cuda:", -1, "0,1", "mps", True):
        with pytest.raises(PipelineError, match="auto, cpu or a GPU"):
            parse_device(name)
