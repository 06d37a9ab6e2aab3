"""A list of candidates that runs out is reported, by the graph and by the CPU back end."""

import cv2
import pytest

from pipeline import Detector, onnxfile
from pipeline.export.tails import attach_tail
from pipeline.runtime.letterbox import letterbox
from pipeline.runtime.onnxrt import session
from tests.support import ROOT

SCENE = cv2.imread(str(ROOT / "samples" / "images" / "scene00.jpg"))


@pytest.mark.parametrize(("conf", "max_det", "runs_out"), [(0, 3000, True), (0, 2, False), (0.25, 100, False)])
def test_only_a_list_that_may_have_cost_a_detection_is_flagged(exported, conf, max_det, runs_out):
    flags = ("--conf", conf, "--iou", 0.01, "--max-det", max_det, "--imgsz", 640, "--nms", "onnx")
    path = exported(ROOT / "weights" / "demo.pt", *flags)
    model, spec = onnxfile.load(path)
    flagged = attach_tail(onnxfile.detach_tail(model, spec), spec, flag_overflow=True)
    _, _, scores, _ = session(flagged).run(None, {"images": letterbox(SCENE, spec.canvas)[0][None]})
    assert (scores[0, -1] == -1) == runs_out
    with Detector(path) as detector:
        assert detector(SCENE).truncated == runs_out
