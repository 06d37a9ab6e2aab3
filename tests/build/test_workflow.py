"""`build_engine` from the ONNX file to the files on disk, with TensorRT-RTX standing in for a GPU."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline import PipelineError
from pipeline.build import attempts, builder, monitor, workflow
from pipeline.build.workflow import build_engine
from pipeline.cli import main
from pipeline.files import sha256
from pipeline.models.files import EngineFile
from pipeline.ownership import MANIFEST
from pipeline.spec import Origin
from tests.support import DEMO, ROOT, SCENES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorRT-RTX has no use for a timing cache


@pytest.fixture
def model(exported, tmp_path, monkeypatch):
    """m.onnx in the working folder, on a machine without a GPU."""
    path = exported(DEMO, "--nms", "runtime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(workflow, "gpu_count", lambda: 0)
    return Path(shutil.copy(path, "m.onnx"))


@pytest.fixture
def gpu(model, api, monkeypatch):
    card = SimpleNamespace(name="An Ada", compute_capability="8.9", current=nullcontext, memory=lambda: (0, 0))
    monkeypatch.setattr(workflow, "gpu_count", lambda: 1)
    monkeypatch.setattr(workflow, "open_gpu", lambda ordinal: card)
    monkeypatch.setattr(workflow, "_baseline", lambda *_: None)  # nothing can run these engines


@pytest.fixture
def plans(gpu, monkeypatch):
    """The plans built so far. They are a few bytes, since only the files matter."""
    built = []

    def build_plan(*_):
        built.append(f"plan {len(built)}".encode())
        return built[-1]

    monkeypatch.setattr(attempts, "build_plan", build_plan)
    return built


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_keywords_reach_the_engine(model, gpu):
    engine = build_engine("m.onnx", fp32=True, batch=2, opt_level=1, workspace=256, triton="models")
    assert engine == Path("m.fp32.engine")
    made = EngineFile.read(engine).sidecar
    assert (made.precision, made.batch, made.opt_level, made.gpu) == ("fp32", 2, 1, "An Ada")
    assert made.origin == Origin("m.onnx", sha256(model))
    assert Path("models/m.fp32/1/model.plan").read_bytes() == engine.read_bytes()
    assert len(list(Path("cache").rglob("An-Ada-*.cache"))) == 1


def test_a_portable_engine_says_so_and_has_timings_of_its_own(model, gpu, monkeypatch):
    given = []
    monkeypatch.setattr(attempts, "build_plan", lambda *arguments: given.append(arguments[3]) or b"plan")
    for flags in ([], ["--portable"]):
        assert main(["build", "m.onnx", *flags]) == 0
        assert EngineFile.read(Path("m.engine")).sidecar.portable == given[-1].portable == bool(flags)
    assert given[0].timing_cache != given[1].timing_cache
    assert "--portable" in str(EngineFile.read(Path("m.engine")).unusable("it is damaged"))


def test_portable_is_refused_by_a_tensorrt_that_would_ignore_it(model, gpu):
    with pytest.raises(PipelineError, match="cannot build portable engines"):
        build_engine(model, portable=True)
    assert not Path("m.engine").exists()


@pytest.mark.parametrize(("capability", "is_jetson"), [("7.5", False), ("8.7", True)])
def test_portable_is_refused_where_tensorrt_lacks_it(model, plans, monkeypatch, capability, is_jetson):
    workflow.open_gpu(0).compute_capability = capability
    monkeypatch.setattr("pipeline.gpu.trt.is_jetson", lambda: is_jetson)
    with pytest.raises(PipelineError, match="portable=True needs an Ampere or later GPU"):
        build_engine(model, portable=True)
    assert not plans


def test_int8_is_built_from_the_float_model_or_from_its_calibrated_graph(model, plans):
    calibration = {"int8": True, "calib": str(SCENES[0].parent), "calib_images": 8, "max_float": 0}
    graph = build_engine(model, output="m.int8.onnx", **calibration)
    assert not plans
    for source, options in ((model, calibration), (graph, {})):
        assert build_engine(source, **options) == Path("m.int8.engine")
        made = EngineFile.read(Path("m.int8.engine")).sidecar
        assert (made.precision, made.origin.name, made.spec.quantized_from.name) == ("int8", source.name, "m.onnx")
    with pytest.raises(PipelineError, match="For fp16=True, give the float model"):
        build_engine(graph, fp16=True)


def test_without_a_gpu_the_model_stands_in_unless_an_engine_is_named(model):
    before = files()
    assert build_engine(model) == model
    with pytest.raises(PipelineError, match=r"cannot build x\.engine: there is no NVIDIA GPU"):
        build_engine(model, output="x.engine")
    assert files() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp32": True, "int8": True}, "only one of fp32=True and int8=True"),
        ({"max_float": 0}, "max_float needs int8=True"),
        ({"no_guard": True}, "no_guard needs int8=True"),
        ({"int8": True, "calib": ".", "calib_method": "kl"}, "calib_method must be one of mse, "),
        ({"batch": 0}, "batch must be a whole number of at least 1"),
        ({"workspace": 0.5}, "workspace must be a whole number"),
        ({"device": "cpu"}, "device must be a whole number"),
        ({"opt_level": 6}, "opt_level must be from 0 to 5"),
        ({"output": "m.onnx/x.engine"}, "m.onnx is a file. Name another place"),
        ({"triton": "m.onnx"}, "m.onnx is a file. Name another place"),
        ({"timing_cache": "m.onnx", "overwrite": True}, "would overwrite the input m.onnx"),
    ],
)
def test_bad_options_are_refused_by_their_keywords_before_the_build(model, plans, options, message):
    with pytest.raises(PipelineError, match=message):
        build_engine(model, **options)
    assert not plans


@pytest.mark.parametrize("lost", [None, MANIFEST, "m.engine.json", "m.engine"])
def test_our_own_engine_is_replaced(model, plans, lost):
    build_engine(model)
    if lost:
        Path(lost).unlink()
    assert EngineFile.read(build_engine(model)).plan == b"plan 1"


@pytest.mark.parametrize("name", ["m.engine", "m.engine.json", "models/m/config.pbtxt"])
@pytest.mark.parametrize("ours_before", [False, True])
def test_other_files_are_replaced_only_on_request(model, plans, name, ours_before):
    if ours_before:
        build_engine(model, triton="models")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("ab") as file:
        file.write(b"\n")
    before = files()
    assert main(["build", "m.onnx", "--triton", "models"]) == 2
    assert files() == before and len(plans) == ours_before
    assert main(["build", "m.onnx", "--triton", "models", "--overwrite"]) == 0
    assert EngineFile.read(Path("m.engine")).plan == Path("models/m/1/model.plan").read_bytes() == plans[-1]


def test_an_engine_that_is_a_link_to_the_model_is_never_replaced(model, plans):
    Path("m.engine").symlink_to(model)
    with pytest.raises(PipelineError, match="would overwrite the input"):
        build_engine(model, overwrite=True)


def test_a_named_timing_cache_replaces_no_other_file(model, gpu):
    notes = Path("notes.txt")
    notes.write_text("a day's work")
    with pytest.raises(PipelineError, match=r"notes\.txt exists.*overwrite=True"):
        build_engine(model, timing_cache=notes)
    assert notes.read_text() == "a day's work"
    build_engine(model, timing_cache=notes, overwrite=True)
    assert build_engine(model, timing_cache=shutil.copy(notes, "a colleague's.cache"))


def test_an_interrupted_build_is_an_exception_and_not_an_exit(model, gpu, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(builder, "prepare", interrupted)  # so that no real builder is left running
    monkeypatch.setattr(monitor, "wait", interrupted)
    before = files()
    with pytest.raises(monitor.BuilderInterrupted):
        build_engine(model)
    assert files() == before


def test_the_help_loads_nothing_heavy():
    script = "import sys, pipeline.cli.build; print(sorted({'numpy', 'onnx'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
