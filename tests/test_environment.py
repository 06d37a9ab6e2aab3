"""Hints, `inspect` and the choice of an extra, on machines with other packages, drivers, GPUs and shells."""

import ctypes
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pipeline import environment, errors
from pipeline.cli import main
from pipeline.errors import PipelineError
from pipeline.gpu import device, trt
from scripts import choose_extra
from tests.sites import make_site
from tests.support import ROOT


class Driver:
    """Answers as NVIDIA's driver does, for one GPU."""

    def __init__(self, version, capability):
        self.cuInit = lambda flags: 0
        self.cuDriverGetVersion = lambda out: self.answer(out, version)
        self.cuDeviceGetCount = lambda out: self.answer(out, 1)
        self.cuDeviceGet = lambda out, ordinal: self.answer(out, ordinal)
        self.capability = capability

    def cuDeviceGetAttribute(self, out, attribute, gpu):
        names = pytest.importorskip("cuda.bindings.driver").CUdevice_attribute
        part = names(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return self.answer(out, self.capability[["MAJOR", "MINOR"].index(part)])

    @staticmethod
    def answer(out, value):
        out._obj.value = value
        return 0


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine(*packages, cuda=12040): pretend that only these are installed, beside this driver and GPU."""

    def pretend(*packages, cuda=13000, capability=(8, 9), jetson=False, tensorrt="11.4.0"):
        site = make_site(tmp_path / "site", *packages)
        monkeypatch.setattr(environment, "sys", SimpleNamespace(path=[str(site)]))
        monkeypatch.setattr(environment, "_JETSON_RELEASE", site if jetson else site / "missing")
        driver = Driver(cuda, capability)
        with_driver = SimpleNamespace(**{**vars(ctypes), "CDLL": lambda name: driver})
        for module in (environment, device):
            monkeypatch.setattr(module, "ctypes", with_driver)
        monkeypatch.setattr(trt, "require", lambda *_: SimpleNamespace(__version__=tensorrt))
        forget()

    caches = (environment.driver_cuda, device.gpu_count, trt.api)

    def forget():
        for cached in caches:
            cached.cache_clear()

    yield pretend
    forget()


@pytest.mark.parametrize(
    ("packages", "settings", "extra"),
    [
        ([], {}, "gpu"),
        ([], {"cuda": 12040}, "gpu-cu12"),
        (["tensorrt-cu12"], {"cuda": 12040}, "gpu-cu12"),
        (["system:tensorrt"], {}, "gpu-system"),
        (["system:tensorrt"], {"cuda": 12060, "capability": (8, 7), "jetson": True}, "gpu-system-cu12"),
        (["system:tensorrt"], {"cuda": 12010, "capability": (6, 1), "tensorrt": "8.6.1"}, "gpu-system-cu12"),
        (["tensorrt-cu12"], {"cuda": 12040, "capability": (7, 0), "tensorrt": "10.4.0"}, "gpu-cu12"),
    ],
)
def test_hints_and_scripts_take_the_extra_that_fits(machine, packages, settings, extra, capsys):
    machine(*packages, **settings)
    with pytest.raises(PipelineError) as raised:
        errors.require("no_such_module", "gpu")
    assert f"pip install '.[{extra}]'" in str(raised.value)
    choose_extra.main()
    assert capsys.readouterr().out == f"{extra}\n"


@pytest.mark.parametrize(
    ("packages", "settings", "needed"),
    [
        ([], {"cuda": 11040}, "driver 525 or later"),
        ([], {"capability": (6, 1)}, "needs 7.5 or more"),
        (["tensorrt-cu12"], {"capability": (7, 0), "tensorrt": "10.5.0"}, "needs 7.5 or more"),
        (["tensorrt-cu12"], {"capability": (6, 1), "tensorrt": "10.0.1"}, "needs 7.0 or more"),
        (["tensorrt-cu13"], {"cuda": 12080}, "then pip install '.[gpu-cu12]'"),
        (["system:tensorrt"], {"tensorrt": "8.5.2"}, "older than 8.6"),
        ([], {"jetson": True}, "--system-site-packages"),
    ],
)
def test_a_machine_that_cannot_have_engines_is_told_what_it_needs(machine, packages, settings, needed, capsys):
    machine(*packages, **settings)
    with pytest.raises(PipelineError) as raised:
        trt.check_gpu("A card", device.compute_capability(0))
    assert needed in str(raised.value)
    choose_extra.main()
    printed = capsys.readouterr()
    assert printed.out == "" and "Running on the CPU" in printed.err and needed in printed.err


def test_the_extra_is_chosen_before_anything_is_installed():
    done = subprocess.run([sys.executable, "-SE", "-m", "scripts.choose_extra"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_export_hint_keeps_a_systems_opencv(machine):
    machine("system:cv2")
    assert "pip install --no-deps ultralytics" in errors.install_command("export")


def test_inspect_names_twins_that_clash(machine, monkeypatch, capsys):
    machine("opencv-python", "opencv-python-headless", "onnxruntime-gpu", "system:tensorrt", cuda=12040)
    monkeypatch.setattr(device, "gpu_count", lambda: 0)
    assert main(["inspect"]) == 0
    rows = {line[:12].strip(): line[13:] for line in capsys.readouterr().out.splitlines()}
    assert rows["OpenCV"].startswith("CLASH")
    assert rows["OpenCV"].endswith(
        "pip uninstall opencv-python-headless opencv-python, then pip install --no-deps opencv-python==1.0"
    )
    assert rows["ONNX Runtime"] == "onnxruntime-gpu 1.0"
    assert rows["TensorRT"] == "this system's own build"
    assert "gpu-system-cu12" in rows["driver"]


def test_twins_in_two_folders_and_condas_aliases_do_not_clash(tmp_path):
    venv = make_site(tmp_path / "venv", "opencv-python-headless")
    system = make_site(tmp_path / "system", "opencv-python")
    assert environment.providers("cv2", [str(venv), str(system)]) == [("opencv-python-headless", "1.0")]
    conda = make_site(tmp_path / "conda", "opencv-python", "opencv-python-headless", installer="conda")
    assert environment.providers("cv2", [str(conda)]) == []


def test_a_folder_that_an_uninstall_left_is_no_module(tmp_path):
    (tmp_path / "cv2").mkdir()
    assert environment.providers("cv2", [str(tmp_path)]) is None


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\models\best.pt", r"C:\models\best.pt"),
        (r"C:\My models\Bob's.pt", r'''"C:\My models\Bob's.pt"'''),
        ("R&D.onnx", '"R&D.onnx"'),
        ("D:\\my images\\", '"D:\\my images\\\\"'),
        ('a "b"', '"a ""b"""'),
        ("", '""'),
    ],
)
def test_commands_can_be_pasted_into_either_shell(word, quoted, monkeypatch):
    monkeypatch.setattr(errors, "sys", SimpleNamespace(platform="linux"))
    assert shlex.split(errors.command("build", word))[3:] == ["build", word]
    monkeypatch.setattr(errors, "sys", SimpleNamespace(platform="win32"))
    assert errors.command("build", word) == f"python -m pipeline build {quoted}"
    assert errors.install_command("video").startswith('pip install ".[video]"')


WITHOUT_POSIX = """
import importlib, os, pkgutil, signal, sys
import pipeline
from pipeline.errors import PipelineError

def import_all():
    for module in pkgutil.walk_packages(pipeline.__path__, "pipeline."):
        if not module.name.startswith(("pipeline.__main__", "pipeline.export.")):  # the latter would take torch
            try:
                importlib.import_module(module.name)
            except PipelineError:  # an extra is missing
                pass

import_all()  # the libraries, which know what system they are really on
for name in [name for name in sys.modules if name.startswith("pipeline.")]:
    del sys.modules[name]
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "uvloop"]))
for name in "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1 pthread_sigmask".split():
    delattr(signal, name)
for name in "O_DIRECTORY O_NOFOLLOW O_NONBLOCK fork getuid killpg pread register_at_fork sched_getaffinity".split():
    delattr(os, name)
import_all()
sys.exit(importlib.import_module("pipeline.cli").main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="takes away what Linux has")
def test_all_imports_and_detect_runs_without_what_windows_lacks(exported, tmp_path):
    words = ["detect", ROOT / "samples/images", "--model", exported(ROOT / "weights/demo.pt")]
    words += ["--out", tmp_path / "results.jsonl", "--draw", tmp_path / "drawn"]
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == len(list(ROOT.glob("samples/images/*")))
