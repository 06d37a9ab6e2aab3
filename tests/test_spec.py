"""Stored descriptions and files: whole, or one message."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from pipeline import Detector, PipelineError
from pipeline import spec as specs
from pipeline.build.int8 import calibration
from pipeline.build.int8.qdq import Setting
from pipeline.files import atomic
from pipeline.spec import Canvas, Origin, Sidecar, Spec, Thresholds
from tests.support import DEMO, ROOT

SPEC = Spec("YOLOv8", ("猫", "=1"), Canvas(640, 640, smaller=((480, 640),)), 2000, 8400, Origin("a.pt", "00"))
SPEC = replace(SPEC, thresholds=Thresholds(max_det=100))
SIDECAR = Sidecar(SPEC, Origin("a.onnx", "11"), "int8", 32, 3, "8.6.0", "H100", "9.0", 4, "22")


def load(text):
    return specs.loads(Sidecar, text, "x.json", "Build it again.")


def test_a_description_survives_storage():
    assert load(specs.dumps(SIDECAR)) == SIDECAR


@pytest.mark.parametrize("max_det", [0, 2.5, 3841])
def test_the_limit_on_objects_is_a_whole_number_that_an_engine_can_hold(max_det):
    with pytest.raises(PipelineError, match="max_det must be a whole number between 1 and 3840"):
        Thresholds(max_det=max_det)


def test_files_of_format_1_open_whole():
    """Users have such files, so these must never be written again. A sidecar holds what ONNX metadata does."""
    assert load((ROOT / "tests/stored/sidecar-1.json").read_bytes()) == SIDECAR
    stored = calibration.load(ROOT / "tests/stored/calibration-1.json", "00")
    assert (stored.settings, stored.held_out) == ((Setting("images", 0.5, ((0.25, -1.0),)),), (1,))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2.*upgrade"),
        ('"format": 1,', "", "'format' is missing"),
        ('"batch": 32', '"batch": "32"', "batch cannot be '32'"),
        ('"int8"', '"int4"', "precision cannot be"),
        ('"conf": 0.25', '"conf": 25', "between 0 and 1"),
        ('"height": 640', '"height": 0', "no canvas"),
    ],
)
def test_a_wrong_description_names_its_fault(old, new, message):
    with pytest.raises(PipelineError, match=rf"x\.json.*{message}.*Build it again"):
        load(specs.dumps(SIDECAR).replace(old, new))


def test_no_damage_to_a_description_raises_anything_else():
    chance, text, refused = random.Random(0), specs.dumps(SIDECAR).encode(), 0
    for _ in range(1500):
        at = chance.randrange(len(text))
        junk = chance.choice([b"", b"null", b"[]", b"{}", b"-1", b"1e999", b'"', bytes([chance.randrange(256)])])
        try:
            load(text[:at] + junk + text[at + chance.randrange(5) :])
        except PipelineError:
            refused += 1
    for value in ([], 1, None, {"format": None}, {"format": 1, "spec": []}):
        with pytest.raises(PipelineError):
            load(json.dumps(value))
    assert refused > 500


@pytest.mark.parametrize("keep", [0, 0.001, 0.5, 0.99995])
def test_a_truncated_onnx_file_gives_one_message(exported, tmp_path, keep):
    whole = exported(DEMO).read_bytes()
    (tmp_path / "cut.onnx").write_bytes(whole[: int(len(whole) * keep)])
    with pytest.raises(PipelineError, match=r"cut\.onnx.*again"):
        Detector(tmp_path / "cut.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "model.engine"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    with pytest.raises(PipelineError, match="git lfs pull"):
        Detector(tmp_path / name)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (target := tmp_path / "model.onnx").write_text("old")
    with suppress(KeyboardInterrupt), atomic(target) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
