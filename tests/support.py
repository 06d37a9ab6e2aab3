"""Helpers for tests: shared data, the command line, and matching of detections."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("PIPELINE_TEST_DATA", ROOT.parent / "shared" / "data"))
DEMO = ROOT / "weights" / "demo.pt"
SCENES = sorted((ROOT / "samples" / "images").iterdir())

# Arguments of `export` that give each kind of graph that a build has to handle.
FLOAT_RECIPES = [
    ["yolov8n.pt"],
    ["yolov8n.pt", "--aspect"],
    ["yolov8n-seg.pt"],
    ["yolo11n-pose.pt"],
    ["yolov5n.pt"],
    ["yolox_nano.onnx"],
]
# Those of the other families. A name without a suffix is a layout of Ultralytics', which gets seeded weights.
OTHER_FAMILIES = [
    ["yolov5s-focus.pt"],
    *([f"yolov7{name}-narrow.pt", "--imgsz", "256x320"] for name in ("-tiny", "", "-e6e")),
    *([layout] for layout in ("yolov3-tiny", "yolov5n-p6", "yolov6n", "yolov9t", "yolov10n", "yolo12n", "yolo26n")),
    ["yolov8n-obb"],
    ["yolov8n-rtdetr"],
]


def data(*parts):
    """A file of the third-party test data. Without it the test is skipped, unless PIPELINE_TEST_DATA promised it."""
    path = DATA.joinpath(*parts)
    if not path.exists():
        stop = pytest.fail if "PIPELINE_TEST_DATA" in os.environ else pytest.skip
        stop(f"needs third-party test data: {'/'.join(parts)}")
    return path


def photos(count=20):
    """The first COCO photos; the references cover twenty."""
    return sorted(data("coco-val", "images").iterdir())[:count]


def reference(model):
    return [json.loads(line) for line in data("reference", f"{model}.jsonl").read_text().splitlines()]


def cli(*words, cwd=None, **options):
    """Run a command as a user does, in a process of its own."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, "-m", "pipeline", *map(str, words)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": paths},
        **{"capture_output": True, "text": True, "timeout": 900, **options},
    )


@contextmanager
def started(*words, **options):
    """A command that runs for the length of the block. It heeds signals even if the tests run under nohup or with &."""

    def heed_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    command = [sys.executable, "-m", "pipeline", *map(str, words)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=heed_signals, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def iou(a, b):
    """[N,4] and [M,4] -> [N,M]."""
    a, b = np.reshape(a, (-1, 1, 4)), np.reshape(b, (1, -1, 4))
    both = np.clip(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0, None).prod(-1)
    return both / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - both + 1e-12)


def corner_gap(ours, theirs):
    """How far the corners [...,4,2] of rotated boxes are from those of one other, in whatever order."""
    return np.linalg.norm(ours[..., None, :] - theirs, axis=-1).min(-2).max(-1)


def share_found(results, records, overlap):
    """The share of the reference's detections that have one of their class with at least this IoU."""
    hits = [
        bool((iou(wanted["box"], found.xyxy[found.class_id == wanted["class_id"]]) >= overlap).any())
        for found, record in zip(results, records, strict=True)
        for wanted in record["detections"]
    ]
    return sum(hits) / len(hits)


def assert_matches(results, records, pixels=1.0, score=0.01):
    """The same detections as the reference. Returns the pairs.

    Those within 0.005 of the threshold may differ, and so may those that tie for the last of the 100 places.
    """
    pairs = []
    for found, record in zip(results, records, strict=True):
        assert (found.width, found.height) == (record["width"], record["height"])
        free = np.ones(len(found), bool)
        full = len(found) == len(record["detections"]) == 100
        sure = max(0.255, record["detections"][-1]["score"] + score) if full else 0.255
        for wanted in record["detections"]:
            near = free & (found.class_id == wanted["class_id"]) & (abs(found.confidence - wanted["score"]) <= score)
            near &= abs(found.xyxy - wanted["box"]).max(axis=1) <= pixels
            assert near.any() or wanted["score"] < sure, f"{record['source']} lacks {wanted}"
            if near.any():
                free[near.argmax()] = False
                pairs.append((found, int(near.argmax()), wanted))
        assert (found.confidence[free] < sure).all(), f"{record['source']} has extra {found.xyxy[free]}"
    assert pairs
    return pairs


def assert_same(found, expected, pixels=0.1):
    """Two results for the same pixels."""
    assert found.class_id.tolist() == expected.class_id.tolist()
    assert found.xyxy == pytest.approx(expected.xyxy, abs=pixels)
    assert found.confidence == pytest.approx(expected.confidence, abs=0.002)


def fake_engine(path, onnx_file, **fields):
    """Four bytes and a true sidecar, for what happens before TensorRT is asked."""
    from pipeline import spec as specs
    from pipeline.backends import describe
    from pipeline.files import sha256

    path.write_bytes(b"plan")
    origin = specs.Origin(onnx_file.name, sha256(onnx_file))
    made = specs.Sidecar(describe(onnx_file), origin, "fp16", 32, 3, "10.3.0", "Orin", "8.7", 4, sha256(path))
    specs.sidecar_path(path).write_text(specs.dumps(dataclasses.replace(made, **fields)))
    return path
