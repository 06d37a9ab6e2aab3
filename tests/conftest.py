"""Fixtures that make models once per run.

Set PIPELINE_TEST_MODELS to a folder to keep exported files and engines between runs.
"""

import functools
import hashlib
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from pipeline.cli import main
from pipeline.files import sha256
from tests.support import DEMO, data

loggers = {}  # TensorRT keeps the first logger that it is given for good


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from pipeline.gpu.device import gpu_count

        if not gpu_count():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone. With kept models the cache is kept too, for its kernel timings."""
    kept = os.environ.get("PIPELINE_TEST_MODELS")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(Path(kept, "cache").resolve() if kept else tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def models_folder(tmp_path_factory):
    folder = Path(os.environ.get("PIPELINE_TEST_MODELS") or tmp_path_factory.mktemp("models"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def made(models_folder, tmp_path_factory):
    """made("export", source, ".onnx", *flags): the output of a command, which runs only once."""

    def make(command, source, suffix, *flags):
        words = [flag.name if isinstance(flag, Path) else str(flag) for flag in flags]
        if source.parent != models_folder and source.is_relative_to(tmp_path_factory.getbasetemp()):
            words.append(sha256(source))  # a test's own file, whose name another test may use for another model
        tag = "-" + hashlib.sha256(" ".join(words).encode()).hexdigest()[:6] if words else ""
        target = models_folder / f"{source.stem}{tag}{suffix}"
        with FileLock(f"{target}.lock"):  # runs side by side may share the folder
            if not target.exists():
                assert main([command, str(source), "-o", str(target), *map(str, flags)]) == 0
        return target

    return make


@pytest.fixture(scope="session")
def exported(made, checkpoint_of):
    """exported("yolov8n.pt", "--nms", "runtime"): an ONNX file from the test data's weights, a path or a layout."""

    def export(source, *flags):
        if not isinstance(source, Path):
            source = data("weights", source) if "." in source else checkpoint_of(source)
        return made("export", source, ".onnx", *flags)

    return export


@pytest.fixture(scope="session")
def checkpoint_of(models_folder):
    """checkpoint_of("yolo26n"): one of Ultralytics' layouts with seeded weights, the same each time it is asked for."""

    @functools.cache
    def make(layout, **overrides):
        from tests import seeded

        return seeded.ultralytics_checkpoint(models_folder, layout, **overrides)

    return make


@pytest.fixture(scope="session")
def built(made):
    """built(onnx, "--fp32"): an engine at optimisation level 0. For tests marked `gpu`."""
    return lambda source, *flags: made("build", source, ".engine", "--opt-level", 0, *flags)


@pytest.fixture(scope="session")
def tuned(made):
    """tuned(onnx): an engine at the default level, as users get it. It takes minutes without a timing cache."""
    return lambda source, *flags: made("build", source, ".engine", *flags)


@pytest.fixture(scope="session", params=["onnx", pytest.param("engine", marks=pytest.mark.gpu)])
def runnable(request, exported, built):
    """Like `exported`, but once for each back end: the ONNX file, and its FP16 engine at level 0."""
    return exported if request.param == "onnx" else lambda *recipe: built(exported(*recipe))


@pytest.fixture(scope="session", params=["onnx", pytest.param("engine", marks=pytest.mark.gpu)])
def demo_model(request, exported, tuned):
    """The demo model with all defaults, once for each back end: the ONNX file, and its default-level engine."""
    return exported(DEMO) if request.param == "onnx" else tuned(exported(DEMO))


@pytest.fixture(scope="session")
def ultralytics_onnx(models_folder):
    """yolov8n as Ultralytics' own exporter writes it."""
    if not (target := models_folder / "theirs.onnx").exists():
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
        from ultralytics import YOLO

        checkpoint = shutil.copyfile(data("weights", "yolov8n.pt"), target.with_suffix(".pt"))
        YOLO(checkpoint).export(format="onnx", opset=17, simplify=False, device="cpu")
    return target


@pytest.fixture
def use_tensorrt(monkeypatch):
    """use_tensorrt("tensorrt_rtx"): put one of NVIDIA's other builds of TensorRT in its place."""
    from pipeline.gpu import trt

    def use(name):
        module = pytest.importorskip(name)
        monkeypatch.setattr(trt, "api", lambda: module)
        monkeypatch.setattr(trt, "logger", loggers.setdefault(name, functools.cache(trt.logger.__wrapped__)))
        return module

    return use
