"""`detect` on ordinary and bad files. What depends on the decoder runs on both back ends."""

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
from tests.support import ROOT, cli, data, iou, photos, reference


@pytest.fixture
def small(exported):
    return exported("yolov8n.pt", "--imgsz", 160)


@pytest.fixture(params=["onnx", pytest.param("engine", marks=pytest.mark.gpu)])
def model(request, exported, built):
    return built(exported("yolov8n.pt")) if request.param == "engine" else request.getfixturevalue("small")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forms.write_all(tmp_path / "in", {photo.name: photo.read_bytes() for photo in photos(3)})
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


def test_records_match_the_reference_on_a_pipe(exported, folder):
    done = cli("detect", "in", "--model", exported("yolov8n.pt"))
    assert done.returncode == 0 and "3 images" in done.stderr and "ONNX Runtime" in done.stderr
    for line, wanted, photo in zip(done.stdout.splitlines(), reference("yolov8n")[:3], photos(3), strict=True):
        record = json.loads(line)
        assert list(record) == ["source", "width", "height", "detections"] and record["source"] == f"in/{photo.name}"
        assert_alike(record, wanted, overlap=0.99)


def test_the_same_photo_in_every_form_gives_the_same_boxes(model, tmp_path):
    photo = cv2.imread(str(photos(3)[2]))  # a bed in one corner, so that any wrong turn or mirroring shows
    same, similar = forms.lossless_forms(photo), forms.lossy_forms(photo)
    similar |= {"palette.png": forms.saved(photo, "PNG", "P"), "grey.jpg": forms.saved(photo, "JPEG", "L", quality=97)}
    # These two lose colours, so each is held against a plain file of what is left.
    twins = {f"{name}.bmp": forms.saved(forms.by_opencv(similar[name]), "BMP") for name in ("palette.png", "grey.jpg")}
    forms.write_all(tmp_path / "in", same | similar | twins)
    assert detect(model, tmp_path / "in", "--out", tmp_path / "out") == 0
    found = {record["source"].rpartition("/")[2]: record for record in records(tmp_path / "out")}
    assert sorted(found) == sorted(same | similar | twins) and found["plain.png"]["detections"][0]["score"] > 0.5
    for name in same | similar:
        assert_alike(found[name], found.get(f"{name}.bmp", found["plain.png"]), overlap=0.99 if name in same else 0.8)


@pytest.mark.gpu
def test_gpu_and_cpu_decoders_agree_on_every_file_of_the_format_suite(exported, built, tmp_path):
    files = forms.format_suite()
    assert sum(gpu_header(path.read_bytes()) is not None for path in files) > 20
    for decoder in ("gpu", "cpu"):
        assert detect(built(exported("yolov8n.pt")), *files, "--decoder", decoder, "--out", tmp_path / decoder) == 1
    for on_gpu, on_cpu in zip(records(tmp_path / "gpu"), records(tmp_path / "cpu"), strict=True):
        assert on_gpu.get("error") == on_cpu.get("error")
        assert_alike(on_gpu, on_cpu, overlap=0.8)


@pytest.mark.parametrize("damage", [forms.damaged_jpegs, forms.garbled_jpegs])
def test_a_bad_file_gives_an_error_record_and_costs_no_other_image(model, damage, tmp_path):
    good = photos(2)[1]
    files = {
        **damage(good.read_bytes()),
        "empty.jpg": b"",
        "page.png": b"<html>",
        "huge.png": forms.black_png(20000, 20000),
    }
    bad = [*forms.write_all(tmp_path, files), tmp_path / "vanished.jpg"]
    mixed = [good, *(path for one in bad for path in (one, good))]
    assert detect(model, *mixed, "--out", tmp_path / "out") == 1
    found = records(tmp_path / "out")
    assert [record["source"] for record in found if "error" in record] == list(map(str, bad))
    assert len(found) == 2 * len(bad) + 1 and found[0]["detections"]
    for record in found[::2]:
        assert_alike(record, found[0], overlap=0.99)


def test_bit_depth_settles_a_dark_12_bit_photo(small, tmp_path):
    dark = cv2.imread(str(photos(2)[1])) // 2
    files = forms.write_all(
        tmp_path, {"8.png": forms.saved(dark, "PNG"), "12.png": forms.encoded(forms.deep(dark, 12), ".png")}
    )
    assert detect(small, *files, "--out", tmp_path / "out") == 1
    assert "--bit-depth" in records(tmp_path / "out")[1]["error"]
    assert detect(small, *files, "--out", tmp_path / "out", "--bit-depth", 12, "--draw", tmp_path / "drawn") == 0
    plain, deep = records(tmp_path / "out")
    assert plain["detections"] == deep["detections"] != []


def test_drawings_mirror_the_inputs_and_are_not_read_again(small, folder, capsys):
    photo = cv2.imread(str(photos(2)[1]))
    files = {"a.jpg": forms.saved(photo, "JPEG", orientation=6), "a.bmp": forms.saved(photo, "BMP")}
    files |= {"sub/a.jpg": files["a.jpg"], os.fsdecode(b"caf\xe9.png"): forms.saved(photo, "PNG"), "notes.txt": b""}
    forms.write_all(folder, files)
    for _ in range(2):
        assert detect(small, "in", "--draw", "in/drawn", "--out", "out") == 0
        assert len(records(folder.parent / "out")) == 7
    assert "Passed over 7 earlier drawings, 1 other file" in capsys.readouterr().err
    for name in ("a.jpg", "a.bmp.jpg", "sub/a.jpg", os.fsdecode(b"caf\xe9.png")):
        changed = cv2.absdiff(forms.by_opencv((folder / "drawn" / name).read_bytes()), photo).max(axis=2) > 60
        assert 0.002 < changed.mean() < 0.1
    assert all((folder / name).read_bytes() == content for name, content in files.items())


def test_coco_output_is_scored_by_pycocotools_and_errors_go_beside_it(small, folder):
    (folder / "bad.jpg").touch()
    assert detect(small, "in", "--format", "coco", "--out", "out.json") == 1
    truth = COCO(data("coco-val", "instances.json"))
    (bear,) = truth.loadRes("out.json").imgToAnns[285]
    assert truth.cats[bear["category_id"]]["name"] == "bear"
    assert [record["source"] for record in records(folder.parent / "out.json.errors.jsonl")] == ["in/bad.jpg"]


def test_yolo_labels_resemble_the_datasets_and_never_replace_them(small, folder):
    (folder / "bad.jpg").touch()
    assert detect(small, "in", "--format", "yolo", "--out", "ours") == 1
    name = f"{photos(2)[1].stem}.txt"
    assert np.loadtxt(f"ours/{name}") == pytest.approx(np.loadtxt(data("coco-val", "labels", name)), abs=0.08)
    assert [record["source"] for record in records(folder.parent / "ours/errors.jsonl")] == ["in/bad.jpg"]
    (theirs,) = forms.write_all(folder.parent / "theirs", {name: b"0 0.5 0.5 1 1"})
    assert detect(small, "in", "--format", "yolo", "--out", "theirs") == 2
    assert theirs.read_bytes() == b"0 0.5 0.5 1 1"


def test_filters_give_what_the_api_gives_and_a_full_list_is_reported(exported, small, folder, capsys):
    assert detect(small, "in", "--out", "out", "--classes", "bear,59", "--conf", 0.3, "--batch", 2) == 0
    with Detector(small, classes=["bear", 59], conf=0.3) as detector:
        wanted = [detector(photo).class_name for photo in photos(3)]
    assert [[found["name"] for found in record["detections"]] for record in records(folder.parent / "out")] == wanted
    assert ["bear"] in wanted and "warning" not in capsys.readouterr().err
    crowded = exported("yolov8n.pt", "--nms", "runtime")  # without a threshold, more anchors pass than its list holds
    assert detect(crowded, photos(1)[0], "--out", "out", "--classes", "bear", "--conf", 0) == 0
    assert records(folder.parent / "out")[0]["truncated"] and "Raise --conf" in capsys.readouterr().err


def test_the_command_that_makes_room_keeps_the_models_size_and_names(exported, tmp_path, capsys):
    flags = "--imgsz", 512, "--names", "a,b,c,d", "--conf", 0, "--iou", 0, "--max-det", 900
    model = shutil.copy(exported(ROOT / "weights" / "demo.pt", *flags), tmp_path / "m.onnx")
    assert detect(model, photos(1)[0], "--out", tmp_path / "out") == 0
    assert "cut crowded images" in capsys.readouterr().err  # no export has more candidates
    assert detect(model, photos(1)[0], "--out", tmp_path / "out", "--classes", "d") == 0
    assert main(shlex.split(capsys.readouterr().err.partition("make room: ")[2])[3:]) == 0
    with Detector(tmp_path / "m.e2e.onnx") as roomy:
        assert (roomy.names, roomy.spec.canvas.width, roomy.spec.tail) == (tuple("abcd"), 512, "runtime")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "no image or video in nowhere"),
        ("in --draw in", "overwrite the input"),
        ("in --draw kept", "is a file"),
        ("in --out in/000000000139.jpg", "named like an input"),
        ("in kept --out kept", "overwrite an input"),
        ("in --out in", "is a folder"),
        ("in --format yolo", "Name a folder"),
        ("in --stride 3", "the sources hold none"),
        ("in --out new --draw new", "different names"),
        ("in --resume", "needs --out"),
        ("in --out kept --resume", "describes its job"),
        ("in --out kept --classes unicorn", "no class"),
        ("in --out kept --iou 0.3", "baked in"),
        ("in --out kept --draw in", "overwrite the input"),
    ],
)
def test_a_refusal_is_one_message_and_changes_nothing(small, folder, capsys, words, message):
    (folder.parent / "kept").write_text("earlier results")
    before = {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}
    assert detect(small, *words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()} == before


def test_resume_refuses_another_model_other_options_or_other_sources(exported, small, folder, capsys):
    assert detect(small, "in", "--out", "out") == 0
    whole = (folder.parent / "out").read_bytes()
    for model, words, message in [
        (exported("yolov8n.pt"), "in", "another model"),
        (small, "in --conf 0.5", "--conf 0.25, not 0.5"),
        (small, "in --classes bear", "--classes"),
        (small, "in --draw drawn", "--draw"),
        (small, "in --format csv", "--format"),
        (small, "in/*.jpg", "another list of sources"),
    ]:
        assert detect(model, *words.split(), "--out", "out", "--resume") == 2
        assert message in capsys.readouterr().err
    assert detect(shutil.copy(small, "moved.onnx"), "in", "--out", "out", "--resume", "--batch", 1, "--conf", 0.25) == 0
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


def test_records_asked_for_on_a_terminal_are_not_mixed_with_the_progress_bar(small, folder, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    status, shown = on_a_terminal(photos(2)[1], "--model", small, "--format", "jsonl")
    assert status == 0 and json.loads(shown.splitlines()[0])["detections"][0]["name"] == "bear"


def test_a_terminal_gets_findings_instead_of_json(small, folder):
    (folder / "\x1b[2Jbad.jpg").touch()
    status, shown = on_a_terminal("in", "--model", small)
    assert status == 1 and b"000000000285.jpg: 1 bear" in shown and b"images/s" in shown
    assert b"it is empty" in shown and b'"detections"' not in shown and b"\x1b[2J" not in shown
