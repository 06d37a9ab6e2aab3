"""What the tails make of a list of candidates that runs out, and of equal scores."""

import cv2
import numpy as np
import pytest

from pipeline import Detector, onnxfile
from pipeline.export.tails import PLUGIN, attach_tail
from pipeline.graph import gs, to_model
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


def test_the_plugin_gets_no_equal_scores(exported):
    model, spec = onnxfile.load(exported(ROOT / "weights" / "demo.pt", "--imgsz", 640))
    graph, feed = gs.import_onnx(model), {"images": np.zeros((1, 3, 640, 640), np.float32)}
    graph.outputs = [next(node for node in graph.nodes if node.op == PLUGIN).inputs[1]]
    graph.outputs[0].dtype = np.float32
    scores = session(onnxfile.detach_tail(model, spec)).run(None, feed)[1][0]
    given = session(to_model(graph)).run(None, feed)[0][0].max(axis=1)
    assert (np.diff(scores) == 0).mean() > 0.5  # most cells of a blank image score the same
    assert (np.diff(given) < 0).all() and given == pytest.approx(scores, rel=2.5e-4) and given[0] == scores[0]
