"""A job as a Python program runs it."""

import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from pipeline import PipelineError
from pipeline.job import JobObserver
from pipeline.sources import find
from tests.job.support import files, records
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
