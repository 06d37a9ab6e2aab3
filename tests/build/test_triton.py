"""The config is parsed with Triton's own schema, and compared with what the model file really takes and yields."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

from pipeline import Detector
from pipeline import spec as specs
from pipeline.backends import describe
from pipeline.build.triton import write_repository
from pipeline.cli import main
from pipeline.errors import PipelineError
from pipeline.geometry import letterbox
from pipeline.graph import onnxfile
from pipeline.images.decode import decode
from pipeline.ownership import MANIFEST
from tests.support import DEMO, SCENES

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
TYPES = {schema.TYPE_FP32: np.float32, schema.TYPE_INT32: np.int32}


def config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())


def ports(entries):
    return {entry.name: (TYPES[entry.data_type], tuple(entry.dims)) for entry in entries}


def plan(folder, spec, name="my model.engine"):
    """The repository holds a plan without looking into it, so any bytes serve."""
    path, digest = folder / name, hashlib.sha256(b"plan").hexdigest()
    path.write_bytes(b"plan")
    sidecar = specs.Sidecar(spec, specs.Origin("a.onnx", ""), "fp16", 8, 0, "8.6.0", "a GPU", "9.0", 4, digest)
    specs.sidecar_path(path).write_text(specs.dumps(sidecar))
    return path


def declared(tensors):
    """Shapes as Triton takes them from ONNX Runtime: without the batch, and -1 only where no size is known."""
    types = {"tensor(float)": np.float32, "tensor(int32)": np.int32}
    return {t.name: (types[t.type], tuple(n if isinstance(n, int) else -1 for n in t.shape[1:])) for t in tensors}


@pytest.mark.parametrize("aspect", [(), ("--aspect",)], ids=["square", "aspect"])
@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param((DEMO,), id="efficient"),
        pytest.param((DEMO, "--nms", "onnx"), id="onnx"),
        pytest.param((DEMO, "--nms", "runtime"), id="runtime"),
        pytest.param(("yolo26n", "--imgsz", 256, "--nms", "none"), id="nms-free"),
        *(pytest.param((f"yolov8n-{task}", "--imgsz", 256), id=task) for task in ("seg", "pose", "obb")),
    ],
)
def test_the_config_has_exactly_the_tensors_that_onnx_runtime_reports(exported, tmp_path, recipe, aspect):
    folder = write_repository(exported(*recipe, *aspect), tmp_path)
    settings = config(folder)
    for level in (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
    ):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level  # a server may be set to either
        session = onnxruntime.InferenceSession(folder / "1" / "model.onnx", options)
        assert ports(settings.input) == declared(session.get_inputs())
        assert ports(settings.output) == declared(session.get_outputs())

    outputs = session.run(list(ports(settings.output)), {"images": np.zeros((2, 3, 256, 256), np.float32)})
    for (name, (dtype, dims)), output in zip(ports(settings.output).items(), outputs, strict=True):
        if name == "protos":
            assert output.shape == (2, 32, 64, 64) and dims == ((32, -1, -1) if aspect else (32, 64, 64))
        else:
            assert (output.dtype, output.shape) == (dtype, (2, *dims))


def test_plain_onnx_runtime_finds_what_the_detector_does(exported, tmp_path):
    model = exported(DEMO)
    folder = write_repository(model, tmp_path)
    settings = config(folder)
    assert (settings.name, settings.platform) == (folder.name, "onnxruntime_onnx")
    assert settings.max_batch_size > 1 and settings.HasField("dynamic_batching")

    pixels = decode(SCENES[0].read_bytes())
    batch = np.stack([letterbox(pixels, describe(model).canvas)[0]] * 2)
    counts, _, scores, _ = onnxruntime.InferenceSession(folder / "1" / "model.onnx").run(None, {"images": batch})
    with Detector(model) as detector:
        found = detector(pixels)
    assert counts[1, 0] == len(found) > 0
    assert scores[1, : len(found)] == pytest.approx(found.confidence, abs=1e-4)


def test_an_engine_is_a_plan_with_its_batch_and_names(exported, tmp_path):
    names = ('a "b" \\', "two\nlines", "猫", "🐈")
    spec = replace(describe(exported(DEMO)), names=names)
    folder = write_repository(plan(tmp_path, spec), tmp_path / "models")
    settings = config(folder)
    assert (settings.name, settings.platform, settings.max_batch_size) == ("my_model", "tensorrt_plan", 8)
    assert (folder / "1" / "model.plan").read_bytes() == b"plan"
    assert json.loads(settings.parameters["pipeline"].string_value)["names"] == list(names)
    assert (folder / "labels.txt").read_text("utf-8").splitlines() == [names[0], "two lines", *names[2:]]

    fixed = config(write_repository(plan(tmp_path, replace(spec, fixed_batch=2)), tmp_path / "models"))
    assert (fixed.max_batch_size, fixed.HasField("dynamic_batching")) == (0, False)
    assert fixed.input[0].dims == [2, 3, 256, 256]


@pytest.fixture
def best(exported, tmp_path):
    """best("a", "11"): a/best.onnx, as if exported from a checkpoint with that hash."""

    def save(folder, digest, **fields):
        model, spec = onnxfile.load(exported(DEMO))
        path = tmp_path / folder / "best.onnx"
        onnxfile.save(model, replace(spec, origin=specs.Origin("best.pt", digest), **fields), path)
        return path

    return save


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def served_hash(folder):
    return json.loads(config(folder).parameters["pipeline"].string_value)["origin"]["sha256"]


def test_the_same_model_is_replaced(best, tmp_path):
    folder = write_repository(best("a", "11"), tmp_path / "models")
    assert served_hash(write_repository(best("a", "22"), tmp_path / "models")) == "22"  # retrained
    write_repository(best("moved", "22"), tmp_path / "models")
    (folder / MANIFEST).unlink()  # as in a repository of format 1
    engine = plan(tmp_path, describe(best("moved", "22")), "best.engine")
    write_repository(engine, tmp_path / "models")
    assert [path.name for path in (folder / "1").iterdir()] == ["model.plan"]


@pytest.mark.parametrize(("place", "fields"), [("b", {}), ("a", {"names": ("w", "x", "y", "z")})])
def test_another_model_of_the_same_name_is_replaced_only_on_request(best, tmp_path, place, fields):
    folder = write_repository(best("a", "11"), tmp_path / "models")
    before = contents(folder)
    other = best(place, "22", **fields)
    with pytest.raises(PipelineError, match=r"another model called best.*overwrite=True"):
        write_repository(other, tmp_path / "models")
    assert contents(folder) == before
    assert served_hash(write_repository(other, tmp_path / "models", overwrite=True)) == "22"


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("config.pbtxt", True),
        ("labels.txt", True),
        ("1/model.onnx", True),
        ("config.pbtxt", False),
        ("labels.txt", False),
    ],
)
def test_an_edited_file_is_kept(best, tmp_path, name, manifest):
    folder = write_repository(best("a", "11"), tmp_path / "models")
    if not manifest:
        (folder / MANIFEST).unlink()
    with (folder / name).open("a") as file:
        file.write("# mine\n")
    before = contents(folder)
    with pytest.raises(PipelineError, match=r"edited|changed"):
        write_repository(best("a", "11"), tmp_path / "models")
    assert contents(folder) == before


def test_export_writes_a_repository(tmp_path):
    assert main(["export", str(DEMO), "-o", str(tmp_path / "a.onnx"), "--triton", str(tmp_path)]) == 0
    assert config(tmp_path / "a").name == "a"


@pytest.mark.gpu
def test_the_config_describes_the_real_plan(exported, tuned, tmp_path):
    from pipeline.backends.tensorrt.engine import open_engine

    folder = write_repository(tuned(exported(DEMO)), tmp_path)
    settings, engine = config(folder), open_engine(tuned(exported(DEMO)), 0)
    assert (folder / "1" / "model.plan").read_bytes() == engine.file.plan
    real = {name: (port.dtype, port.shape[1:]) for name, port in (engine.inputs | engine.outputs).items()}
    assert ports([*settings.input, *settings.output]) == real
    assert settings.max_batch_size == engine.inputs["images"].most[0]
