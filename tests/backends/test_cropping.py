"""Cropping a head's branches leaves every candidate above the threshold as the whole graph gives it."""

import numpy as np
import pytest

from pipeline.backends.onnxruntime.cropping import MIN_SCORE, crop_branches
from pipeline.export.check import probe_pictures
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from tests.support import DEMO

CROPPED = [["yolov8n"], ["yolov8n", "--aspect"], ["yolov8n-seg"], ["yolo11n-pose"], ["yolov8n-obb"], ["yolo26n"]]
WHOLE = [[DEMO], ["yolov8n-rtdetr"], ["yolo26n", "--nms", "none"]]


@pytest.mark.parametrize("recipe", CROPPED + WHOLE, ids=lambda recipe: "demo" if DEMO in recipe else " ".join(recipe))
def test_only_candidates_below_the_threshold_change(exported, recipe):
    model, spec = onnxfile.load(exported(*recipe))
    model = onnxfile.detach_tail(model, spec)
    whole = open_session(model)
    cropped = open_session(crop_branches(model))
    images = probe_pictures(3, *spec.canvas.least)
    for batch in (images[:1], images[1:]):
        expected = whole.run(None, {"images": batch})
        scores = expected[1]
        for conf in (1.0, scores[0, 1], scores[0, 40], 0.0):
            found = cropped.run(None, {"images": batch, MIN_SCORE: np.float32([conf])})
            passing = scores > conf
            for ours, theirs in zip(found[:4], expected, strict=False):
                assert np.allclose(ours[passing], theirs[passing], atol=1e-3)
            if conf == 1:  # nothing passes, so a cropped branch computes next to nothing
                assert np.allclose(found[0], expected[0], atol=1e-3) == (recipe in WHOLE)
