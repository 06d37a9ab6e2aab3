"""Resuming whole jobs after the inputs have changed, and from the files of format 1."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from pipeline.files import sha256
from pipeline.outputs.journal import journal_path
from pipeline.ownership import MANIFEST
from tests.job.support import FORMATS, files, interrupt, records, refused
from tests.support import DEMO, SCENES
from tests.video import clips


@FORMATS
@pytest.mark.parametrize("source", ["videos", "videos/clip.mp4"])
def test_a_finished_videos_records_stay_when_it_has_been_moved(detect, name, source):
    Path("videos").mkdir()
    clips.write(Path("videos/clip.mp4"), 6)
    options = {"format": name, "out": "out", "stride": 2}
    detect(source, **options)
    before = files("out")
    assert detect(source, resume=True, **options).frames == 0
    Path("videos/clip.mp4").rename("archived.mp4")
    assert detect(source, resume=True, **options).is_complete
    assert files("out") == before


def test_an_unfinished_video_that_is_gone_keeps_its_records_and_is_done_when_it_is_back(detect):
    clips.write(Path("in/z.mp4"), 6)
    interrupt(detect, 5, "in", out="out")
    Path("in/z.mp4").rename("z.mp4")
    for _ in range(2):
        assert detect("in", out="out", resume=True).failed == 1
        *frames, error = records("out")[3:]
        assert [record["frame"] for record in frames] == [0, 1] and "unfinished" in error["error"]
    Path("z.mp4").rename("in/z.mp4")
    assert detect("in", out="out", resume=True).is_complete
    assert [record["frame"] for record in records("out")[3:]] == list(range(6))


@FORMATS
def test_the_errors_of_an_outage_are_retried(detect, name):
    Path("nas").mkdir()
    for number, file in enumerate(["a.jpg", "b.png"]):
        shutil.copy(SCENES[4 + number], f"nas/{file}")
    Path("nas/sub").mkdir()
    shutil.copy(SCENES[6], "nas/sub/c.jpg")
    sources = ["in", "nas/a.jpg", "nas/*.png", "nas/sub"]
    options = {"format": name, "out": "out"}
    Path("nas").rename("unmounted")
    for resume in (False, True):
        assert detect(*sources, resume=resume, **options).failed == 3
    Path("unmounted").rename("nas")
    summary = detect(*sources, resume=True, **options)
    assert summary.is_complete and summary.images == 3
    detect(*sources, format=name, out="clean")
    assert files("out") == files("clean") and not Path("out.errors.jsonl").exists()


def test_a_bad_file_is_retried_only_once_it_has_changed(detect):
    Path("in/a.jpg").touch()
    detect("in", out="out")
    before = files("out")
    summary = detect("in", out="out", resume=True)
    assert (summary.inputs, summary.failed) == (0, 1) and files("out") == before
    shutil.copy(SCENES[5], "in/a.jpg")
    assert detect("in", out="out", resume=True).is_complete
    assert [Path(record["source"]).stem for record in records("out")] == ["scene00", "scene01", "scene02", "a"]


@pytest.mark.parametrize("name", ["jsonl", "csv"])
def test_finished_results_from_which_an_object_has_been_deleted_are_not_resumed(detect, name):
    detect("in", out="out", format=name)
    Path("out").write_bytes(b"".join(Path("out").read_bytes().splitlines(keepends=True)[:-1]))
    with refused("has been changed"):
        detect("in", out="out", format=name, resume=True)
    assert detect("in", out="out", format=name, resume=True, overwrite=True).images == 1


def test_a_new_input_does_not_get_the_coco_id_of_one_that_has_been_moved_away(detect):
    detect("in", out="out", format="coco")
    Path("in/scene00.jpg").rename("archived.jpg")
    Path("in/day2").mkdir()
    shutil.copy(SCENES[4], "in/day2/scene00.jpg")
    detect("in", out="out", format="coco", resume=True)
    ids = {entry["file_name"]: entry["image_id"] for entry in json.loads(Path("out").read_bytes())}
    assert (ids["in/scene00.jpg"], ids["in/day2/scene00.jpg"]) == ("scene00", "day2/scene00.jpg")


def to_format_1(results, model, name):
    """Give a job's hidden files the form in which the first release wrote them."""
    job = {
        "model": sha256(model),
        "list of sources": hashlib.sha256(b"in").hexdigest(),
        "working folder": str(Path.cwd()),
        **{"--conf": 0.25, "--iou": 0.65, "--max-det": 100, "--agnostic": False, "--classes": "all", "--stride": 1},
        **{"--bit-depth": None, "--decoder": "auto", "--format": name, "--draw": None},
    }
    steps = journal_path(results).read_text().splitlines(keepends=True)[1:]
    journal_path(results).write_text(json.dumps({"format": 1, "job": job}) + "\n" + "".join(steps))
    (results.parent / MANIFEST).unlink(missing_ok=True)
    if name == "yolo":
        names = ["classes.txt", "errors.jsonl", "scene00.txt", "scene01.txt", "scene02.txt"]
        (results.parent / MANIFEST).write_bytes(b"\0".join([b"format 1", *map(os.fsencode, names)]))


@pytest.mark.parametrize("name", ["jsonl", "csv", "coco", "yolo"])
def test_an_unfinished_job_of_format_1_resumes(detect, exported, name):
    options = {"format": name, "model": exported(DEMO, "--max-det", 100)}
    detect("in", out="clean", labels_only=name == "yolo", **options)
    interrupt(detect, 1, "in", out="out", labels_only=name == "yolo", **options)
    to_format_1(Path("out/errors.jsonl" if name == "yolo" else "out"), options["model"], name)
    with refused("may be unfinished"):
        detect("in", out="out", **options)
    if name == "yolo":  # a label that was written just before the job was killed is ours, unless it differs
        Path("out/scene01.txt").write_text("corrected")
        with refused("no checksum"):
            detect("in", out="out", resume=True, **options)
        shutil.copy("clean/scene01.txt", "out")
    assert detect("in", out="out", resume=True, **options).images == 2
    assert files("out") == files("clean")
