"""The drift of the scores: measuring it, and finding the biases that undo it."""

import json

import numpy as np
import pytest

from pipeline.build.int8 import drift, images
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.rewrites import for_int8
from pipeline.graph.ops import to_graph
from pipeline.spec import BOXES, CLASSES, SCORES
from tests.build.simulation import candidates
from tests.support import DEMO, SCENES


def sigmoid(logits):
    return (1 / (1 + np.exp(-logits))).astype(np.float32)


@pytest.mark.parametrize("sunk", [0.1, -0.05, 0])
def test_the_shift_restores_the_counts(sunk):
    generator = np.random.default_rng(0)
    logits = generator.uniform(-4, 2, (200, 100))
    noisy = logits - sunk + generator.normal(0, 0.2, logits.shape)
    shift = drift.logit_shift(sigmoid(logits), sigmoid(noisy))
    assert shift == pytest.approx(sunk, abs=0.01)
    for conf in (0.25, 0.5):
        assert (sigmoid(noisy + shift) > conf).sum() == pytest.approx((sigmoid(logits) > conf).sum(), rel=0.01)


def test_a_few_detections_move_it_little_and_a_collapse_is_not_hidden():
    assert 0 < drift.logit_shift([np.float32([0.5, 0.4])], [np.float32([0.4, 0.3])]) < 0.02
    assert drift.logit_shift([np.full(500, 0.5)], [np.full(500, 0.13)]) == 0.25
    assert drift.logit_shift([np.float32([1, 0.5])], [np.float32([])]) == 0
    assert drift.logit_shift([np.full(500, 0.5)], [np.ones(500)]) == -0.25


@pytest.mark.parametrize("recipe", [["yolo11n"], ["yolov8n-obb"], ["yolo26n"], ["yolo26n", "--nms", "none"]])
def test_a_shift_moves_the_scores_and_nothing_else(exported, recipe):
    model, spec = candidates(exported(*recipe))
    model = for_int8(model)
    assert len(drift.score_channels(to_graph(model))) == 3
    (before,) = images.run(model, spec, [str(SCENES[0])])
    (after,) = images.run(drift.shift_logits(model, 0.125), spec, [str(SCENES[0])])
    odds = before[SCORES][:5] / (1 - before[SCORES][:5])
    assert after[SCORES][:5] == pytest.approx(sigmoid(np.log(odds) + 0.125), abs=1e-5)
    assert (after[BOXES][:5] == before[BOXES][:5]).all() and (after[CLASSES][:5] == before[CLASSES][:5]).all()


@pytest.mark.parametrize("weights", [DEMO, "yolov7-tiny-narrow.pt"])
def test_where_there_is_objectness_that_is_shifted(exported, weights):
    """Its column lies beside the box's. YOLOv7 with one class scores by it alone."""
    model, spec = candidates(exported(weights))
    model = for_int8(model)
    (before,) = images.run(model, spec, [str(SCENES[0])])
    (after,) = images.run(drift.shift_logits(model, 0.125), spec, [str(SCENES[0])])
    for row in range(20):
        (same_box,) = np.flatnonzero((after[BOXES] == before[BOXES][row]).all(axis=1))
        score = before[SCORES][row]
        assert score < after[SCORES][same_box] <= sigmoid(np.log(score / (1 - score)) + 0.125) + 1e-5


@pytest.mark.parametrize("weights", ["yolov8n-rtdetr", "yolox_nano.onnx"])
def test_other_heads_are_left_alone(exported, weights):
    assert drift.score_channels(to_graph(candidates(exported(weights))[0])) == []


def test_the_measured_shift_reaches_the_model_and_its_file(exported, tmp_path, monkeypatch):
    model, spec = candidates(exported("yolov8n", "--imgsz", 64))
    best = {}
    for shift in (0.0, -0.25):
        monkeypatch.setattr(drift, "logit_shift", lambda *_, shift=shift: shift)
        file = tmp_path / f"{shift}.json"
        options = Int8Options(SCENES[0].parent, calib_images=4, max_float=0, no_guard=True, calibration_file=file)
        quantized = quantize(model, spec, options)
        assert json.loads(file.read_text())["logit_shift"] == shift
        assert quantize(model, spec, options) == quantized
        best[shift] = next(images.run(quantized, spec, [str(SCENES[0])]))[SCORES].max()
    assert best[-0.25] == pytest.approx(sigmoid(np.log(best[0] / (1 - best[0])) - 0.25), abs=1e-5)
