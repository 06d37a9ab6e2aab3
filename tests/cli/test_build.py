"""`build` and `inspect` as users run them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline.backends.tensorrt.engine import open_engine
from pipeline.cli import main
from pipeline.gpu import trt
from pipeline.gpu.device import gpu_count
from pipeline.graph.shapes import parse_shapes
from tests.support import DEMO, ROOT, SCENES, cli, fake_engine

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


@without_gpu
def test_without_a_gpu_build_says_that_it_built_nothing(exported, tmp_path, capsys):
    assert main(["build", str(exported(DEMO))]) == 0
    assert "No engine was built" in capsys.readouterr().err
    assert main(["build", str(exported(DEMO)), "-o", str(tmp_path / "x.engine")]) == 2
    assert "no NVIDIA GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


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
    assert main(["build", str(exported(DEMO)), *flags]) == 2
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


@pytest.mark.gpu
def test_build_takes_any_graph_and_a_plugin_library(fragment, tmp_path):
    library, engine = tmp_path / "plugin.so", tmp_path / "fragment.engine"
    source = '#include <stdio.h>\n__attribute__((constructor)) void load(void) { fputs("registered", stderr); }'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    shapes = "pixels:1x3x32x32:1x3x480x640:4x3x480x640"
    done = cli(
        "build", fragment, "-o", engine, "--shapes", shapes, "--plugin", library, "--opt-level", 0, "--workspace", 512
    )
    assert done.returncode == 0 and "registered" in done.stderr, done.stderr
    pixels = open_engine(engine, 0).inputs["pixels"]
    assert (pixels.least, pixels.usual, pixels.most) == ((1, 3, 32, 32), (1, 3, 480, 640), (4, 3, 480, 640))
    assert "cannot tell what the outputs" in cli("detect", ROOT / "samples/images", "--model", engine).stderr


def test_inspect_describes_models_and_the_machine(demo_model):
    text = cli("inspect", demo_model).stdout
    assert "4: circle, square" in text and "num_dets" in text
    assert ("compute capability" if gpu_count() else "no NVIDIA driver") in cli("inspect").stdout


def test_inspect_names_the_extra_that_is_missing(monkeypatch, capsys):
    monkeypatch.setattr("pipeline.cli.inspect._installed", lambda module: module != "av")
    assert main(["inspect"]) == 0 and "lacks av. For video: pip install '.[video]'" in capsys.readouterr().out


def test_a_gpu_without_tensorrt_gets_the_install_command(exported, tmp_path, monkeypatch, capsys):
    for module in ("build.workflow", "gpu.opening"):
        monkeypatch.setattr(f"pipeline.{module}.gpu_count", lambda: 1)
    monkeypatch.setattr("pipeline.gpu.device.gpu_count", lambda: 0)  # the pretended GPU has no driver to wake
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(trt, "api", trt.api.__wrapped__)
    model = exported(DEMO)
    detect = ["detect", ROOT / "samples", "--model"]
    for words in (
        ["build", model],
        [*detect, fake_engine(tmp_path / "x.engine", model)],
        [*detect, model, "--device", 0],
    ):
        assert main(list(map(str, words))) == 2 and "pip install '.[gpu]'" in capsys.readouterr().err


@without_gpu
def test_after_the_demo_a_users_photos_never_get_its_shapes(exported, tmp_path, monkeypatch, capsys):
    def run(line):
        status = main(line.split())
        said = capsys.readouterr()
        return status, said.out, said.err

    monkeypatch.chdir(tmp_path)
    for folder in ("weights", "samples", "images", "runs/detect/train/weights"):
        Path(folder).mkdir(parents=True)
    shutil.copy(DEMO, "weights")
    shutil.copy(exported(DEMO), "weights/demo.onnx")
    shutil.copy(SCENES[0], "samples")
    shutil.copy(SCENES[0], "images")
    assert run("detect samples/")[0] == 0
    assert run("detect images/")[:2] == (2, "")

    best = Path(shutil.copy(DEMO, "runs/detect/train/weights/best.pt"))
    graph = best.with_suffix(".onnx")
    assert run(f"export {best} --names cat,cat2,cat3,cat4")[0] == 0
    status, _, said = run("build")
    assert status == 2 and f"python -m pipeline build {graph}" in said
    status, results, said = run("detect images/")
    assert (status, results) == (2, "") and f"--model {graph}" in said
    status, results, _ = run(f"detect images/ --model {graph}")
    assert status == 0 and '"cat' in results

    best.write_bytes(b"trained further")
    status, results, said = run(f"detect images/ --model {graph}")
    assert (status, results) == (2, "") and f"python -m pipeline export {best}" in said
