"""scripts/benchmark.py: its plumbing, and the sections that need no peer. No figure is held against a speed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from pipeline.spec import sidecar_path
from scripts import benchmark
from scripts.benchmarks import our_side, sections
from scripts.benchmarks.folders import Folders, files
from scripts.benchmarks.models import Models
from scripts.benchmarks.peers import agreement
from scripts.benchmarks.turns import race, rate
from tests.support import DEMO, ROOT, SCENES

SAMPLES = SCENES[0].parent


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """run_script("callers"): the exit status and what was printed, from small folders and short turns."""
    monkeypatch.setattr(sections, "FOLDER_FILES", 64)
    monkeypatch.setattr(sections, "LONG_FOLDER_FILES", 100)
    monkeypatch.setattr(our_side, "FILL", 2)

    def run(*names):
        words = [*names, "--photos", SAMPLES, "--work", tmp_path, "--rounds", 1, "--seconds", 0.05]
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, words)])
        capsys.readouterr()
        with patch.dict(os.environ):
            return benchmark.main(), capsys.readouterr()

    return run


@pytest.fixture
def run_section(run_script):
    """run_section("callers"): the figures of one section."""

    def run(name):
        status, printed = run_script(name)
        assert status == 0, printed.err
        return json.loads(printed.out)[name]

    return run


def test_callers_times_each_way_of_calling(run_section, demo_model, monkeypatch):
    monkeypatch.setattr(Models, "engine", lambda self, name: demo_model)
    figures = run_section("callers")
    ways = ["threads_1", "threads_16", "threads_64", "submit", "stream_list", "stream_generator"]
    assert list(figures) == [*ways, "threads_64_over_stream_list"]
    assert min(figures[way] for way in ways) > 0


@pytest.mark.gpu
def test_ours_needs_only_an_engine_in_the_work_folder(run_section, exported, tuned, tmp_path):
    engine = tuned(exported(DEMO))
    in_place = tmp_path / "level3" / "yolov8n.fp16.engine"
    in_place.parent.mkdir()
    shutil.copyfile(engine, in_place)
    shutil.copyfile(sidecar_path(engine), sidecar_path(in_place))
    figures = run_section("ours")
    assert min(figures[name] for name in ("stream", "engine_alone", "decoder_alone")) > 0
    assert figures["detect"]["whole_process_seconds"] > 100 / figures["detect"]["images_per_second"]
    assert figures["one_array_ms"]["min"] > 0


def test_the_detect_command_is_timed_from_its_own_summary(exported, tmp_path):
    run = our_side.run_detect(exported(DEMO), SAMPLES, tmp_path / "records.jsonl")
    assert len((tmp_path / "records.jsonl").read_text().splitlines()) == len(SCENES)
    assert run.whole_process_seconds > len(SCENES) / run.images_per_second


def test_the_process_that_times_our_side_loads_no_torch():
    program = "import sys, scripts.benchmark; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_a_failed_section_costs_no_other_and_names_what_it_lacks(run_script, tmp_path):
    status, printed = run_script("ours", "accuracy")
    assert status == 1
    assert f"yolov8n.fp16 is not in {tmp_path / 'level3'}, and making it needs --weights" in printed.err
    assert "needs --labels" in printed.err


def test_a_folder_repeats_the_photos_through_hard_links(tmp_path):
    (tmp_path / "coco-50.draft").mkdir()  # as an interrupted run leaves it
    paths = [Path(path) for path in files(Folders(SAMPLES, tmp_path).get("coco", 50))]
    assert [path.read_bytes() for path in paths] == [scene.read_bytes() for scene in (SCENES * 3)[:50]]
    assert paths[len(SCENES)].samefile(paths[0])


def test_a_turn_ends_with_a_whole_batch_after_its_start_up():
    results = iter(range(100))
    rate(results, seconds=-1, batch=8, skip=3)
    assert next(results) == 3 + 8


def test_contestants_take_turns_and_the_median_counts():
    figures = iter([1, 20, 9, 10, 2, 60])
    assert race(3, {"first": figures.__next__, "second": figures.__next__}) == {"first": 2, "second": 20}


def test_agreement_needs_the_class_and_the_place_on_both_sides():
    def image(*objects):
        return {"detections": [{"box": box, "class_id": class_id} for box, class_id in objects]}

    box = [0, 0, 100, 100]
    ours = [image((box, 0), (box, 1)), image(), image((box, 0))]
    theirs = [image(([0, 0, 100, 91], 0), (box, 2)), image((box, 0)), image(([0, 0, 100, 89], 0))]
    assert agreement(ours, theirs) == agreement(theirs, ours) == 1 / 4
    assert agreement(ours, ours) == 1


def test_a_looped_clip_has_every_frame_each_time(tmp_path):
    av = pytest.importorskip("av")
    from scripts.benchmarks.video import loop
    from tests.video import clips

    clips.write(tmp_path / "clip.mp4", 6)
    assert loop(tmp_path / "clip.mp4", 3, tmp_path / "long.mp4") == 18
    with av.open(str(tmp_path / "long.mp4")) as container:
        numbers = [clips.number_in(frame.to_ndarray(format="bgr24")) for frame in container.decode(video=0)]
    assert numbers == list(range(6)) * 3
