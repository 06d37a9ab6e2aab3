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
from pipeline.images.decode import decode
from tests.support import ROOT

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
DEMO = ROOT / "weights" / "demo.pt"
TYPES = {schema.TYPE_FP32: np.float32, schema.TYPE_INT32: np.int32}


def config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())


def ports(entries):
    return {entry.name: (TYPES[entry.data_type], tuple(entry.dims)) for entry in entries}


def plan(folder, spec):
    """The repository holds a plan without looking into it, so any bytes serve."""
    path, digest = folder / "my model.engine", hashlib.sha256(b"plan").hexdigest()
    path.write_bytes(b"plan")
    sidecar = specs.Sidecar(spec, specs.Origin("a.onnx", ""), "fp16", 8, 0, "8.6.0", "a GPU", "9.0", 4, digest)
    specs.sidecar_path(path).write_text(specs.dumps(sidecar))
    return path


@pytest.mark.parametrize(("weights", "flags"), [(DEMO, ()), ("yolov8n-seg.pt", ("--imgsz", 256))])
def test_plain_onnx_runtime_runs_the_model_as_configured(exported, tmp_path, weights, flags):
    model = exported(weights, *flags)
    folder = write_repository(model, tmp_path)
    settings, session = config(folder), onnxruntime.InferenceSession(folder / "1" / "model.onnx")
    assert (settings.name, settings.platform) == (folder.name, "onnxruntime_onnx")
    assert settings.max_batch_size > 1 and settings.HasField("dynamic_batching")
    assert ports(settings.input) == {"images": (np.float32, (3, 256, 256))}
    assert [entry.name for entry in settings.output] == [output.name for output in session.get_outputs()]

    pixels = decode((ROOT / "samples" / "images" / "scene00.jpg").read_bytes())
    outputs = session.run(None, {"images": np.stack([letterbox(pixels, describe(model).canvas)[0]] * 2)})
    for (dtype, dims), output in zip(ports(settings.output).values(), outputs, strict=True):
        assert output.dtype == dtype
        assert all(size in (-1, real) for size, real in zip((2, *dims), output.shape, strict=True))
    if weights == DEMO:
        with Detector(model) as detector:
            found = detector(pixels)
        assert outputs[0][1, 0] == len(found) > 0
        assert outputs[2][1, : len(found)] == pytest.approx(found.confidence, abs=1e-4)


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


def test_an_edited_config_is_kept(tmp_path):
    assert main(["export", str(DEMO), "-o", str(tmp_path / "a.onnx"), "--triton", str(tmp_path)]) == 0
    path = write_repository(tmp_path / "a.onnx", tmp_path) / "config.pbtxt"
    path.write_text(edited := path.read_text() + "instance_group { count: 2 }\n")
    with pytest.raises(PipelineError, match="edited"):
        write_repository(tmp_path / "a.onnx", tmp_path)
    assert path.read_text() == edited


@pytest.mark.gpu
def test_the_config_describes_the_real_plan(exported, built, tmp_path):
    from pipeline.backends.tensorrt.engine import open_engine

    folder = write_repository(built(exported("yolov8n.pt")), tmp_path)
    settings, engine = config(folder), open_engine(folder / "1" / "model.plan", 0)
    real = {name: (port.dtype, port.shape[1:]) for name, port in (engine.inputs | engine.outputs).items()}
    assert ports([*settings.input, *settings.output]) == real
    assert settings.max_batch_size == engine.inputs["images"].most[0]
