"""Cropping a head's branches leaves every candidate above the threshold as the whole graph gives it."""

import cv2
import numpy as np
import pytest

from pipeline.backends.onnxruntime.cropping import MIN_SCORE, crop_branches
from pipeline.geometry import letterbox
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.spec import Canvas
from tests.support import photos

CROPPED = [["yolov8n.pt"], ["yolov8n.pt", "--aspect"], ["yolov8n-seg.pt"], ["yolo11n-pose.pt"], ["yolov8n-obb"]]
WHOLE = [["yolo26n"], ["yolov5n.pt"], ["yolox_nano.onnx"]]


@pytest.mark.parametrize("recipe", CROPPED + WHOLE, ids=" ".join)
def test_only_candidates_below_the_threshold_change(exported, recipe):
    model, spec = onnxfile.load(exported(*recipe))
    model, canvas = onnxfile.detach_tail(model, spec), Canvas(*spec.canvas.least)
    images = np.stack([letterbox(cv2.imread(str(path)), canvas)[0] for path in photos(3)])
    for batch in (images[:1], images[1:]):
        expected = open_session(model).run(None, {"images": batch})
        for conf in (1.0, *expected[1][0, [1, 40]], 0.0):
            found = open_session(crop_branches(model)).run(None, {"images": batch, MIN_SCORE: np.float32([conf])})
            passing = expected[1] > conf
            for ours, whole in zip(found[:4], expected, strict=False):
                assert np.allclose(ours[passing], whole[passing], atol=1e-3)
            if conf == 1:
                assert np.allclose(found[0], expected[0], atol=1e-3) == (recipe in WHOLE)
