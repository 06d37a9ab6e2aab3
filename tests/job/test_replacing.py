"""A job replaces only what we wrote and nobody has changed, and only once it has a good result."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from pipeline.job import JobObserver
from pipeline.ownership import MANIFEST
from tests.job.support import FORMATS, files, interrupt, records, refused
from tests.support import DEMO, SCENES
from tests.video import clips

LABELS = {"format": "yolo", "out": "labels"}
CORRECTED = b"0 0.5 0.5 0.1 0.1\n"


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        ("instances.json", {"out": "instances.json", "format": "coco"}),
        ("a.json.errors.jsonl", {"out": "a.json", "format": "coco"}),
        ("data.yaml", {"out": "data.yaml"}),
        ("table.csv", {"out": "table.csv"}),
        ("labels/scene01.txt", LABELS),
        ("labels/classes.txt", LABELS),
        ("labels/errors.jsonl", LABELS),
        ("labels/scene01.jpg", LABELS),
        ("crops/circle/scene00_0.jpg", {"crops": "crops"}),
        ("counts.json", {"counts": "counts.json", "line": [(0, 9, 99, 9)]}),
        ("drawn/scene01.jpg", {"draw": "drawn", "out": "new.jsonl"}),
    ],
)
def test_somebody_elses_file_is_replaced_only_with_overwrite(detect, theirs, options):
    Path(theirs).parent.mkdir(parents=True, exist_ok=True)
    Path(theirs).write_text("the truth")
    with refused("no record that this program wrote it.*overwrite=True"):
        detect("in", **options)
    detect("in", overwrite=True, **options)
    assert b"the truth" not in files().values()
    assert detect("in", **options).is_complete


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("name", "options"),
    [("out", {"out": "out"}), ("labels/scene01.txt", LABELS), ("drawn/scene01.jpg", {"draw": "drawn"})],
)
def test_a_link_to_an_input_is_never_written_to(detect, link, name, options):
    Path(name).parent.mkdir(exist_ok=True)
    link(Path("in/scene02.jpg").resolve(), name)
    with refused("overwrite the input"):
        detect("in", overwrite=True, **options)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("labels/scene01.txt", CORRECTED, LABELS),
        ("labels/scene01.txt", b"", LABELS),
        ("crops/circle/scene00_0.jpg", b"retouched", {"crops": "crops"}),
        ("out.csv", b"sorted by me", {"out": "out.csv"}),
        ("drawn/scene01.jpg", b"with my arrows", {"draw": "drawn"}),
    ],
)
def test_our_file_that_somebody_has_corrected_stays(detect, name, content, options):
    detect("in", **options)
    Path(name).write_bytes(content)
    with refused(f"{name} has been changed"):
        detect("in", **options)


@FORMATS
def test_a_finished_job_can_be_repeated_also_in_a_copy_of_its_folder(detect, name, monkeypatch, tmp_path_factory):
    options = {"format": name, "out": "out", "draw": "drawn"}
    detect("in", **options)
    before = files()
    copy = tmp_path_factory.mktemp("copy")
    shutil.copytree(".", copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    monkeypatch.chdir(copy)
    detect("in", conf=0.95, **options)
    assert files().keys() == before.keys() and files() != before


@pytest.mark.parametrize("options", [LABELS, {"draw": "labels"}])
def test_the_output_of_one_day_is_not_lost_to_a_namesake_of_the_next(detect, options):
    for day, scene in (("day1", SCENES[0]), ("day2", SCENES[1])):
        Path(day).mkdir()
        shutil.copy(scene, f"{day}/IMG_0001.jpg")
    detect("day1", **options)
    with refused(r"made from \S+day1/IMG_0001.jpg, not from day2/IMG_0001.jpg"):
        detect("day2", **options)
    detect(Path("day1").resolve(), **options)
    first = files("labels")
    first.pop("images.list", None)
    detect("in", **options)
    assert first.items() < files("labels").items()


def test_a_rerun_leaves_no_old_label_of_its_inputs(detect):
    clips.write(Path("in/clip.mp4"), 12)
    detect("in", **LABELS)
    Path("labels/clip.mp4/000007.txt").write_bytes(CORRECTED)
    with refused("000007.txt has been changed"):
        detect("in", stride=10, **LABELS)
    shutil.copy(SCENES[4], "in/scene00.jpeg")  # so the label of scene00.jpg gets another name
    detect("in", stride=10, overwrite=True, **LABELS)
    detect("in", stride=10, format="yolo", out="clean")
    assert files("labels") == files("clean") and sorted(files("labels/clip.mp4")) == [
        "000000.jpg",
        "000000.txt",
        "000010.jpg",
        "000010.txt",
    ]


def test_labels_that_are_corrected_or_made_while_a_job_runs_stay(detect, caplog):
    clips.write(Path("in/z.mp4"), 3)
    detect("in", **LABELS)
    shutil.copy(SCENES[4], "in/scene04.jpg")
    edited = [Path("labels", name) for name in ("scene01.txt", "scene04.txt", "z.mp4/000001.txt", "z.mp4/000002.txt")]

    class Editor(JobObserver):
        def started(self, summary):
            for label in edited:
                label.write_bytes(CORRECTED)

    detect("in", stride=2, observer=Editor(), **LABELS)
    assert [label.read_bytes() for label in edited] == [CORRECTED] * 4
    assert "scene01.txt was edited while the job ran" in caplog.text
    with refused("scene01.txt has been changed"):
        detect("in", **LABELS)


def test_the_class_list_is_not_changed_under_labels_that_stay(detect, exported):
    renamed = exported(DEMO, "--names", "a,b,c,d")
    detect("in", **LABELS)
    with refused("lists other classes"):
        detect("in/scene00.jpg", model=renamed, **LABELS)
    detect("in", model=renamed, **LABELS)
    assert Path("labels/classes.txt").read_text().split() == list("abcd")


@FORMATS
def test_forgetting_to_resume_does_not_wipe_an_unfinished_job(detect, name):
    options = {"format": name, "out": "out"}
    detect("in", **options)
    interrupt(detect, 2, "in", **options)
    with refused("is unfinished. Continue it with resume=True"):
        detect("in", **options)
    assert detect("in", overwrite=True, **options).images == 3


@FORMATS
def test_a_job_without_a_good_result_leaves_the_last_results(detect, name, monkeypatch):
    options = {"format": name, "out": "out", "draw": "drawn"}
    clips.write(Path("clip.mp4"), 3)
    Path("empty.jpg").touch()
    detect("in", **options)
    with refused("no input gave a result.*empty.jpg: it is empty"):
        detect("empty.jpg", **options)
    with socket.socket() as closed, refused("no input gave a result"):
        closed.bind(("127.0.0.1", 0))
        detect(f"http://127.0.0.1:{closed.getsockname()[1]}/a.ts", **options)
    with monkeypatch.context() as patch, refused("cannot import av"):
        patch.setitem(sys.modules, "av", None)
        detect("clip.mp4", **options | {"draw": None})
    summary = detect("empty.jpg", "in", **options)
    assert (summary.failed, summary.images) == (1, 3)


def test_failures_before_the_first_good_result_keep_their_place(detect):
    Path("empty.jpg").touch()
    for _ in range(2):  # error records alone are nothing to keep
        assert detect("empty.jpg", out="out").failed == 1
    for _ in range(2):
        detect("empty.jpg", "in/scene00.jpg", out="out")
        assert [record["source"] for record in records("out")] == ["empty.jpg", "in/scene00.jpg"]


def test_an_input_that_fails_keeps_its_earlier_label(detect):
    detect("in", **LABELS)
    label = Path("labels/scene01.txt").read_bytes()
    Path("in/scene01.jpg").write_bytes(b"")
    assert detect("in", **LABELS).failed == 1
    assert Path("labels/scene01.txt").read_bytes() == label


def test_a_place_that_cannot_be_written_leaves_the_last_results(detect):
    """Root ignores permissions, so a file and a dead link stand in for read-only folders."""
    detect("in", out="out")
    before = files()
    with pytest.raises(NotADirectoryError):
        detect("in", out="out", draw="in/scene00.jpg/drawn")
    Path(".out.resume").unlink()
    Path(".out.resume").symlink_to("nowhere/journal")
    with pytest.raises(FileNotFoundError):
        detect("in", out="out")
    assert files() == before


def test_an_interrupted_job_does_not_take_over_drawings_that_it_never_made(detect):
    detect("in/scene00.jpg", draw="drawn")
    interrupt(detect, 1, "in", draw="drawn")
    Path("in/zzz.jpg").touch()
    detect("in", draw="drawn")
    Path("drawn/zzz.jpg").write_text("mine")
    with refused("zzz.jpg exists"):
        detect("in", draw="drawn")


def test_names_in_a_format_1_manifest_allow_new_drawings_but_not_new_labels(detect):
    detect("in", draw="drawn", **LABELS)
    for folder in ("drawn", "labels"):
        Path(folder, MANIFEST).write_bytes(b"\0".join([b"format 1", *map(os.fsencode, files(folder))]))
    Path("labels/.errors.jsonl.resume").unlink()
    Path("labels/scene00.txt").write_bytes(CORRECTED)
    assert detect("in", draw="drawn").images == 3
    with refused("scene00.txt has no checksum"):
        detect("in", **LABELS)
