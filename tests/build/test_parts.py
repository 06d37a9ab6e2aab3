"""A network's parts, and timing them in processes of their own."""

import logging
import signal
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from pipeline.build import side_by_side
from pipeline.build.builder import Settings
from pipeline.build.forms import Form, formed_graph
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.part_timer import time_part
from pipeline.build.parts import cut_into_parts
from pipeline.gpu import trt
from pipeline.graph.inference import open_session
from pipeline.graph.ops import to_graph
from pipeline.graph.shapes import ShapeRange, profile_for
from tests.build.simulation import candidates
from tests.support import DEMO, ROOT, SCENES, started

GPU = SimpleNamespace(ordinal=0, memory=lambda: (80 << 30, 80 << 30))
# The real worker, on TensorRT-RTX, which builds without a GPU.
RTX_WORKER = """
import contextlib, types, tensorrt_rtx
from pipeline.build import part_timer
from pipeline.gpu import trt
from tests.build.conftest import for_ada
trt.api = lambda: tensorrt_rtx
trt.new_config = for_ada(trt.new_config)
part_timer.open_gpu = lambda _: types.SimpleNamespace(current=contextlib.nullcontext)
part_timer.main()
"""


def formed_and_profile(path, precision="fp16"):
    model, spec = candidates(path)
    if precision == "int8":
        model = quantize(model, spec, Int8Options(SCENES[0].parent, "max", 4, 0, no_guard=True))
    return formed_graph(model, spec, precision, Form()), profile_for(model, spec, 8, {})


def convolutions(model):
    """What tells one convolution's kernels from another's."""
    return {
        (node.inputs[1].shape[0], *node.inputs[0].shape[1:], *node.inputs[1].shape[2:], *node.attrs["strides"])
        for node in to_graph(model).nodes
        if node.op == "Conv" and "strides" in node.attrs
    }


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_parts_hold_every_kind_of_convolution_and_tensorrt_builds_each(exported, api, tmp_path, precision):
    formed, profile = formed_and_profile(exported(DEMO), precision)
    parts = cut_into_parts(formed, profile)
    assert set().union(*(convolutions(part.graph.model) for part in parts)) == convolutions(formed.model)
    assert len(parts) > 10
    assert max(part.layers for part in parts) <= 3
    settings = Settings(precision, timing_cache=tmp_path / "timings")
    builder = trt.new_builder()
    assert {time_part(builder, part, settings) for part in parts} == {None}


def test_a_part_keeps_what_is_fused_with_its_convolution_and_what_places_its_tensors(api):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]> g (float[batch,8,6,6] x) => (float[batch,4,6,6] y) {
            first, second = Split<axis=1>(x)
            a = Conv(second, w)
            gate = Sigmoid(a)
            silu = Mul(a, gate)
            sum = Add(silu, second)
            both = Concat<axis=1>(first, sum)
            b = Conv(both, v)
            c = Conv(sum, w)
            y = Add(b, c)
        }"""
    )
    for name, inputs in (("w", 4), ("v", 8)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((4, inputs, 1, 1), "f4"), name))
    profile = {"x": ShapeRange((1, 8, 6, 6), (3, 8, 6, 6), (5, 8, 6, 6))}
    last, first = cut_into_parts(formed_graph(model, None, "fp32", Form()), profile)

    def operators(part):
        return Counter(node.op_type for node in part.graph.model.graph.node)

    assert operators(first) == {"Split": 1, "Conv": 1, "Sigmoid": 1, "Mul": 1, "Add": 1, "Concat": 1, "ReduceMax": 2}
    assert operators(last) == {"Conv": 2, "Add": 1, "ReduceMax": 1}
    assert last.profile == {"both": profile["x"], "sum": ((1, 4, 6, 6), (3, 4, 6, 6), (5, 4, 6, 6))}


def test_parts_of_a_model_with_several_canvases_run_at_both_ends_of_their_profile(exported, api):
    formed, profile = formed_and_profile(exported(DEMO, "--aspect"), "fp32")
    parts = cut_into_parts(formed, profile)
    assert len(parts) > 10
    for part in parts:
        session = open_session(part.graph.model)
        for end in ("least", "most"):
            feed = {name: np.ones(getattr(sizes, end), "f4") for name, sizes in part.profile.items()}
            assert len(session.run(None, feed)[0]) == getattr(profile["images"], end)[0]


def test_fingerprints_follow_the_shapes_and_not_the_weights(exported, api):
    formed, profile = formed_and_profile(exported(DEMO))

    def fingerprints(profile):
        return {part.fingerprint for part in cut_into_parts(formed, profile)}

    before = fingerprints(profile)
    for weights in formed.model.graph.initializer:
        if len(weights.dims) == 4:
            weights.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name))
    assert fingerprints(profile) == before
    assert not before & fingerprints({"images": ShapeRange(*[profile["images"].least] * 3)})


@pytest.fixture
def workers(monkeypatch):
    """The processes that were started. `workers.program` is what they run."""

    class Workers(list):
        program = RTX_WORKER

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen([sys.executable, "-c", processes.program], cwd=ROOT, **pipes))
        return processes[-1]

    processes = Workers()
    monkeypatch.setattr(side_by_side, "_start_worker", start)
    return processes


def test_parts_are_timed_once_for_each_cache(exported, api, workers, tmp_path, caplog, monkeypatch):
    formed, profile = formed_and_profile(exported(DEMO))
    settings = Settings(timing_cache=tmp_path / "timings", jobs=2)
    monkeypatch.setattr(side_by_side.monitor, "HEARTBEAT_SECONDS", 0.1)
    with caplog.at_level(logging.INFO, "pipeline"):
        side_by_side.time_side_by_side(formed, profile, settings, GPU)
    assert "layers are timed, and the rest take about" in caplog.text
    assert settings.timing_cache.exists()
    assert [worker.poll() is not None for worker in workers] == [True, True]

    side_by_side.time_side_by_side(formed, profile, settings, GPU)
    assert len(workers) == 2
    settings.timing_cache.unlink()
    workers.program = "raise SystemExit(1)"  # which the build survives, and which counts as no timing
    for worker_count in (4, 6):
        side_by_side.time_side_by_side(formed, profile, settings, GPU)
        assert len(workers) == worker_count


def test_ctrl_c_ends_the_processes_at_once(exported, api, workers, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    workers.program = "import time; time.sleep(600)"
    monkeypatch.setattr(side_by_side, "wait", interrupt)
    settings = Settings(timing_cache=tmp_path / "timings", jobs=3)
    with pytest.raises(KeyboardInterrupt):
        side_by_side.time_side_by_side(*formed_and_profile(exported(DEMO)), settings, GPU)
    assert [worker.returncode for worker in workers] == [-signal.SIGKILL] * 3


@pytest.mark.parametrize(
    ("cores", "host_gib", "gpu_gib", "jobs"), [(64, 500, 80, 8), (4, 500, 80, 4), (16, 13, 80, 3), (16, 500, 6, 2)]
)
def test_no_more_processes_start_than_fit(
    exported, api, workers, tmp_path, monkeypatch, cores, host_gib, gpu_gib, jobs
):
    monkeypatch.setattr(side_by_side, "cores", lambda: cores)
    monkeypatch.setattr(side_by_side, "available_memory", lambda: host_gib << 30)
    workers.program = ""
    gpu = SimpleNamespace(ordinal=0, memory=lambda: (gpu_gib << 30, 80 << 30))
    side_by_side.time_side_by_side(*formed_and_profile(exported(DEMO)), Settings(timing_cache=tmp_path / "t"), gpu)
    assert len(workers) == jobs


@pytest.mark.gpu
def test_an_interrupted_build_goes_on_where_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    layers = " ".join(f"x{number + 1} = Conv(x{number}, w{number})" for number in range(12))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[1,1,8,8] x0) => (float[1,13,8,8] x12) {{ {layers} }}'
    )
    for number in range(12):
        weights = np.ones((number + 2, number + 1, 1, 1), "f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{number}"))
    onnx.save(model, tmp_path / "x.onnx")
    build = ["build", tmp_path / "x.onnx", "--fp32", "--jobs", "2"]

    def parts_left_at_the_start():
        timed_before = timed()
        with started(*build, "-o", tmp_path / "x.engine") as process:
            line = next(line for line in process.stderr if line.startswith("Timing kernels for "))
            while timed() == timed_before and process.poll() is None:
                time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        return int(line.split()[3])

    def timed():
        return sum(len(record.read_text().split()) for record in tmp_path.rglob("*.parts"))

    first = parts_left_at_the_start()
    (cache,) = tmp_path.rglob("*.cache")
    size = cache.stat().st_size
    assert parts_left_at_the_start() < first
    assert cache.stat().st_size > size
    assert not (tmp_path / "x.engine").exists()
