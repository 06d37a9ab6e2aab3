import argparse
import os
import pathlib
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.errors import PipelineError
from pipeline.export.checkpoints.load import load
from pipeline.export.checkpoints.trace import open_checkpoint
from tests import seeded
from tests.seeded import Call
from tests.support import ROOT, data


class MyAttention(nn.Module):
    pass


@pytest.fixture
def model():
    return seeded.classic_model()


def test_a_call_is_refused_by_name_and_not_made(model, tmp_path):
    marker = tmp_path / "ran"
    path = seeded.save_classic({"model": model, "note": Call(os.mkdir, str(marker))}, tmp_path / "m.pt")
    with pytest.raises(PipelineError, match=r"needs posix\.mkdir"):
        load(path)
    assert not marker.exists()


def test_getattr_reaches_nothing_but_a_forward_method(model, tmp_path):
    path = seeded.save_classic({"model": model, "note": Call(getattr, nn.Conv2d, "__init__")}, tmp_path / "m.pt")
    with pytest.raises(PipelineError, match="'__init__', which is never looked up"):
        load(path)


def test_an_allowed_class_is_never_constructed(model, tmp_path):
    # This constructor would raise.
    path = seeded.save_classic({"model": model, "note": Call(nn.Conv2d, -1, -1, "x")}, tmp_path / "m.pt")
    assert load(path).model.names == model.names


def test_a_layer_gets_no_callables_hooks_or_replaced_methods(model, tmp_path):
    images, first = torch.rand(1, 3, 32, 32), model.model[0]
    wanted = model(images)
    first.register_forward_hook(nn.Conv2d)
    vars(first).update(forward=bytearray, train=nn.Conv2d, helper=nn.Conv2d, helpers=[{"deep": bytearray}])
    first.conv.weight.note = nn.Conv2d
    loaded = load(seeded.save_classic(model, tmp_path / "m.pt")).model
    first = loaded.model[0]
    assert (first.helper, first.helpers, vars(first.conv.weight)) == (None, [{"deep": None}], {})
    assert not {"forward", "train"} & set(vars(first))
    torch.testing.assert_close(loaded(images), wanted)


def test_a_layer_that_contains_itself_is_refused(model, tmp_path):
    model.model[0].act = model.model[0]
    with pytest.raises(PipelineError, match="do not run"):
        open_checkpoint(seeded.save_classic(model, tmp_path / "m.pt"))


def test_ema_is_preferred(model, tmp_path):
    other = seeded.classic_model(classes=5)
    assert len(load(seeded.save_classic({"model": model, "ema": other}, tmp_path / "a.pt")).model.names) == 5
    assert len(load(seeded.save_classic({"model": model, "ema": None}, tmp_path / "b.pt")).model.names) == 2


def test_what_trainers_save_beside_the_model(model, tmp_path):
    model.model[-1].nc = np.int64(2)
    model.criterion = nn.BCEWithLogitsLoss()
    content = {
        "model": nn.SyncBatchNorm.convert_sync_batchnorm(model).half(),
        "best_fitness": np.array([0.5]),
        "optimizer": torch.optim.SGD(model.parameters()).state_dict(),
        "opt": argparse.Namespace(imgsz=96, weights=pathlib.PureWindowsPath("C:/runs/last.pt")),
    }
    network, _ = open_checkpoint(seeded.save_classic(content, tmp_path / "last.pt"))
    assert (network.canvas.height, network.names) == (96, ("thing0", "thing1"))


def unknown_layer(path, model):
    model.model[3] = MyAttention()
    seeded.save_classic({"model": model}, path)


def classifier(path, _):
    from torchvision.models import squeezenet1_1

    torch.save(squeezenet1_1(), path)


def torchscript(path, _):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(nn.ReLU(), torch.zeros(1)).save(path)


def damaged_pickle(path, _):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("m/data.pkl", b"\x80\x02}q")


def grey(path, model):
    model.model[0].conv = nn.Conv2d(1, 8, 3, 2, 1)
    seeded.save_classic(model, path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (unknown_layer, r"needs [\w.]*MyAttention, which is not among the known layers"),
        (classifier, "image classifier"),
        (torchscript, "TorchScript"),
        (damaged_pickle, "damaged"),
        (grey, "1-channel images"),
        (lambda path, model: torch.save(model.state_dict(), path), "state dict"),
        (lambda path, model: torch.save({"model": model.state_dict()}, path), "state dict"),
        (lambda path, _: torch.save(nn.Conv2d(3, 3, 1), path), "no YOLO"),
        (lambda path, _: torch.save({}, path, _use_new_zipfile_serialization=False), "before 1.6"),
        (lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "git lfs pull"),
        (lambda path, _: path.write_text("<!DOCTYPE html>"), "no PyTorch checkpoint"),
        (lambda path, _: path.touch(), "empty or cut short"),
        (lambda path, model: path.write_bytes(seeded.save_classic(model, path).read_bytes()[:9000]), "cut short"),
        (lambda path, _: zipfile.ZipFile(path, "w").close(), "Unpack it"),
    ],
)
def test_files_that_are_no_detector(model, tmp_path, write, message):
    write(tmp_path / "m.pt", model)
    with pytest.raises(PipelineError, match=message):
        open_checkpoint(tmp_path / "m.pt")


def test_ultralytics_classifiers_and_layers_that_download(tmp_path):
    seeded.import_ultralytics()
    from ultralytics.nn.modules import Classify, TorchVision

    for content, message in ((Classify(8, 2), "image classifier"), (Call(TorchVision), "needs .*TorchVision")):
        torch.save({"model": content}, tmp_path / "m.pt")
        with pytest.raises(PipelineError, match=message):
            load(tmp_path / "m.pt")


def test_ultralytics_is_imported_only_for_its_own_files_and_stays_offline_and_silent(tmp_path):
    program = """
import sys
from pathlib import Path

def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        print(event)
        raise OSError("no network in this test")

sys.addaudithook(guard)
from pipeline.export.checkpoints.trace import open_checkpoint
open_checkpoint(Path(sys.argv[1]))
assert "ultralytics" not in sys.modules
open_checkpoint(Path(sys.argv[2]), (64, 64))
assert not sys.modules["ultralytics.utils"].AUTOINSTALL
"""
    files = [seeded.classic_checkpoint(tmp_path), data("weights", "yolov8n.pt")]
    env = {k: v for k, v in os.environ.items() if not k.startswith("YOLO_")} | {"YOLO_CONFIG_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program, *files], cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
