"""Tracking through `Detector.stream`, on each back end."""

import cv2
import numpy as np
import pytest

from pipeline import Detector
from pipeline.tracking import Counts
from tests.support import SCENES, data
from tests.tracking.scenes import events

STEP = 4  # pixels a frame
FRAMES = 16


@pytest.fixture(scope="module")
def panned():
    """A sample that slides to the right, and never out of view."""
    scene = cv2.imread(str(SCENES[0]))
    room = STEP * FRAMES
    return [cv2.copyMakeBorder(scene, 0, 0, x, room - x, cv2.BORDER_REPLICATE) for x in range(0, room, STEP)]


def assert_follows(results, plain):
    assert len(plain) > 1
    assert np.allclose(results[0].xyxy, plain.xyxy, atol=3)
    for number, found in enumerate(results):
        assert sorted(found.track_id.tolist()) == list(range(1, len(plain) + 1))
        moved = found.xyxy[np.argsort(found.track_id)] - results[0].xyxy
        assert np.allclose(moved, [STEP * number, 0] * 2, atol=8)


def test_arrays_are_tracked_as_one_sequence(demo_model, panned):
    with Detector(demo_model) as detector:
        assert_follows(list(detector.stream(panned, track=True)), detector(panned[0]))


def test_files_that_decode_together_are_tracked_and_counted_apart(demo_model, panned, tmp_path):
    pytest.importorskip("av")
    from tests.video.clips import write

    right = write(tmp_path / "right.mp4", panned)
    left = write(tmp_path / "left.mp4", panned[::-1])
    with Detector(demo_model) as detector:
        x = detector(panned[FRAMES // 2]).xyxy[0, ::2].mean()
        lines = [(x, 0, x, len(panned[0]))]
        results = list(detector.stream([right, left, right], lines=lines))
    there, back, again = (results[start : start + FRAMES] for start in range(0, 3 * FRAMES, FRAMES))
    assert {event["direction"] for event in events(there)} == {"right"}
    assert {event["direction"] for event in events(back)} == {"left"}
    assert len(events(again)) == len(events(there))
    for clip in (there, back, again):
        assert sorted(clip[-1].track_id.tolist()) == clip[0].track_id.tolist() == list(range(1, len(clip[0]) + 1))


def test_four_cars_are_counted_whatever_the_model_calls_them(exported):
    lines = [(0, 216, 768, 216)]
    counts = Counts(lines)
    with Detector(exported("yolov8n.pt")) as detector:
        for found in detector.stream(data("video", "car-detection.mp4"), stride=3, lines=lines):
            counts.add(found)
    (line,) = counts.to_dict()["lines"]
    assert (line["up"], line["down"]) == (2, 2)
