"""`build`, `bench` and `inspect` as users run them, and the rule for ./weights."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline import PipelineError
from pipeline.backends.tensorrt.engine import open_engine
from pipeline.cli import main
from pipeline.gpu import trt
from pipeline.gpu.device import gpu_count
from pipeline.graph.shapes import parse_shapes
from pipeline.models import discover
from tests.support import ROOT, cli, data, fake_engine

without_gpu = pytest.mark.skipif(gpu_count() > 0, reason="is about machines without a GPU")


@pytest.fixture(scope="module")
def fragment(models_folder):
    """An inverted residual block of MobileNetV2, with every dimension but the channels dynamic."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        block (float[n,3,h,w] pixels) => (float[n,3,h,w] features) <float low = {0}, float high = {6}> {
            wide = Conv(pixels, expand)
            clipped = Clip(wide, low, high)
            mixed = Conv<group = 16, pads = [1, 1, 1, 1]>(clipped, depthwise)
            narrow = Conv(mixed, project)
            features = Add(pixels, narrow)
        }""")
    for name, shape in {"expand": (16, 3, 1, 1), "depthwise": (16, 1, 3, 3), "project": (3, 16, 1, 1)}.items():
        values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    if not (path := models_folder / "fragment.onnx").exists():
        onnx.save(model, path)
    return path


def bench(*words):
    done = cli("bench", "--json", "--seconds", 0.2, *words)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@without_gpu
def test_without_a_gpu_build_says_that_it_built_nothing(exported, tmp_path):
    done = cli("build", exported("yolov8n.pt"), "-o", tmp_path / "x.engine")
    assert done.returncode == 0 and "No engine was built" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--calib", "."], "--calib needs --int8"),
        (["-o", "x.onnx"], "must end in .engine"),
        (["--shapes", "images:1x3x640x640"], "--shapes is for graphs that are not"),
        (["--device", "99"], "there is no"),
    ],
)
def test_build_refuses_options_that_it_cannot_honour(exported, capsys, flags, message):
    assert main(["build", str(exported("yolov8n.pt")), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "is ?x3x?x?. Give its size: --shapes pixels:"),
        (["--shapes", "input:1x3x8x8"], "no input 'input'; it has pixels"),
        (["--shapes", "pixels:1x4x8x8"], "does not fit"),
        (["--shapes", "pixels:2x3x8x8:1x3x8x8:4x3x8x8"], "rise from MIN"),
        (["--shapes", "pixels"], "cannot read the shape"),
        (["--int8"], "needs to know the preprocessing"),
    ],
)
def test_any_graph_needs_fitting_shapes(fragment, capsys, flags, message):
    assert main(["build", str(fragment), *flags]) == 2
    assert message in capsys.readouterr().err


def test_input_names_may_hold_colons():
    assert parse_shapes(["in:0:1x3,b:1:2:4"]) == {"in:0": ((1, 3),) * 3, "b": ((1,), (2,), (4,))}


def test_bench_takes_any_onnx_graph(fragment):
    report = bench("--model", fragment, "--shapes", "pixels:2x3x48x64", "--layers")
    assert report["shapes"] == {"pixels": [2, 3, 48, 64]} and "Conv" in {layer["type"] for layer in report["layers"]}
    assert report["images_per_second"] == pytest.approx(2000 / report["latency_ms"]["median"])


@pytest.mark.gpu
def test_build_and_bench_take_any_graph_and_a_plugin_library(fragment, tmp_path):
    library, engine = tmp_path / "plugin.so", tmp_path / "fragment.engine"
    source = '#include <stdio.h>\n__attribute__((constructor)) void load(void) { fputs("registered", stderr); }'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    shapes = "pixels:1x3x32x32:1x3x480x640:4x3x480x640"
    done = cli(
        "build", fragment, "-o", engine, "--shapes", shapes, "--plugin", library, "--opt-level", 0, "--workspace", 512
    )
    assert done.returncode == 0 and "registered" in done.stderr, done.stderr
    assert bench("--model", engine, "--plugin", library)["shapes"] == {"pixels": [1, 3, 480, 640]}
    assert bench("--model", engine, "--shapes", "pixels:3x3x64x32")["shapes"] == {"pixels": [3, 3, 64, 32]}
    assert "takes shapes from" in cli("bench", "--model", engine, "--batch", 5).stderr
    assert "cannot tell what the outputs" in cli("detect", ROOT / "samples/images", "--model", engine).stderr


@pytest.mark.gpu
def test_bench_times_the_layers_of_an_engine_with_auxiliary_streams(exported, tmp_path, monkeypatch):
    def with_streams(builder, new_config=trt.new_config):
        (config := new_config(builder)).max_aux_streams = 3
        return config

    monkeypatch.setattr(trt, "new_config", with_streams)
    graph, engine = exported(ROOT / "weights" / "demo.pt"), tmp_path / "streams.engine"
    assert main(["build", str(graph), "-o", str(engine), "--opt-level", "0"]) == 0
    assert open_engine(engine, 0).take().num_aux_streams > 0
    layers = bench("--model", engine, "--layers")["layers"]
    assert sum(layer["ms"] > 0 and "Convolution" in layer["type"] for layer in layers) > 5


def test_bench_splits_the_way_from_files_to_records(runnable):
    report = bench("--model", runnable("yolov8n.pt"), data("coco-calib"), "--layers")
    assert list(report["stage_ms_per_image"]) == ["read", "decode", "preprocess", "inference", "write"]
    assert min(report["stage_ms_per_image"].values()) > 0 and 0 < report["overhead_share"]["total"] < 1
    assert report["latency_ms"]["min"] <= report["latency_ms"]["median"] <= report["latency_ms"]["p99"]
    assert ("fp16" if "split_ms" in report else "fp32") in {layer["precision"] for layer in report["layers"]}


def test_inspect_describes_models_and_the_machine(runnable):
    assert "80: person, bicycle" in (text := cli("inspect", runnable("yolov8n.pt")).stdout) and "num_dets" in text
    assert ("compute capability" if gpu_count() else "no NVIDIA driver") in cli("inspect").stdout


def test_inspect_names_the_extra_that_is_missing(monkeypatch, capsys):
    monkeypatch.setattr("pipeline.cli.inspect._installed", lambda module: module != "av")
    assert main(["inspect"]) == 0 and "lacks av. For video: pip install '.[video]'" in capsys.readouterr().out


def test_a_gpu_without_tensorrt_gets_the_install_command(exported, tmp_path, monkeypatch, capsys):
    for module in ("gpu.device", "backends.tensorrt.engine"):
        monkeypatch.setattr(f"pipeline.{module}.gpu_count", lambda: 1)
    for module in ("cli.detect", "detector"):
        monkeypatch.setattr(f"pipeline.{module}.wake", lambda ordinal: None)  # the pretended GPU has no driver
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(trt, "api", trt.api.__wrapped__)
    model = exported("yolov8n.pt")
    detect = ["detect", ROOT / "samples", "--model"]
    for words in (
        ["build", model],
        [*detect, fake_engine(tmp_path / "x.engine", model)],
        [*detect, model, "--device", 0],
    ):
        assert main(list(map(str, words))) == 2 and "pip install '.[gpu]'" in capsys.readouterr().err


@pytest.fixture
def weights(exported, tmp_path, monkeypatch):
    """./weights after `export` and `build`, on a machine with a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(discover, "gpu_count", lambda: 1)
    (folder := Path("weights")).mkdir()
    files = [shutil.copyfile(f, folder / f.name) for f in (data("weights", "yolov8n.pt"), exported("yolov8n.pt"))]
    files += [
        fake_engine(folder / "yolov8n.engine", files[1]),
        shutil.copyfile(ROOT / "weights/demo.pt", folder / "demo.pt"),
    ]
    for age, file in enumerate(files):
        os.utime(file, (age, age))
    return files


def test_each_command_takes_the_newest_file_that_fits(weights):
    checkpoint, graph, engine, _ = weights
    assert [discover.model_for(verb, None) for verb in ("export", "build", "detect")] == [checkpoint, graph, engine]
    assert discover.model_for("detect", None, "cpu") == graph
    graph.touch()
    assert discover.model_for("detect", None) == engine


def test_detect_never_takes_a_stale_file(weights, exported):
    checkpoint, graph, engine, _ = weights
    shutil.copyfile(exported("yolov8n.pt", "--nms", "runtime"), graph)
    engine.touch()
    assert discover.model_for("detect", None) == graph
    checkpoint.write_bytes(b"trained further")
    for verb in ("build", "detect"):
        with pytest.raises(PipelineError, match="no up-to-date"):
            discover.model_for(verb, None)


def test_a_damaged_file_is_passed_over(weights):
    checkpoint, graph, engine, _ = weights
    graph.with_name("bad.onnx").write_bytes(graph.read_bytes()[:1000])
    assert [discover.model_for(verb, None) for verb in ("export", "build", "detect")] == [checkpoint, graph, engine]


@without_gpu
def test_a_calibrated_graph_replaces_no_foreign_file(exported, fragment, tmp_path, capsys):
    theirs = shutil.copyfile(fragment, tmp_path / "q.int8.onnx")
    assert main(["build", str(exported("yolov8n.pt")), "--int8", "-o", str(tmp_path / "q.engine")]) == 2
    assert "would replace" in capsys.readouterr().err and theirs.read_bytes() == fragment.read_bytes()


def test_an_int8_engine_finds_only_its_true_twin(weights):
    _, graph, engine, _ = weights
    assert discover.fp16_twin(fake_engine(engine.with_name("a.engine"), graph, precision="int8")) == engine
    assert discover.fp16_twin(fake_engine(engine.with_name("b.engine"), graph, precision="int8", opt_level=0)) is None
