import importlib.util
import json

import numpy as np
from PIL import Image

from pipeline import demo
from pipeline.backends import describe
from pipeline.cli import main
from pipeline.files import sha256
from pipeline.spec import Canvas
from tests.support import ROOT, cli

CHECKPOINT, SAMPLES = ROOT / "weights" / "demo.pt", ROOT / "samples"


def test_the_hash_is_that_of_the_checkpoint():
    assert sha256(CHECKPOINT) == demo.SHA256


def test_the_demo_stays_small():
    assert CHECKPOINT.stat().st_size < 1.5e6
    assert sum(file.stat().st_size for file in SAMPLES.rglob("*") if file.is_file()) < 1e6


def test_the_demo_finds_the_shapes_in_float_and_in_int8(exported, tmp_path, capsys, monkeypatch):
    model, int8 = exported(CHECKPOINT), tmp_path / "q.int8.onnx"
    assert describe(model).canvas == Canvas(256, 256)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the calibrated graph, not an engine
    done = cli("build", model, "--int8", "--calib", SAMPLES / "images", "-o", int8)
    assert done.returncode == 0, done.stderr
    capsys.readouterr()
    assert main(["eval", "--model", str(model), str(int8), "--data", str(SAMPLES / "data.yaml"), "--json"]) == 0
    plain, calibrated = json.loads(capsys.readouterr().out)["models"]
    assert min(plain["map50"], calibrated["map50"]) > 0.9
    assert calibrated["map50_95"] > plain["map50_95"] - 0.03


def test_the_script_makes_these_samples_and_the_same_checkpoint_twice(exported, tmp_path):
    import torch

    found = importlib.util.spec_from_file_location("make_demo", ROOT / "scripts" / "make_demo.py")
    found.loader.exec_module(script := importlib.util.module_from_spec(found))
    script.write_samples(tmp_path)
    for file in SAMPLES.rglob("*.*"):
        made = tmp_path / file.relative_to(SAMPLES)
        if file.suffix == ".jpg":  # encoders differ a little between versions
            assert abs(np.asarray(Image.open(made), float) - Image.open(file)).mean() < 1
        else:
            assert made.read_text() == file.read_text()

    threads = torch.get_num_threads()
    first, second = (script.checkpoint(script.train(3)) for _ in range(2))
    torch.set_num_threads(threads)
    assert first == second
    (tmp_path / "short.pt").write_bytes(first)
    assert describe(exported(tmp_path / "short.pt")).names == script.NAMES
