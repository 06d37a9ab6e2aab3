import argparse
import collections
import os
import pathlib
import random
import subprocess
import sys
import types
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


class Options(dict):
    """A dict with attributes, as several configuration libraries have."""

    class Nested(list):
        pass


def leave_marker(path):
    pathlib.Path(path).touch()


def saved_and_loaded(content, folder, **options):
    return load(seeded.save_classic(content, folder / "m.pt", **options))


def assert_same_model(loaded, model):
    images = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(loaded(images), model(images), rtol=0, atol=0)


def test_a_file_that_reaches_the_operating_system_is_refused_and_nothing_is_run(model, tmp_path):
    marker = tmp_path / "ran"
    with pytest.raises(PipelineError, match=r"needs posix\.mkdir"):
        saved_and_loaded({"model": model, "note": Call(os.mkdir, str(marker))}, tmp_path)
    assert not marker.exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_settings_may_hold_anything_and_nothing_of_it_is_run(model, tmp_path, protocol):
    marker = tmp_path / "ran"
    settings = Options(
        imgsz=96,
        call=Call(leave_marker, str(marker)),
        attribute=Call(getattr, nn.Conv2d, "__init__"),
        generators=[np.random.default_rng(0), random.Random(0)],
        containers=[Options.Nested([1, 2]), collections.deque([1]), collections.defaultdict(list, a=[1]), {b"a"}],
        layer=MyAttention(),
    )
    model.args = settings
    model.criterion = MyAttention()
    checkpoint = saved_and_loaded({"model": model, "train_args": settings}, tmp_path, pickle_protocol=protocol)
    assert (checkpoint.trained_size, checkpoint.model.args, marker.exists()) == (96, None, False)
    assert_same_model(checkpoint.model, model)


@pytest.mark.parametrize("size", [96, [64, 96]])
def test_settings_in_omegaconf(model, tmp_path, size):
    model.args = pytest.importorskip("omegaconf").OmegaConf.create({"imgsz": size, "data": "coco.yaml"})
    assert saved_and_loaded({"model": model, "train_args": model.args}, tmp_path).trained_size == size


def test_a_stock_checkpoint_with_augmentations_in_its_settings(exported):
    assert exported(data("cases", "augmentations-in-settings.pt")).is_file()


@pytest.mark.parametrize(
    "plant",
    [
        lambda model, value: setattr(model.model[0].conv, "helper", {"deep": [value]}),
        lambda model, value: vars(model.model[0]).update(forward=value),
        lambda model, value: vars(model).update(forward=value),
        lambda model, value: model.model[0].register_forward_hook(value),
        lambda model, value: model.register_forward_pre_hook(value),
        lambda model, value: model._modules.update(extra=value),
    ],
    ids=["attribute", "method", "model's method", "hook", "model's hook", "further layer"],
)
def test_an_unknown_name_in_the_model_is_refused_and_not_run(model, tmp_path, plant):
    marker = tmp_path / "ran"
    model.args = Call(leave_marker, str(marker))  # being among the settings too does not excuse it
    plant(model, model.args)
    with pytest.raises(PipelineError, match=r"needs [\w.]*leave_marker"):
        saved_and_loaded({"model": model}, tmp_path)
    assert not marker.exists()


def test_getattr_reaches_nothing_but_a_forward_method(model, tmp_path):
    model.model[0].forward = Call(getattr, nn.Conv2d, "__init__")
    with pytest.raises(PipelineError, match=r"needs builtins\.getattr"):
        saved_and_loaded(model, tmp_path)


def test_a_fused_model_as_dill_spells_it(model, tmp_path, monkeypatch):
    """dill names built-in types through a function of its own, and a bound method as a type, a function and a layer."""

    def load_type(name):
        raise AssertionError(f"{name} was looked up")

    load_type.__module__, load_type.__qualname__ = "dill._dill", "_load_type"
    monkeypatch.setitem(sys.modules, "dill", types.ModuleType("dill"))
    monkeypatch.setitem(sys.modules, "dill._dill", types.SimpleNamespace(_load_type=load_type))
    first = model.model[0]
    first.forward = Call(Call(load_type, "MethodType"), Call(getattr, type(first), "forward_fuse"), first)
    first.kept = Call(Call(load_type, "set"), [1, 2])
    loaded = saved_and_loaded({"model": model, "note": Call(load_type, "PartialType")}, tmp_path).model.model[0]
    assert (vars(loaded)["forward"], loaded.kept) == (loaded.forward_fuse, {1, 2})


def test_tensors_of_every_kind_come_back(model, tmp_path):
    whole = torch.arange(24).view(4, 6)
    tensors = [whole, whole[1:, 2::2].T, torch.tensor(3), torch.zeros(0, 2), torch.tensor([True]), whole.bfloat16()]
    tensors[2].note = "with an attribute"
    model.model[0].tensors = tensors
    loaded = saved_and_loaded(model, tmp_path).model.model[0].tensors
    torch.testing.assert_close(loaded, [*tensors[:-1], whole.float()])


@pytest.mark.parametrize(("offset", "shape", "strides"), [(0, (5,), (1,)), (-1, (2,), (1,)), (0, (3,), (2**62,))])
def test_a_tensor_that_lies_outside_its_storage(model, tmp_path, offset, shape, strides):
    storage = torch.zeros(4)._typed_storage()
    model.model[0].extra = Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})
    with pytest.raises(PipelineError, match="damaged"):
        saved_and_loaded(model, tmp_path)


def test_an_allowed_class_is_never_constructed(model, tmp_path):
    # This constructor would raise.
    model.model[0].spare = Call(nn.Conv2d, -1, -1, "x")
    assert saved_and_loaded(model, tmp_path).model.names == model.names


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


def multispectral(path, model):
    model.model[0].conv = nn.Conv2d(12, 8, 3, 2, 1)
    seeded.save_classic(model, path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (unknown_layer, r"needs [\w.]*MyAttention, which is not among the known layers"),
        (classifier, "image classifier"),
        (torchscript, "TorchScript"),
        (damaged_pickle, "damaged"),
        (multispectral, "12-channel images"),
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
    files = [seeded.classic_checkpoint(tmp_path), seeded.ultralytics_checkpoint(tmp_path, "yolov8n")]
    env = {k: v for k, v in os.environ.items() if not k.startswith("YOLO_")} | {"YOLO_CONFIG_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program, *files], cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
