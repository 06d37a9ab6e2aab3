"""Tracking through `Detector.stream`, on each back end."""

import cv2
import pytest

from pipeline import Detector
from pipeline.tracking import Counts
from tests.support import SCENES, data, iou
from tests.tracking.scenes import events

STEP = 4  # pixels a frame
FRAMES = 16


@pytest.fixture(scope="module")
def panned():
    """A sample that slides to the right, and never out of view."""
    scene = cv2.imread(str(SCENES[0]))
    room = STEP * FRAMES
    return [cv2.copyMakeBorder(scene, 0, 0, x, room - x, cv2.BORDER_REPLICATE) for x in range(0, room, STEP)]


def assert_follows(results, step):
    """Each object of the first frame has its number in all frames, which is checked by sliding its box back."""
    first = results[0]
    assert first.track_id.tolist() == list(range(1, len(first) + 1))
    assert len(first) > 1
    for number, found in enumerate(results):
        overlaps = iou(first.xyxy, found.xyxy - [step * number, 0, step * number, 0])
        assert found.track_id[overlaps.argmax(axis=1)].tolist() == first.track_id.tolist()


def test_arrays_are_tracked_as_one_sequence(demo_model, panned):
    with Detector(demo_model) as detector:
        assert_follows(list(detector.stream(panned, track=True)), STEP)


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
    assert_follows(there, STEP)
    assert_follows(back, -STEP)
    assert_follows(again, STEP)


def test_four_cars_are_counted_whatever_the_model_calls_them(exported):
    lines = [(0, 216, 768, 216)]
    counts = Counts(lines)
    with Detector(exported("yolov8n.pt")) as detector:
        for found in detector.stream(data("video", "car-detection.mp4"), stride=3, lines=lines):
            counts.add(found)
    (line,) = counts.to_dict()["lines"]
    assert (line["up"], line["down"]) == (2, 2)
