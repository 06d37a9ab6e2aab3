"""Calibration from a folder, a data.yaml or videos."""

import shutil
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest

from pipeline import PipelineError
from pipeline.build.int8 import images
from pipeline.build.pictures import list_media, some_pictures, spread_frames
from pipeline.build.workflow import build_engine
from pipeline.spec import Canvas
from tests.support import DEMO, SCENES
from tests.video import clips

CANVAS = Canvas(160, 160)


@pytest.mark.parametrize(
    ("splits", "wanted"), [("train: a\nval: b", "a"), ("val: b", "b"), ("Train: list.txt\nval: b", "a")]
)
def test_a_dataset_gives_its_training_images_and_needs_no_labels(tmp_path, splits, wanted):
    for name in "ab":
        (tmp_path / name).mkdir()
        shutil.copy(SCENES[0], tmp_path / name / "1.jpg")
    (tmp_path / "list.txt").write_text("a/1.jpg\n")
    (tmp_path / "data.yaml").write_text(f"{splits}\nnames: [cat]\n")
    assert list_media(tmp_path / "data.yaml").images == [str(tmp_path / wanted / "1.jpg")]


def test_any_other_file_is_refused():
    with pytest.raises(PipelineError, match=r"is no folder, data\.yaml or video"):
        list_media(SCENES[0])


@pytest.mark.parametrize(("frames", "count"), [(100, 6), (13, 6), (4, 6)])
def test_frames_are_spread_over_the_whole_video(tmp_path, frames, count):
    clips.write(tmp_path / "a.mp4", frames)
    (tmp_path / "out").mkdir()
    paths = spread_frames([str(tmp_path / "a.mp4")], count, CANVAS, tmp_path / "out")
    pictures = [cv2.imread(path) for path in paths]
    numbers = [clips.number_in(picture) for picture in pictures]
    assert len(set(numbers)) == min(frames, count) and pictures[0].shape == (120, 160, 3)
    assert np.diff([0, *numbers, frames]).max() <= 2 * frames / len(numbers)
    assert len(list((tmp_path / "out").iterdir())) < 2 * count


def test_videos_fill_up_a_folder_of_few_images(tmp_path, monkeypatch, caplog):
    clips.write(tmp_path / "a.mp4", 30)
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    shutil.copy(SCENES[0], tmp_path)
    with images.image_files(tmp_path, 5, CANVAS) as files:
        assert [Path(file).suffix for file in files] == [SCENES[0].suffix] + [".png"] * 4
    assert "broken.mp4" in caplog.text and not Path(files[-1]).exists()
    assert len(list(islice(some_pictures(tmp_path, CANVAS), 6))) == 4

    monkeypatch.setattr(images, "ADVISED_IMAGES", 1)
    with images.image_files(tmp_path, 5, CANVAS) as files:
        assert len(files) == 1


def test_a_video_calibrates_with_progress_and_only_once(exported, tmp_path):
    model = shutil.copy(exported(DEMO), tmp_path)
    clips.write(tmp_path / "a.mp4", [cv2.resize(cv2.imread(str(scene)), (320, 240)) for scene in SCENES[:10]])
    calls = []
    options = {"output": tmp_path / "q.onnx", "int8": True, "calib": tmp_path / "a.mp4", "max_float": 0}
    build_engine(model, progress=lambda *call: calls.append(call), **options)
    assert calls[:11] == [("Calibrating", done, 10) for done in range(11)] and calls[-1][1] == calls[-1][2]
    calls.clear()
    build_engine(model, progress=lambda *call: calls.append(call), **options)
    assert {stage for stage, _, _ in calls} == {"Comparing with float"}
