"""Calibration, its file and the guard, through `build`, on a tiny detector of bright squares."""

import errno
import json
import os
import shutil
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline import Detector, demo
from pipeline.build.int8 import guard, sensitivity, statistics
from pipeline.build.int8.groups import find_groups
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.cli import main
from pipeline.export.candidates import add_candidates
from pipeline.export.heads.base import Network
from pipeline.export.heads.distances import DistanceHead
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import Ops, gs, to_graph
from pipeline.ownership import MANIFEST
from pipeline.spec import BOXES, CLASSES, EXTRAS, PROTOS, SCORES, Canvas, Origin, Thresholds

CANVAS = Canvas(64, 64)


def detector(outlier=0.0, seed=0, batch=None, after=(3,)):
    """Channel 0 carries each cell's brightness. An `outlier` beside it, `after` a layer, leaves it no INT8 steps."""
    generator = np.random.default_rng(seed)
    images = gs.Variable("images", np.float32, [batch or "batch", 3, 64, 64])
    graph = gs.Graph(inputs=[images], opset=17)
    ops = Ops(graph)
    weights, bias = np.full((32, 3, 8, 8), 1 / 192), np.zeros(32)
    bias[31] = outlier * (0 in after)
    x = ops("Conv", images, weights, bias, strides=[8, 8])
    x.inputs[0].name = "layer0"
    x = ops("Relu", x)
    for layer in range(1, 9):
        weights, bias = np.eye(32) + generator.normal(0, 0.002, (32, 32)), np.zeros(32)
        weights[:, 31], bias[31] = 0, outlier * (layer in after)
        x = ops("Conv", x, weights[..., None, None], bias)
        x.inputs[0].name = f"layer{layer}"
        x = ops("Relu", x)
    first = np.eye(32)[:1, :, None, None]
    boxes, logits = ops("Conv", x, np.repeat(0.1 * first, 4, 0), [0.4] * 4), ops("Conv", x, 10 * first, [-6.0])
    boxes.shape, logits.shape = [None, 4, 8, 8], [None, 1, 8, 8]
    boxes.dtype = logits.dtype = np.float32
    network = Network(graph, DistanceHead([boxes], [logits], [8], 1, 1, CANVAS), "test", ("square",), CANVAS, batch)
    return add_candidates(network, Thresholds(), "runtime", Origin("squares.pt", "1" * 64))


def draw(folder, count=20, squares=3, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    for number in range(count):
        cells = generator.integers(0, 60, 64)
        cells[generator.choice(64, squares, replace=False)] = generator.integers(200, 256, squares)
        cv2.imwrite(str(folder / f"{seed}-{number}.png"), np.kron(cells.reshape(8, 8), np.ones((8, 8))).astype("u1"))


@pytest.fixture
def build(tmp_path, monkeypatch, capsys):
    """build(*flags) -> exit status and messages, in a folder with m.onnx and calib/, and with no GPU in sight."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipeline.build.workflow.gpu_count", lambda: 0)
    onnxfile.save(*detector(), tmp_path / "m.onnx")
    draw(tmp_path / "calib")
    return lambda *flags: (main(["build", "m.onnx", "--int8", *flags]), capsys.readouterr().err)


def written(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file() and path.name not in ("m.onnx", MANIFEST))


@pytest.mark.parametrize("method", ["percentile", "mse", "max", "entropy"])
def test_a_sound_model_passes_and_is_reported(build, tmp_path, method):
    status, said = build("--calib-method", method)
    assert status == 0
    assert "4 held-out image(s): 12 detections at conf 0.25 against 12 in float; 100.0% matched" in said
    assert written(tmp_path) == ["m.calib.json", "m.int8.onnx"]
    draw(tmp_path / "new", 1, squares=5, seed=9)
    with Detector("m.int8.onnx") as model:
        assert len(model("new/9-0.png")) == 5


def test_the_guard_fails_a_collapsed_model(build, tmp_path):
    onnxfile.save(*detector(outlier=1000), tmp_path / "m.onnx")
    status, said = build("--max-float", "0")
    assert (status, written(tmp_path)) == (2, [])
    assert "loses 12 of 12 detections" in said and "--max-float" in said
    status, said = build("--max-float", "0", "--no-guard")
    assert status == 0 and "warning: the INT8 model is much worse" in said


def test_the_search_leaves_just_the_harmful_layer_in_float(build, tmp_path):
    onnxfile.save(*detector(outlier=1000), tmp_path / "m.onnx")
    status, said = build()
    assert status == 0 and "1 for accuracy (layer4)" in said and "100.0% matched" in said


def test_no_lone_int8_layer_stays_between_float_ones(build, tmp_path):
    onnxfile.save(*detector(outlier=1000, after=(3, 5)), tmp_path / "m.onnx")
    status, said = build("--max-float", "0.5")
    assert status == 0 and "3 for accuracy (layer4, layer5, layer6)" in said


def test_the_first_convolution_is_float_if_the_second_is(build, tmp_path):
    onnxfile.save(*detector(outlier=1000, after=(0,)), tmp_path / "m.onnx")
    status, said = build("--max-float", "0.1")
    assert status == 0 and "2 for accuracy (layer0, layer1)" in said


def test_the_guard_fails_a_blind_calibration_set_even_from_the_file(build, tmp_path):
    draw(tmp_path / "dark", squares=0)
    status, said = build("--calib", "dark")
    assert (status, written(tmp_path)) == (2, []) and "in 0 of the 20 images" in said
    assert build("--calib", "dark", "--no-guard")[0] == 0
    status, said = build("--calib", "dark")
    assert status == 2 and "Reusing" in said and "in 0 of the 20 images" in said


def test_rare_objects_reach_both_calibration_and_the_guard(build, tmp_path):
    draw(tmp_path / "rare", 30, squares=0)
    draw(tmp_path / "rare", 2, seed=1)
    status, said = build("--calib", "rare")
    assert status == 0 and "3 detections at conf 0.25 against 3" in said


def test_held_out_images_do_not_shape_the_ranges(tmp_path):
    draw(tmp_path, 6)
    model, spec = detector()
    paths, groups = sorted(map(str, tmp_path.iterdir())), find_groups(to_graph(model))
    seen = statistics.collect(model, spec, groups, paths)
    assert seen.held_out == [1]
    assert seen.histograms[groups[-1].name].sum() == 5 * 32 * 8 * 8


def test_calibration_is_reused_for_the_same_inputs_only(build, tmp_path):
    def reused(*flags):
        status, said = build(*flags)
        assert status == 0 and ("Reusing" in said) != ("Calibrating on" in said)
        return "Reusing" in said

    assert not reused()
    first = (tmp_path / "m.int8.onnx").read_bytes()
    (tmp_path / "calib/0-0.png").rename(tmp_path / "calib/renamed.png")
    shutil.copy(tmp_path / "calib/0-1.png", tmp_path / "calib/copy.png")
    assert reused()
    assert (tmp_path / "m.int8.onnx").read_bytes() == first

    draw(tmp_path / "other", 1, seed=5)
    (tmp_path / "other/5-0.png").replace(tmp_path / "calib/0-2.png")
    assert not reused()
    model, spec = detector(seed=1)
    onnxfile.save(model, spec, tmp_path / "m.onnx")
    assert not reused()
    onnxfile.save(model, replace(spec, canvas=replace(CANVAS, pad=0)), tmp_path / "m.onnx")
    assert not reused()
    for flags in (["--calib-method", "max"], ["--max-float", "0"], ["--calib-images", "10"]):
        assert [reused(*flags), reused(*flags), reused()] == [False, True, False]


@pytest.mark.parametrize("damage", ["cut", "number", "format"])
@pytest.mark.parametrize("manifest", [True, False])
def test_a_damaged_or_edited_calibration_file_is_replaced_only_on_request(build, tmp_path, damage, manifest):
    build()
    if not manifest:
        (tmp_path / MANIFEST).unlink()
    path = tmp_path / "m.calib.json"
    whole = path.read_text()
    stored = json.loads(whole)
    stored["settings"][0]["scale"] *= 2
    path.write_text({"cut": whole[:500], "number": json.dumps(stored), "format": '{"format": 99}'}[damage])
    changed = path.read_text()
    status, said = build()
    assert (status, path.read_text()) == (2, changed) and "--overwrite" in said and "Calibrating on" not in said
    status, said = build("--overwrite")
    assert (status, said.count("m.calib.json"), path.read_text()) == (0, 1, whole)


def test_a_model_in_a_read_only_folder_is_calibrated_all_the_same(build, tmp_path, monkeypatch):
    def refuse(path, _):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    (tmp_path / "out").mkdir()
    monkeypatch.setattr(
        os, "access", lambda path, _: os.path.realpath(path) != str(tmp_path)
    )  # root may write anywhere
    monkeypatch.setattr("pipeline.build.int8.calibration.write_atomic", refuse)
    status, said = build("-o", "out/q.onnx")
    assert status == 0 and "cannot save m.calib.json" in said and (tmp_path / "out/q.onnx").exists()


def test_files_without_a_manifest_are_known_by_their_content(build, tmp_path):
    build()
    (tmp_path / MANIFEST).unlink()
    status, said = build("--calib-method", "max")
    assert status == 0 and "Calibrating on" in said


@pytest.mark.parametrize("ours_before", [False, True])
def test_the_calibrated_graph_replaces_nobodys_work(build, tmp_path, ours_before):
    path = tmp_path / "m.int8.onnx"
    theirs = detector()[0]
    if ours_before:
        build()
        theirs = onnx.load(path)
        theirs.doc_string = "edited"
    onnx.save(theirs, path)
    status, said = build()
    assert status == 2 and "--overwrite" in said and onnx.load(path) == theirs
    assert build("--overwrite")[0] == 0 and onnx.load(path) != theirs


def test_the_output_names_the_calibrated_graph_but_never_the_model(build, tmp_path):
    status, said = build("-o", "q.engine")
    assert (status, written(tmp_path)) == (2, []) and "--output q.onnx" in said
    status, said = build("-o", "q.onnx", "--batch", "2")
    assert (status, written(tmp_path)) == (2, []) and "--batch is for an engine" in said
    status, said = build("-o", "m.onnx", "--overwrite")
    assert (status, written(tmp_path)) == (2, []) and "would overwrite the input" in said
    assert build("-o", "q.onnx", "--triton", "models")[0] == 0
    assert written(tmp_path) == ["m.calib.json", "q.onnx"] and (tmp_path / "models/q/1/model.onnx").is_file()


def test_an_interrupted_run_saves_nothing(build, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sensitivity, "worth_quantising", interrupt)
    assert (build()[0], written(tmp_path)) == (130, [])


def test_few_or_broken_images(build, tmp_path):
    draw(tmp_path / "few", 3)
    (tmp_path / "few/broken.jpg").write_bytes(b"\xff\xd8\xff")
    status, said = build("--calib", "few")
    assert status == 2 and "holds 3 distinct" in said and "broken.jpg" in said
    draw(tmp_path / "few", 1, seed=1)
    status, said = build("--calib", "few")
    assert status == 0 and "4 images give rough ranges" in said


def test_the_folder_rule(build, tmp_path):
    draw(tmp_path / "images", 5)
    draw(tmp_path / "samples/images", 6)
    assert "20 images from calib" in build()[1]
    shutil.rmtree(tmp_path / "calib")
    assert "5 images from images" in build()[1]
    shutil.rmtree(tmp_path / "images")
    status, said = build()
    assert status == 2 and "--calib DIR" in said
    model, spec = detector()
    onnxfile.save(model, replace(spec, origin=Origin("demo.pt", demo.SHA256)), tmp_path / "m.onnx")
    assert "6 images from samples" in build()[1]


@pytest.mark.parametrize("flags", [("--calib", "absent"), ("--calib-images", "0"), ("--max-float", "nan")])
def test_bad_values_are_refused(build, flags):
    status, said = build(*flags)
    assert status == 2 and flags[0] in said


def test_a_fixed_batch_gives_the_same_calibration(tmp_path):
    draw(tmp_path, 7)
    dynamic, fixed = (quantize(*detector(batch=batch), Int8Options(tmp_path)).graph.initializer for batch in (None, 3))
    for one, other in zip(dynamic, fixed, strict=True):
        np.testing.assert_allclose(onnx.numpy_helper.to_array(one), onnx.numpy_helper.to_array(other), atol=1e-6)


def test_onnx_runtime_computes_the_graph_as_written(tmp_path):
    """Its own integer kernels would take over here, where Conv and Relu lie between DQ and Q."""
    draw(tmp_path)
    model = quantize(*detector(), Int8Options(tmp_path))
    pixels = {"images": np.float32(cv2.imread(str(tmp_path / "0-0.png")).transpose(2, 0, 1)[None] / 255)}
    (wanted,) = ReferenceEvaluator(onnx.version_converter.convert_version(model, 19)).run([SCORES], pixels)
    np.testing.assert_allclose(open_session(model).run([SCORES], pixels)[0], wanted, atol=1e-5)


def candidates(task, score=0.9, shift=0, count=20, extra=1.0):
    corners = np.arange(40, dtype=np.float32)[:, None] * [20, 0, 20, 0] + [0, 0, 10, 10]
    columns = {"detect": 0, "obb": 1, "pose": 6, "segment": 2}[task]
    return {
        BOXES: corners + [shift, 0, shift, 0],  # noqa: RUF005
        SCORES: np.where(np.arange(40) < count, score, 0),
        CLASSES: np.zeros(40, np.int32),
        EXTRAS: np.full((40, columns), extra),
        PROTOS: np.ones((2, 16, 16)),
    }


@pytest.mark.parametrize(
    ("task", "change", "sign"),
    [
        ("detect", {"score": 0.45}, "scores drift by -50%"),
        ("detect", {"count": 14}, "loses 6 of 20"),
        ("detect", {"count": 26}, "6 of its 26 detections are new"),
        ("detect", {"shift": 2}, "out of place"),
        ("obb", {"extra": 1.5}, "angles"),
        ("pose", {"extra": 6.0}, "keypoints"),
        ("segment", {"extra": -1.0}, "masks"),
    ],
)
def test_each_kind_of_collapse_is_seen(task, change, sign):
    sound = candidates(task)
    spec = replace(detector()[1], task=task, extras=sound[EXTRAS].shape[1])
    assert not guard.compare(spec, [sound], [candidates(task, score=0.87, shift=0.2, count=19, extra=1.02)]).faults()
    (fault,) = guard.compare(spec, [sound], [candidates(task, **change)]).faults()
    assert sign in fault
