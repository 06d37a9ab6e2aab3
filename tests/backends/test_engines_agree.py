"""Engines of every kind of graph find what ONNX Runtime finds with the same file."""

import cv2
import numpy as np
import pytest

from pipeline import Detector
from pipeline.outputs.records import record
from tests import seeded
from tests.support import DEMO, SCENES, assert_same, corner_gap, data, photos, share_found

pytestmark = pytest.mark.gpu


def compare(graph, engine, inputs, overlap=0.9, least=0.95):
    with Detector(graph) as on_cpu, Detector(engine) as on_gpu:
        expected, found = list(on_cpu.stream(inputs)), list(on_gpu.stream(inputs))
    assert share_found(found, list(map(record, expected)), overlap) >= least
    assert share_found(expected, list(map(record, found)), overlap) >= least
    return expected, found


@pytest.mark.parametrize("flags", [(), ("--nms", "onnx")], ids=["efficient", "onnx"])
def test_the_demo_with_either_tail(exported, built, tuned, flags):
    graph = exported(DEMO, *flags)
    compare(graph, built(graph) if flags else tuned(graph), SCENES)


@pytest.mark.parametrize(("limit", "size"), [("FILE_BYTES", 60_000), ("PIXEL_BYTES", 2_000_000)])
def test_a_batch_that_does_not_fit_at_once_gives_the_same(exported, tuned, monkeypatch, limit, size):
    inputs = [*SCENES[:9], b"text", cv2.imread(str(SCENES[0])), SCENES[9].read_bytes(), *SCENES[:5]]
    with Detector(tuned(exported(DEMO))) as detector:
        wanted = list(detector.stream(inputs))
    monkeypatch.setattr(f"pipeline.backends.tensorrt.staging.{limit}", size)
    with Detector(tuned(exported(DEMO)), batch=2) as detector:
        found = list(detector.stream(inputs))
    assert found.pop(9).error == wanted.pop(9).error
    for pair in zip(found, wanted, strict=True):
        assert_same(*pair)


def test_aspect_ratio_canvases(exported, built):
    graph = exported("yolov8n.pt", "--aspect")
    compare(graph, built(graph), photos())


@pytest.mark.parametrize("name", ["d6", "tiny"], ids=["four levels", "one class"])
def test_yolov7_on_a_canvas_that_is_not_square(exported, built, name):
    graph = exported(f"yolov7-{name}-narrow.pt", "--imgsz", "256x320")
    compare(graph, built(graph), photos(4), 0.7, 0.8)  # random weights amplify FP16's rounding


def test_an_end_to_end_head(exported, built):
    graph = exported("yolo26n", "--nms", "none")
    compare(graph, built(graph), seeded.scenes(), 0.7, 0.8)


def test_masks_in_int8(exported, built):
    graph = exported("yolov8n-seg.pt")
    results = compare(graph, built(graph, "--int8", "--calib", data("coco-calib")), photos(), 0.7, 0.8)
    expected, found = ([result.mask.any(axis=0) for result in side] for side in results)
    pairs = list(zip(expected, found, strict=True))
    assert sum((a & b).sum() for a, b in pairs) > 0.85 * sum((a | b).sum() for a, b in pairs)


def test_keypoints_in_int8(exported, built):
    graph = exported("yolo11n-pose.pt")
    results = compare(graph, built(graph, "--int8", "--calib", data("coco-calib")), photos(), 0.7, 0.8)
    gaps = [
        abs(found.keypoints[..., :2] - points[:, :2]).mean(axis=(1, 2)).min()
        for expected, found in zip(*results, strict=True)
        for points in expected.keypoints[expected.confidence > 0.5]
    ]
    assert len(gaps) >= 10 and np.median(gaps) < 4


def test_rotated_boxes_in_int8(exported, built, models_folder):
    graph = exported(seeded.with_angles(models_folder, data("weights", "yolov8n.pt")))
    results = compare(graph, built(graph, "--int8", "--calib", data("coco-calib")), photos(), 0.7, 0.8)
    gaps = [
        corner_gap(found.corners, corners).min()
        for expected, found in zip(*results, strict=True)
        for corners in expected.corners[expected.confidence > 0.5]
    ]
    assert len(gaps) >= 50 and np.median(gaps) < 4
