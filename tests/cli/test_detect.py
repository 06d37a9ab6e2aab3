"""`detect` on ordinary and bad files. What depends on the decoder runs on both back ends."""

import csv
import json
import os
import pty
import shlex
import shutil
from contextlib import suppress

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from pipeline import Detector
from pipeline.cli import main
from pipeline.images.jpeg import gpu_header
from tests.images import forms
from tests.support import DEMO, SCENES, cli, data, iou, photos, reference
from tests.video import clips


@pytest.fixture
def model(exported):
    return exported(DEMO)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forms.write_all(tmp_path / "in", {scene.name: scene.read_bytes() for scene in SCENES[:3]})
    return tmp_path / "in"


def detect(model, *words):
    return main(["detect", *map(str, words), "--model", str(model)])


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_alike(record, wanted, overlap=0.9):
    """The same size, and each finds the other's confident objects."""
    assert (record.get("width"), record.get("height")) == (wanted.get("width"), wanted.get("height")), record
    for one, other in ((record, wanted), (wanted, record)):
        for found in (found for found in one.get("detections", []) if found["score"] > 0.5):
            boxes = [rival["box"] for rival in other["detections"] if rival["class_id"] == found["class_id"]]
            assert iou(found["box"], boxes).max(initial=0) >= overlap, (record, wanted)


def test_records_match_the_reference_on_a_pipe(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forms.write_all(tmp_path / "in", {photo.name: photo.read_bytes() for photo in photos(3)})
    done = cli("detect", "in", "--model", exported("yolov8n.pt"))
    assert done.returncode == 0 and "3 images" in done.stderr and "ONNX Runtime" in done.stderr
    for line, wanted, photo in zip(done.stdout.splitlines(), reference("yolov8n")[:3], photos(3), strict=True):
        record = json.loads(line)
        assert list(record) == ["source", "width", "height", "detections"] and record["source"] == f"in/{photo.name}"
        assert_alike(record, wanted, overlap=0.99)


def test_the_same_photo_in_every_form_gives_the_same_boxes(demo_model, tmp_path):
    photo = cv2.imread(str(SCENES[0]))  # it has no symmetry, so any wrong turn or mirroring shows
    same = forms.lossless_forms(photo)
    similar = forms.lossy_forms(photo)
    similar |= {"palette.png": forms.saved(photo, "PNG", "P"), "grey.jpg": forms.saved(photo, "JPEG", "L", quality=97)}
    # These two lose colours, so each is held against a plain file of what is left.
    twins = {f"{name}.bmp": forms.saved(forms.by_opencv(similar[name]), "BMP") for name in ("palette.png", "grey.jpg")}
    forms.write_all(tmp_path / "in", same | similar | twins)
    assert detect(demo_model, tmp_path / "in", "--out", tmp_path / "out") == 0
    found = {record["source"].rpartition("/")[2]: record for record in records(tmp_path / "out")}
    assert sorted(found) == sorted(same | similar | twins) and found["plain.png"]["detections"][0]["score"] > 0.5
    for name in same | similar:
        assert_alike(found[name], found.get(f"{name}.bmp", found["plain.png"]), overlap=0.99 if name in same else 0.8)


@pytest.mark.gpu
def test_gpu_and_cpu_decoders_agree_on_every_file_of_the_format_suite(exported, tuned, tmp_path):
    files = forms.format_suite()
    assert sum(gpu_header(path.read_bytes()) is not None for path in files) > 20
    for decoder in ("gpu", "cpu"):
        assert detect(tuned(exported(DEMO)), *files, "--decoder", decoder, "--out", tmp_path / decoder) == 1
    for on_gpu, on_cpu in zip(records(tmp_path / "gpu"), records(tmp_path / "cpu"), strict=True):
        assert on_gpu.get("error") == on_cpu.get("error")
        assert_alike(on_gpu, on_cpu, overlap=0.8)


@pytest.mark.parametrize("damage", [forms.damaged_jpegs, forms.garbled_jpegs])
def test_a_bad_file_gives_an_error_record_and_costs_no_other_image(demo_model, damage, tmp_path):
    good = SCENES[0]
    files = {
        **damage(good.read_bytes()),
        "empty.jpg": b"",
        "page.png": b"<html>",
        "huge.png": forms.black_png(20000, 20000),
    }
    bad = [*forms.write_all(tmp_path, files), tmp_path / "vanished.jpg"]
    mixed = [good, *(path for one in bad for path in (one, good))]
    assert detect(demo_model, *mixed, "--out", tmp_path / "out") == 1
    found = records(tmp_path / "out")
    assert [record["source"] for record in found if "error" in record] == list(map(str, bad))
    assert len(found) == 2 * len(bad) + 1 and found[0]["detections"]
    for record in found[::2]:
        assert_alike(record, found[0], overlap=0.99)


def test_bit_depth_settles_a_dark_12_bit_photo(model, tmp_path):
    dark = cv2.imread(str(SCENES[0])) // 2
    files = forms.write_all(
        tmp_path, {"8.png": forms.saved(dark, "PNG"), "12.png": forms.encoded(forms.deep(dark, 12), ".png")}
    )
    assert detect(model, *files, "--out", tmp_path / "out") == 1
    assert "--bit-depth" in records(tmp_path / "out")[1]["error"]
    assert detect(model, *files, "--out", tmp_path / "out", "--bit-depth", 12, "--draw", tmp_path / "drawn") == 0
    plain, deep = records(tmp_path / "out")
    assert plain["detections"] == deep["detections"] != []


def test_drawings_mirror_the_inputs_and_are_not_read_again(model, folder, capsys):
    photo = cv2.imread(str(SCENES[0]))
    files = {"a.jpg": forms.saved(photo, "JPEG", orientation=6), "a.bmp": forms.saved(photo, "BMP")}
    files |= {"sub/a.jpg": files["a.jpg"], os.fsdecode(b"caf\xe9.png"): forms.saved(photo, "PNG"), "notes.txt": b""}
    forms.write_all(folder, files)
    for _ in range(2):
        assert detect(model, "in", "--draw", "in/drawn", "--out", "out") == 0
        assert len(records(folder.parent / "out")) == 7
    assert "Skipped 7 earlier drawings, 1 other file" in capsys.readouterr().err
    for name in ("a.jpg", "a.bmp.jpg", "sub/a.jpg", os.fsdecode(b"caf\xe9.png")):
        changed = cv2.absdiff(forms.by_opencv((folder / "drawn" / name).read_bytes()), photo).max(axis=2) > 60
        assert 0.002 < changed.mean() < 0.1
    assert all((folder / name).read_bytes() == content for name, content in files.items())


def test_coco_output_is_read_by_pycocotools_and_errors_go_beside_it(model, folder):
    (folder / "bad.jpg").touch()
    assert detect(model, "in", "--format", "coco", "--out", "out.json") == 1
    truth = COCO()
    truth.dataset = {"info": {}, "images": [{"id": scene.stem} for scene in SCENES[:3]], "categories": []}
    truth.createIndex()
    circle, *stars = truth.loadRes("out.json").imgToAnns["scene00"]
    assert [one["category_id"] for one in (circle, *stars)] == [0, 3, 3]
    assert circle["bbox"] == pytest.approx([451.7, 229.1, 147.8, 147.8], abs=4)  # its label, in pixels
    errors = folder.parent / "out.json.errors.jsonl"
    assert [record["source"] for record in records(errors)] == ["in/bad.jpg"]
    (folder / "bad.jpg").unlink()
    assert detect(model, "in", "--format", "coco", "--out", "out.json") == 0 and not errors.exists()


def test_coco_output_has_the_datasets_own_ids(exported, tmp_path):
    small = exported("yolov8n.pt", "--imgsz", 160)
    assert detect(small, photos(2)[1], "--format", "coco", "--out", tmp_path / "out.json") == 0
    truth = COCO(data("coco-val", "instances.json"))
    (bear,) = truth.loadRes(str(tmp_path / "out.json")).imgToAnns[285]
    assert truth.cats[bear["category_id"]]["name"] == "bear"


def test_yolo_labels_resemble_the_datasets(model, folder):
    (folder / "bad.jpg").touch()
    assert detect(model, "in", "--format", "yolo", "--out", "labels") == 1
    ours = sorted(np.loadtxt("labels/scene00.txt").tolist())
    theirs = sorted(np.loadtxt(SCENES[0].parents[1] / "labels/scene00.txt").tolist())
    assert np.array(ours) == pytest.approx(np.array(theirs), abs=0.02)
    assert (folder.parent / "labels/classes.txt").read_text() == "circle\nsquare\ntriangle\nstar\n"
    assert [record["source"] for record in records(folder.parent / "labels/errors.jsonl")] == ["in/bad.jpg"]


def test_filters_give_what_the_api_gives(model, folder, capsys):
    assert detect(model, "in", "--out", "out", "--classes", "star,0", "--conf", 0.3, "--batch", 2, "--max-det", 2) == 0
    with Detector(model, classes=["star", 0], conf=0.3, max_det=2) as detector:
        wanted = [detector(scene).class_name for scene in SCENES[:3]]
    assert [[found["name"] for found in record["detections"]] for record in records(folder.parent / "out")] == wanted
    assert ["circle", "star"] in wanted and "warning" not in capsys.readouterr().err


def test_a_model_among_the_sources_is_the_model(model, folder, capsys):
    shutil.copy(model, "best.onnx")
    for more in ([], ["--model", "./best.onnx"]):
        assert main(["detect", "best.onnx", "in", "--out", "out", *more]) == 0
        assert [len(record["detections"]) > 0 for record in records(folder.parent / "out")] == [True] * 3
    for words, message in [
        (["best.onnx", "in", "--model", str(model)], "takes one model"),
        (["best.onnx"], "nothing to detect in"),
        (["in", "missing.engine"], "missing.engine"),
    ]:
        assert main(["detect", *words]) == 2 and message in capsys.readouterr().err


@pytest.fixture
def crowded(exported, folder):
    """The start of a command whose one image has more objects than the default limit."""
    return exported(DEMO, "--nms", "runtime"), "in/scene00.jpg", "--conf", 0, "--iou", 1


def test_a_result_cut_by_a_default_limit_is_marked_in_every_format(crowded, folder, capsys):
    top = folder.parent
    for name in ("jsonl", "csv", "coco", "yolo"):
        for resume in ([], ["--resume"]):
            assert detect(*crowded, "--format", name, "--out", name, *resume) == 1
            assert "1 result reached a limit" in capsys.readouterr().err
    assert records(top / "jsonl")[0]["truncated"]
    assert [row["truncated"] for row in csv.DictReader((top / "csv").read_text().splitlines())] == ["1"] * 1000
    assert [entry["truncated"] for entry in json.loads((top / "coco").read_text())] == [True] * 1000
    for errors in ("coco.errors.jsonl", "yolo/errors.jsonl"):
        assert [(one["source"], one["truncated"]) for one in records(top / errors)] == [("in/scene00.jpg", True)]
    assert (top / "yolo/scene00.txt").read_text().count("\n") == 1000
    status, shown = on_a_terminal("--model", *crowded)
    assert status == 1 and b"(truncated)" in shown and b"make room with --max-det 3840" in shown


def test_a_limit_that_the_user_set_is_no_fault(crowded, folder):
    assert detect(*crowded, "--out", "out", "--max-det", 1000) == 0
    (record,) = records(folder.parent / "out")
    assert len(record["detections"]) == 1000 and "truncated" not in record


def test_the_advice_for_truncated_results_makes_room(exported, tmp_path, capsys):
    flags = "--imgsz", 320, "--names", "a,b,c,d", "--conf", 0, "--iou", 1
    full = shutil.copy(exported(DEMO, *flags), tmp_path / "m.onnx")
    assert detect(full, SCENES[0], "--out", tmp_path / "out") == 1
    advice = capsys.readouterr().err.partition("make room with ")[2].rstrip(".\n")
    assert detect(full, SCENES[0], "--out", tmp_path / "out", *shlex.split(advice)) == 0
    assert len(records(tmp_path / "out")[0]["detections"]) > 1000


def test_a_checkpoint_runs_in_one_step_with_a_threshold_for_each_class(model, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent / "cache"))
    words = ("in", "--conf", "0.01,star=0.999", "--iou", 0.3, "--device", "cpu")
    assert detect(DEMO, *words, "--out", "checkpoint") == 0
    assert detect(DEMO, *words, "--out", "checkpoint", "--resume") == 0
    assert detect(model, *words, "--out", "onnx") == 0
    found = records(folder.parent / "checkpoint")
    for one, wanted in zip(found, records(folder.parent / "onnx"), strict=True):
        assert_alike(one, wanted, overlap=0.99)
    names = {one["name"] for record in found for one in record["detections"]}
    assert "circle" in names and "star" not in names


def test_large_pictures_get_one_mention_of_tiles_and_tiles_find_their_objects(model, folder, capsys):
    scene = cv2.imread(str(SCENES[0]))
    large = cv2.copyMakeBorder(scene, 0, 0, 0, 4000, cv2.BORDER_REPLICATE)
    for name in ("a.png", "b.png"):
        cv2.imwrite(name, large)
    assert detect(model, "in") == 0
    assert "--tile" not in capsys.readouterr().err
    assert detect(model, "a.png", "b.png") == 0
    assert capsys.readouterr().err.count("2 pictures shrunk more than 4 times") == 1
    assert detect(model, "a.png", "--out", "out", "--tile", 512) == 0
    assert "shrunk" not in capsys.readouterr().err
    assert {"star", "circle"} <= {one["name"] for one in records(folder.parent / "out")[0]["detections"]}
    assert detect(model, "a.png", "--out", "out", "--resume") == 2
    assert "made with --tile 512" in capsys.readouterr().err


def test_quiet_leaves_only_results_and_problems(model, folder, capsys):
    assert detect(model, "in", "-q") == 0
    printed = capsys.readouterr()
    assert (len(printed.out.splitlines()), printed.err) == (3, "")
    assert main(["-q", "detect", "in", "gone.jpg", "--model", str(model)]) == 1
    assert "gone.jpg" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "no image or video in nowhere"),
        ("in --draw in", "overwrite the input"),
        ("in --draw kept", "is a file"),
        ("in --out in/scene00.jpg", "named like an input"),
        ("in kept --out kept --overwrite", "overwrite the input"),
        ("in --draw in --overwrite", "overwrite the input"),
        ("in --out kept", "replace it with --overwrite"),
        ("in --out in", "is a folder"),
        ("in --format yolo", "Name a folder"),
        ("in --stride 3", "the sources hold none"),
        ("in --out new --draw new", "different names"),
        ("in --resume", "needs --out"),
        ("in --out kept --resume", "describes its job"),
        ("in --out kept --classes unicorn", "no class"),
        ("in --out kept --conf stra=0.5", "no class"),
        ("in --tile-overlap 0.3", "Add --tile"),
        ("in --counts c.json", "Add --line or --zone"),
        ("in --line 1,2,3", "four numbers"),
        ("in --line 1,2,3,4 --counts kept", "replace it with --overwrite"),
        ("in --line 1,2,3,4 --counts c --out c", "different names"),
        ("in --fps 5", "Add --track"),
        ("in --labels-only", "--format yolo"),
        ("in --crops kept", "is a file"),
        ("in --crops d --draw d", "different names"),
        ("--files-from nowhere", "does not exist"),
        ("--files-from kept --out kept --overwrite", "overwrite the input"),
        ("in --out kept --overwrite --draw in", "overwrite the input"),
    ],
)
def test_a_refusal_is_one_message_and_changes_nothing(model, folder, capsys, words, message):
    (folder.parent / "kept").write_text("earlier results")
    before = {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}
    assert detect(model, *words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()} == before


def test_resume_refuses_another_model_other_options_or_other_sources(exported, model, folder, capsys):
    assert detect(model, "in", "--out", "out") == 0
    whole = (folder.parent / "out").read_bytes()
    for other, words, message in [
        (exported(DEMO, "--nms", "runtime"), "in", "another model"),
        (model, "in --conf 0.5", "--conf 0.25, not 0.5"),
        (model, "in --conf star=0.5", "--conf 0.25, not star=0.5"),
        (model, "in --track", "no --track"),
        (model, "in --crops crops", "no --crops"),
        (model, "in --classes star", "--classes"),
        (model, "in --draw drawn", "--draw"),
        (model, "in --format csv", "--format"),
        (model, "in/*.jpg", "another list of sources"),
    ]:
        assert detect(other, *words.split(), "--out", "out", "--resume") == 2
        assert message in capsys.readouterr().err
    assert detect(shutil.copy(model, "moved.onnx"), "in", "--out", "out", "--resume", "--batch", 1, "--conf", 0.25) == 0
    assert (folder.parent / "out").read_bytes() == whole


def on_a_terminal(*words):
    screen, terminal = pty.openpty()
    done = cli("detect", *words, capture_output=False, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while more := os.read(screen, 1 << 16):
            shown += more
    os.close(screen)
    return done.returncode, shown


def test_records_asked_for_on_a_terminal_are_not_mixed_with_the_progress_bar(model, folder, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    status, shown = on_a_terminal(SCENES[0], "--model", model, "--format", "jsonl")
    assert status == 0 and json.loads(shown.splitlines()[0])["detections"][0]["name"] == "circle"


def test_the_bar_knows_the_length_of_a_video(model, folder, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    clips.write(folder / "a.mp4", 21)
    clips.write(folder / "b.mkv", 12)
    status, shown = on_a_terminal("in", "--model", model, "--stride", 2, "--out", "out")
    assert status == 0 and b"/20" in shown and len(records(folder.parent / "out")) == 20


def test_a_terminal_gets_findings_instead_of_json(model, folder):
    (folder / "\x1b[2Jbad.jpg").touch()
    status, shown = on_a_terminal("in", "--model", model)
    assert status == 1 and b"scene00.jpg: 2 star, 1 circle" in shown and b"images/s" in shown
    assert b"it is empty" in shown and b'"detections"' not in shown and b"\x1b[2J" not in shown
