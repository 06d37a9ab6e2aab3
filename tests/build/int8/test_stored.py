"""Calibration files that users have. The stored ones are of format 1, and must never be written again."""

import hashlib
import logging
import shutil
from pathlib import Path

import numpy as np
import onnx

from pipeline.build.int8.calibration import fingerprint
from pipeline.build.int8.groups import ScaleGroup
from pipeline.build.int8.options import Int8Options
from pipeline.build.workflow import build_engine
from pipeline.spec import Canvas
from tests.support import ROOT


def test_the_fingerprint_hashes_the_text_of_format_1():
    model = onnx.ModelProto(graph=onnx.GraphProto(name="g"))
    canvas = Canvas(480, 640, "top-left", 0, 4, ((320, 640),))
    groups = [ScaleGroup(("a", "it's"), ("a",), ("it's",), ("c",)), ScaleGroup(("d",), ("d",), (), ())]
    text = (
        "(2, Canvas(height=480, width=640, resize='top-left', pad=0, margin=4, smaller=((320, 640),)), "
        """[Group(tensors=('a', "it's"), sources=('a',), read=("it's",), convolutions=('c',)), """
        "Group(tensors=('d',), sources=('d',), read=(), convolutions=())], ['00', '11'], 'max', 0.0)"
    )
    wanted = hashlib.sha256(b"\x12\x01g" + text.encode()).hexdigest()
    assert fingerprint(model, canvas, groups, ["00", "11"], Int8Options(Path(), "max", max_float=0)) == wanted


def test_a_calibration_file_of_format_1_is_reused(tmp_path, caplog):
    """The model has a narrow stem, a split, a residual and concatenations, so the rewrites for INT8 are held too."""
    model, stored = (
        Path(shutil.copy(ROOT / "tests/stored" / n, tmp_path)) for n in ("block-1.onnx", "block-1.calib.json")
    )
    before = stored.read_bytes()
    for number in range(6):
        pixels = (np.arange(48 * 64 * 3) * (2 * number + 3) % 251).astype(np.uint8)
        (tmp_path / f"{number}.ppm").write_bytes(b"P6 64 48 255\n" + pixels.tobytes())
    with caplog.at_level(logging.INFO, "pipeline"):
        build_engine(model, output=tmp_path / "q.onnx", int8=True, calib=tmp_path, max_float=0, no_guard=True)
    assert "Reusing the calibration" in caplog.text and stored.read_bytes() == before
    assert "from an earlier version" in caplog.text
