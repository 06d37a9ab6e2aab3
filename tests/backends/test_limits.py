"""Crowds: every object is found, or else the result says that some may be missing."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from pipeline import Detector
from pipeline.backends.finish import finish
from pipeline.backends.nms import Survivors
from pipeline.geometry import place
from pipeline.graph import onnxfile
from pipeline.spec import Canvas, Origin, Spec
from tests.support import DEMO, SCENES


def crowd(side):
    """`side` times `side` discs, one in each cell of 64 pixels."""
    image = np.full((64 * side, 64 * side, 3), 200, np.uint8)
    for row, column in np.ndindex(side, side):
        cv2.circle(image, (64 * column + 32, 64 * row + 32), 20, (40, 40, 220), -1, cv2.LINE_AA)
    return image


def test_hundreds_of_objects_are_all_found_by_default(runnable):
    with Detector(runnable(DEMO, "--imgsz", 1024)) as detector:
        found = detector(crowd(16))
    cells = {tuple(cell) for cell in (found.xyxy[:, :2] + found.xyxy[:, 2:]) // 128}
    assert (len(found), len(cells), found.truncated) == (256, 256, False)


def test_the_cpu_takes_as_many_candidates_as_a_crowd_needs(exported):
    with Detector(exported(DEMO, "--imgsz", 1984)) as detector:
        found = detector(crowd(31))
    assert (len(found), found.truncated) == (961, False)


@pytest.mark.gpu
def test_an_engine_says_when_its_candidates_ran_out(exported, built):
    """At conf 0 every anchor is a candidate, and at IoU 0 few survive."""
    graph = exported(DEMO, "--conf", 0, "--iou", 0, "--max-det", 3000, "--imgsz", 640)
    with Detector(built(graph)) as on_gpu, Detector(graph) as on_cpu:
        found = on_gpu(SCENES[0])
        expected = on_cpu(SCENES[0])
    assert found.truncated and not expected.truncated
    assert found.xyxy[:3] == pytest.approx(expected.xyxy[:3], abs=1)


@pytest.mark.parametrize(("stored", "marked"), [(100, True), (50, False)])
def test_in_a_file_that_does_not_say_only_the_former_default_is_not_the_users(exported, tmp_path, stored, marked):
    model, spec = onnxfile.load(exported(DEMO, "--imgsz", 1024))
    older = replace(spec, thresholds=replace(spec.thresholds, max_det=stored), max_det_chosen=None)
    onnxfile.save(model, older, tmp_path / "older.onnx")
    with Detector(tmp_path / "older.onnx") as detector:
        found = detector(crowd(16))
    assert (len(found), found.truncated) == (stored, marked)


@pytest.mark.parametrize(
    ("min_scores", "users_max_det", "count", "truncated"),
    [
        ([0.25, 0.25], None, 3, True),
        ([0.25, 0.25], 3, 3, False),
        ([0.25, 0.25], 2, 2, False),
        ([0.75, 0.75], None, 2, False),  # what the full list pushed out scores too low anyway
        ([np.inf, 0.25], 3, 1, True),  # the other class took the room
    ],
)
def test_a_full_list_of_a_baked_tail_is_marked_if_it_may_have_cost_an_object(
    min_scores, users_max_det, count, truncated
):
    spec = Spec("test", ("a", "b"), Canvas(64, 64), 9, 9, Origin("", ""))
    scores = np.float32([[0.9, 0.8, 0.7]])
    survivors = Survivors(np.array([3]), np.ones((1, 3, 4)), scores, np.int32([[0, 1, 0]]), None, np.array([True]))
    found = finish(survivors, [place(spec.canvas, 64, 64)], np.float32([min_scores]), spec, users_max_det).image(0)
    assert (len(found), found.truncated) == (count, truncated)
