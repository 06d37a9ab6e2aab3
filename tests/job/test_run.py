"""A job as a Python program runs it."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import PipelineError
from pipeline.job import JobObserver
from pipeline.sources import find
from tests.job.support import FORMATS, files, records
from tests.support import DEMO, SCENES


def test_a_job_prints_nothing_and_says_what_it_did(detect, capfd):
    Path("in/empty.jpg").touch()
    seen = []
    observer = JobObserver()
    observer.add = seen.append
    summary = detect("in", out="out.jsonl", draw="drawn", observer=observer)
    written = records("out.jsonl")
    assert [result.source for result in seen] == [record["source"] for record in written]
    assert (summary.inputs, summary.images, summary.frames, summary.failed, summary.truncated) == (4, 3, 0, 1, 0)
    assert summary.objects == sum(len(record.get("detections", [])) for record in written) > 0
    assert not summary.is_complete and len(files("drawn")) == 3
    assert capfd.readouterr() == ("", "")


def test_results_can_go_to_a_stream_or_nowhere(detect):
    before = files()
    stream = io.BytesIO()
    assert detect("in", format="coco", stream=stream).is_complete
    assert len(json.loads(stream.getvalue())) == detect("in").objects
    assert files() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "format must be one of"),
        ({"stride": 0}, "at least 1"),
        ({"out": "new/"}, "out takes a file"),
        ({"out": "s3://bucket/results.jsonl"}, "^out takes a path on this machine"),
        ({"draw": Path("gs://bucket/drawn")}, "^draw takes a path on this machine"),
        ({"files_from": "https://user:secret@127.0.0.1/list.txt"}, r"^files_from takes a path[^@]*$"),
        ({"resume": True}, "resume=True needs out"),
        ({"out": "out", "stream": io.BytesIO()}, "not to both"),
    ],
)
def test_bad_options_are_named_as_keywords(detect, options, message):
    with pytest.raises(PipelineError, match=message):
        detect("in", **options)


def test_drawings_are_input_only_when_there_is_nothing_else(detect):
    inputs = find(["in"]).inputs
    detect("in", draw="in/drawn")
    assert find(["in"]).inputs == inputs
    assert find(["in/**/scene00.jpg"]).inputs == find(["in/scene00.jpg", "in/drawn"]).inputs == ["in/scene00.jpg"]
    assert len(find(["in/drawn"]).inputs) == 3


def test_photos_that_have_taken_the_place_of_drawings_are_input(detect):
    detect("in", draw="drawn")
    for scene in (SCENES[0], SCENES[4]):
        shutil.copy(scene, "drawn")
    assert find(["drawn"]).inputs == ["drawn/scene00.jpg", "drawn/scene04.jpg"]


def test_options_may_be_numpys_numbers(detect):
    options = {"out": "out", "max_det": np.int64(1), "iou": np.float32(0.5)}
    assert detect("in", **options).objects == 3
    assert detect("in", resume=True, **options).images == 0


@FORMATS
@pytest.mark.parametrize("scheme", ["rtsp:/", "rtsp//", ""])
def test_a_misspelt_url_gets_one_error_record_and_its_password_is_written_nowhere(detect, name, scheme):
    options = {"format": name, "out": "out", "draw": "drawn", "crops": "crops"}
    for resume in (False, False, True):
        assert detect("in", f"{scheme}admin:hunter2@127.0.0.1/live", resume=resume, **options).failed == 1
    assert sorted(files("drawn")) == [scene.name for scene in SCENES[:3]]
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["moving.gif", "pages.tif"])
def test_a_file_with_several_pictures_is_labelled_drawn_and_resumed_as_a_video(detect, name):
    first, *others = (Image.open(scene).resize((320, 240)) for scene in SCENES[:3])
    first.save(name, save_all=True, append_images=others)
    options = {"format": "yolo", "out": "labels", "draw": "drawn"}
    assert detect(name, **options).frames == 3
    assert sorted(files(f"labels/{name}")) == [f"00000{n}.{suffix}" for n in range(3) for suffix in ("jpg", "txt")]
    assert list(files("drawn")) == [f"{name}.mp4"]
    assert detect(name, resume=True, **options).frames == 0


def test_the_demo_model_is_taken_for_the_samples_only(detect, exported):
    Path("weights").mkdir()
    shutil.copy(DEMO, "weights")
    shutil.copy(exported(DEMO), "weights/demo.onnx")
    shutil.copytree("in", "samples/images")
    assert detect("samples/images", model=None, device="cpu").images == 3
    with pytest.raises(PipelineError, match="demo"):
        detect("in", model=None, device="cpu")
