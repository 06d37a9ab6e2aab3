"""`bench` as users run it, and the library under it."""

import json
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

from pipeline import PipelineError
from pipeline.backends.tensorrt.engine import open_engine
from pipeline.bench import benchmark, stages
from pipeline.bench.benchmark import BenchOptions, run_benchmark
from pipeline.bench.layers import Layer, engine_layer, overhead_share
from pipeline.bench.report import EngineDetails, ModelTiming, Report, Split, StageTiming, Twin
from pipeline.bench.timing import Spread
from pipeline.cli import main
from pipeline.graph.shapes import parse_shapes
from tests.support import DEMO, SCENES, cli

SAMPLES = SCENES[0].parent
KEYS = {"model", "input", "backend", "shapes", "images_per_second", "latency_ms", "load_seconds"}
ENGINE_KEYS = {"precision", "cuda_graph", "split_ms", "gpu_memory_mib"}


def save_graph(path, text):
    if not path.exists():
        onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text), path)
    return path


@pytest.fixture(scope="module")
def graph(models_folder):
    """No detector, and every dimension but the channels is dynamic."""
    text = """mix (float[n,3,h,w] pixels) => (float[n,2,h,w] features) <float[2,3,1,1] weights = {1,2,3,4,5,6}> {
        features = Conv(pixels, weights)
    }"""
    return save_graph(models_folder / "mix.onnx", text)


@pytest.fixture
def bench(capsys):
    def run(*words):
        assert main(["bench", "--json", "--seconds", "0.1", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_any_onnx_graph_can_be_timed(bench, graph):
    report = bench("--model", graph, "--shapes", "pixels:2x3x48x64", "--layers")
    assert set(report) == KEYS | {"layers", "overhead_share"}
    assert report["shapes"] == {"pixels": [2, 3, 48, 64]}
    assert report["input"] == "noise"
    assert ("Conv", "fp32") in {(layer["type"], layer["precision"]) for layer in report["layers"]}
    assert report["images_per_second"] == pytest.approx(2000 / report["latency_ms"]["median"])


def test_a_scalar_input_is_fed_and_is_no_batch(bench, tmp_path):
    text = "scale (float gain, float[n,4] rows) => (float[n,4] scaled) { scaled = Mul(rows, gain) }"
    report = bench("--model", save_graph(tmp_path / "scale.onnx", text), "--batch", 5)
    assert report["shapes"] == {"gain": [], "rows": [5, 4]}
    assert report["images_per_second"] == pytest.approx(5000 / report["latency_ms"]["median"])


def test_the_way_from_files_to_records_is_split_into_stages(bench, demo_model):
    report = bench("--model", demo_model, SAMPLES, "--layers")
    is_engine = demo_model.suffix == ".engine"
    expected_keys = KEYS | {"layers", "overhead_share", "stage_ms_per_image", "end_to_end_images_per_second"}
    assert set(report) == expected_keys | (ENGINE_KEYS if is_engine else set())
    assert report["input"] == "photos"
    assert report["shapes"] == {"images": [32 if is_engine else 1, 3, 256, 256]}
    assert list(report["stage_ms_per_image"]) == ["read", "decode", "preprocess", "inference", "write"]
    assert min(report["stage_ms_per_image"].values()) > 0
    assert 0 < report["overhead_share"]["total"] < 1
    assert report["latency_ms"]["min"] <= report["latency_ms"]["median"] <= report["latency_ms"]["p99"]
    assert ("fp16" if is_engine else "fp32") in {layer["precision"] for layer in report["layers"]}
    if is_engine:
        assert report["cuda_graph"]


def test_the_stages_are_timed_on_whole_batches_of_usable_images(exported, tmp_path, monkeypatch):
    """Each stage gets the time up to its own end, which a clock that ticks once for each reading shows."""
    (tmp_path / "a.jpg").write_bytes(b"no image")
    for scene in SCENES[:3]:
        shutil.copy(scene, tmp_path)
    ticks = iter(range(10**6))
    monkeypatch.setattr(stages, "time", type("Clock", (), {"perf_counter": ticks.__next__}))
    report = run_benchmark(exported(DEMO), BenchOptions(source=tmp_path, batch=2, seconds=0.01))
    assert report.stages.stage_ms_per_image == dict.fromkeys(stages.STAGES, 500)  # a tick for a batch of two
    assert report.stages.end_to_end_images_per_second == 2
    assert report.alone.shapes == {"images": (2, 3, 256, 256)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seconds", "0"], "--seconds must be between 0 and 3600"),
        (["--seconds", "nan"], "--seconds must be between 0 and 3600"),
        (["--shapes", "images:1x3x8x8", "--batch", "2"], "--shapes goes with neither --batch nor a source"),
        (["--shapes", "images:1x3x8x8"], "--shapes is for graphs that are not our detectors"),
        (["--plugin", "x.so"], "--plugin is for engines"),
        (["empty"], "empty holds no image"),
        (["*.png"], "no image or video has this name"),
        (["broken.jpg"], "broken.jpg: "),
    ],
)
def test_what_cannot_be_measured_is_refused(exported, tmp_path, monkeypatch, capsys, words, message):
    model = exported(DEMO)
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("broken.jpg").write_bytes(b"no image")
    assert main(["bench", "--model", str(model), *words]) == 2
    assert message in capsys.readouterr().err


def test_the_demo_is_not_taken_for_a_users_own_images(exported, tmp_path, monkeypatch, capsys):
    model = exported(DEMO)
    monkeypatch.chdir(tmp_path)
    for folder, file in (("weights", model), ("images", SCENES[0])):
        Path(folder).mkdir()
        shutil.copy(file, folder)
    assert main(["bench", "--seconds", "0.01"]) == 0
    capsys.readouterr()
    assert main(["bench", "--seconds", "0.01", "images"]) == 2
    assert "demo" in capsys.readouterr().err


def test_python_callers_are_told_of_options_and_not_of_flags():
    with pytest.raises(PipelineError, match=r"^shapes goes with neither batch nor"):
        BenchOptions(shapes=parse_shapes(["pixels:1x3"]), batch=2)


def test_every_figure_of_an_int8_engine_is_printed(exported, monkeypatch, capsys):
    layers = [Layer("stem", "CaskConvolution", "int8", 0.75), Layer("copy", "Reformat", "fp16", 0.25)]
    details = EngineDetails("int8", cuda_graph=True, split_ms=Split(0.01, 2, 3, 0.1), gpu_memory_mib=1234.4)
    alone = ModelTiming("TensorRT", {"images": (32, 3, 640, 640)}, 12000, Spread(5, 5.1, 5.5), 0.25, layers, details)
    timing = StageTiming({"read": 0.02, "write": 0.03}, 9000)
    report = Report(Path("a.engine"), "photos", alone, Twin(Path("b.engine"), 10000, 1.2), timing)
    monkeypatch.setattr(benchmark, "run_benchmark", lambda model, options: report)
    words = ["bench", "--model", str(exported(DEMO))]
    capsys.readouterr()

    assert main(words) == 0
    assert capsys.readouterr().out.splitlines() == [
        "   0.750 ms  int8     CaskConvolution         stem",
        "   0.250 ms  fp16     Reformat                copy",
        "",
        "model       a.engine, TensorRT",
        "input       images 32x3x640x640 (photos)",
        "load        0.25 s",
        "throughput  12,000.0 images/s, the model alone",
        "latency     min 5.000 ms, median 5.100 ms, p99 5.500 ms",
        "split       enqueue 0.010 ms, copy in 2.000 ms, compute 3.000 ms, copy out 0.100 ms (CUDA graph)",
        "GPU memory  1,234 MiB",
        "FP16 twin   10,000.0 images/s (b.engine); INT8 is 1.20x",
        "per image   read 0.020 ms, write 0.030 ms",
        "end to end  9,000.0 images/s, with the stages overlapped",
        "overhead    reformat 25.0%, slice 0.0%, resize 0.0%, total 25.0%",
    ]

    assert main([*words, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert set(figures) > KEYS | ENGINE_KEYS
    assert figures["fp16_twin"] == {"model": "b.engine", "images_per_second": 10000, "speedup": 1.2}
    assert figures["split_ms"] == {"enqueue": 0.01, "copy_in": 2, "compute": 3, "copy_out": 0.1}
    assert figures["layers"][0] == {"name": "stem", "type": "CaskConvolution", "precision": "int8", "ms": 0.75}


@pytest.mark.parametrize(
    ("description", "precision"),
    [
        ({"Inputs": [{"Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}]}, "fp16"),
        ({"Inputs": [{"Format/Datatype": "Thirty-two wide channel vectorized row major Int8 format"}]}, "int8"),
        ({"Inputs": [], "Outputs": [{"Format/Datatype": "Row major linear FP32"}]}, "fp32"),
        ({"Inputs": [{"Format/Datatype": "N/A due to dynamic shapes"}], "Weights": {"Type": "Half"}}, "fp16"),
        ({"Inputs": [{"Format": "HWC8", "Datatype": "Half"}]}, "fp16"),
        ({"Inputs": [{"Datatype": "Int8"}], "Weights": {"Type": "Float"}}, "int8"),
        ({"Inputs": [{"Datatype": "BFloat16"}]}, "bf16"),
        ({}, "unknown"),
    ],
)
def test_a_layers_precision_is_read_from_each_tensorrt_version(description, precision):
    assert engine_layer("conv", description, 1).precision == precision


def test_overhead_counts_the_layers_that_only_move_data():
    times = {"Conv": 10, "ReorderInput": 1, "Concat": 2, "Split": 3, "Resize": 4}
    shares = overhead_share([Layer(kind, kind, "fp32", ms) for kind, ms in times.items()])
    assert shares == pytest.approx({"reformat": 0.15, "slice": 0.15, "resize": 0.2, "total": 0.5})


@pytest.mark.gpu
def test_any_engine_can_be_timed_at_its_shapes_and_with_a_plugin_library(bench, graph, built, tmp_path):
    engine = built(graph, "--shapes", "pixels:1x3x32x32:1x3x480x640:4x3x480x640")
    assert bench("--model", engine, "--shapes", "pixels:3x3x64x32")["shapes"] == {"pixels": [3, 3, 64, 32]}
    assert bench("--model", engine, "--batch", 4)["shapes"] == {"pixels": [4, 3, 480, 640]}
    with pytest.raises(PipelineError, match="takes shapes from"):
        run_benchmark(engine, BenchOptions(batch=5))

    library = tmp_path / "plugin.so"
    source = '#include <stdio.h>\n__attribute__((constructor)) void load(void) { fputs("registered", stderr); }'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    done = cli("bench", "--model", engine, "--plugin", library, "--seconds", 0.1, "--json")
    assert done.returncode == 0 and "registered" in done.stderr, done.stderr
    assert json.loads(done.stdout)["shapes"] == {"pixels": [1, 3, 480, 640]}


@pytest.mark.gpu
def test_the_layers_of_an_engine_with_auxiliary_streams_are_timed(bench, exported, tuned):
    engine = tuned(exported("yolov8n.pt"))  # known to get them at the default level
    assert open_engine(engine, 0).native.num_aux_streams > 0
    layers = bench("--model", engine, "--layers")["layers"]
    assert sum(layer["ms"] > 0 and "Convolution" in layer["type"] for layer in layers) > 5
