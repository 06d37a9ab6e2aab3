"""Whole jobs that track and count, on a scene that slides to the right."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from pipeline import Detector
from pipeline.video import CameraLost
from tests.job.support import files, interrupt, records, refused
from tests.support import SCENES
from tests.video import clips

FRAMES = 16


@pytest.fixture
def regions(detect):
    """Writes a.mp4, b.mp4 and frames/. Returns a line that the scene's circle crosses, and a zone that holds all."""
    scene = cv2.resize(cv2.imread(str(SCENES[0])), (320, 240))
    frames = [cv2.copyMakeBorder(scene, 0, 0, 4 * n, 64 - 4 * n, cv2.BORDER_REPLICATE) for n in range(FRAMES)]
    Path("frames").mkdir()
    for number, frame in enumerate(frames, 1):
        cv2.imwrite(f"frames/{number}.jpg", frame)
    for name in ("a.mp4", "b.mp4"):
        clips.write(Path(name), frames)
    detect("frames/8.jpg", classes=["circle"], out="middle")
    left, _, right, _ = records("middle")[0]["detections"][0]["box"]
    x = (left + right) / 2
    return {"line": [(x, 0, x, 240)], "zone": [(0, 0, 384, 0, 384, 240, 0, 240)]}


@pytest.mark.parametrize("source", ["a.mp4", "frames"])
def test_every_format_has_the_same_tracks(detect, regions, source):
    for name in ("jsonl", "csv", "coco", "coco-dataset", "yolo", "mot"):
        detect(source, format=name, out=name, classes=["circle"], **regions)
    tracked = [(number, one) for number, record in enumerate(records("jsonl"), 1) for one in record["detections"]]
    ids = [one["track_id"] for _, one in tracked]
    assert len(ids) >= FRAMES - 1 and set(ids) == {1}
    events = [event for record in records("jsonl") for event in record.get("events", ())]
    assert [(event["event"], event.get("direction")) for event in events] == [("enter", None), ("cross", "right")]

    rows = list(csv.DictReader(Path("csv").read_text().splitlines()))
    assert [int(row["track_id"]) for row in rows if row["name"]] == ids
    assert [event for row in rows for event in json.loads(row["events"] or "[]")] == events
    assert [one["track_id"] for one in json.loads(Path("coco").read_bytes())] == ids
    assert [one["track_id"] for one in json.loads(Path("coco-dataset").read_bytes())["annotations"]] == ids
    labels = [text for name, text in files("yolo").items() if Path(name).stem.isdecimal()]
    assert [int(line.split()[5]) for text in labels for line in text.splitlines()] == ids
    mot = np.loadtxt("mot", delimiter=",")
    mot[:, 4:6] += mot[:, 2:4]
    assert mot == pytest.approx(np.array([[n, 1, *one["box"], one["score"], -1, -1, -1] for n, one in tracked]))


def test_frames_are_taken_in_the_order_of_their_numbers_also_from_a_shells_glob(detect, regions):
    detect(*sorted(Path("frames").iterdir()), track=True, out="out")
    assert [record["source"] for record in records("out")] == [f"frames/{n + 1}.jpg" for n in range(FRAMES)]
    with refused("one video or one folder"):
        detect("frames", "a.mp4", format="mot", out="mot")


@pytest.mark.parametrize("name", ["jsonl", "csv"])
@pytest.mark.parametrize("results", [9, FRAMES, FRAMES + 9, 2 * FRAMES, 2 * FRAMES + 9])
def test_resuming_gives_the_same_tracks_and_totals(detect, regions, name, results):
    sources = ("a.mp4", "frames", "b.mp4")
    options = {"format": name, "classes": ["circle"], **regions}
    detect(*sources, out="clean", counts="clean.json", **options)
    totals = json.loads(Path("clean.json").read_bytes())
    assert (totals["lines"][0]["right"], totals["zones"][0]["entries"]) == (3, 3)
    interrupt(detect, results, *sources, out="out", counts="out.json", **options)
    for _ in range(2):
        summary = detect(*sources, out="out", counts="out.json", resume=True, **options)
        assert files("out") == files("clean") and files("out.json") == files("clean.json")
        assert summary.counts.to_dict() == totals
    assert summary.images + summary.frames == 0


def test_a_folder_that_has_gained_frames_is_tracked_again(detect, regions):
    Path("frames/16.jpg").rename("16.jpg")
    detect("frames", "a.mp4", out="out", **regions)
    Path("16.jpg").rename("frames/16.jpg")
    Path("frames/1.jpg").rename("1.jpg")
    with refused("frames/1.jpg is gone"):
        detect("frames", "a.mp4", out="out", resume=True, **regions)
    Path("1.jpg").rename("frames/1.jpg")
    resumed = detect("frames", "a.mp4", out="out", resume=True, **regions)
    clean = detect("a.mp4", "frames", out="clean", **regions)
    assert files("out") == files("clean") and resumed.counts.to_dict() == clean.counts.to_dict()


def test_a_camera_that_goes_gets_a_record_and_is_no_failure_and_ctrl_c_writes_the_counts(detect, regions, monkeypatch):
    camera = "rtsp://127.0.0.1/cam"  # never opened
    stream = Detector.stream

    def with_an_outage(detector, _, **options):
        for frame in stream(detector, "a.mp4", **options):
            frame.source = camera
            yield frame
        yield CameraLost(camera, "gone", [{"event": "lost", "time": 0.5}])

    monkeypatch.setattr(Detector, "stream", with_an_outage)
    interrupt(detect, FRAMES + 1, camera, out="out", counts="counts.json", classes=["circle"], **regions)
    assert records("out")[-1] == {"source": camera, "error": "gone", "events": [{"event": "lost", "time": 0.5}]}
    assert json.loads(Path("counts.json").read_bytes())["lines"][0]["right"] == 1
    summary = detect(camera, out="out")
    assert summary.is_complete and summary.outages == 1
