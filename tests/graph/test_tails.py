"""What the tails make of a list of candidates that runs out, and of equal scores."""

import cv2
import numpy as np
import pytest

from pipeline import Detector
from pipeline.geometry import letterbox
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import gs, to_model
from pipeline.graph.tails import PLUGIN, attach_tail
from pipeline.spec import CLASSES, SCORES
from tests.support import ROOT

SCENE = cv2.imread(str(ROOT / "samples" / "images" / "scene00.jpg"))


@pytest.mark.parametrize(("conf", "max_det", "runs_out"), [(0, 3000, True), (0, 2, False), (0.25, 100, False)])
def test_only_a_list_that_may_have_cost_a_detection_is_flagged(exported, conf, max_det, runs_out):
    flags = ("--conf", conf, "--iou", 0.01, "--max-det", max_det, "--imgsz", 640, "--nms", "onnx")
    path = exported(ROOT / "weights" / "demo.pt", *flags)
    model, spec = onnxfile.load(path)
    flagged = attach_tail(onnxfile.detach_tail(model, spec), spec, for_engine=True)
    _, _, scores, _ = open_session(flagged).run(None, {"images": letterbox(SCENE, spec.canvas)[0][None]})
    assert (scores[0, -1] == -1) == runs_out
    with Detector(path) as detector:
        assert detector(SCENE).truncated == runs_out


@pytest.mark.parametrize("conf", [0.001, 0.25])
def test_an_engines_plugin_gets_no_equal_scores_and_its_choices_lead_back_to_the_true_ones(exported, conf):
    model, spec = onnxfile.load(exported(ROOT / "weights" / "demo.pt", "--imgsz", 640, "--conf", conf))
    graph = gs.import_onnx(attach_tail(onnxfile.detach_tail(model, spec), spec, for_engine=True))
    plugin, scores = next(node for node in graph.nodes if node.op == PLUGIN), graph.tensors()[SCORES]
    (count, _, kept, _), table, final = plugin.outputs, plugin.inputs[1], graph.outputs[2]
    classes = graph.tensors()[CLASSES]

    def run(output, feed):
        for tensor, values in feed:
            tensor.inputs.clear()
            tensor.dtype, tensor.shape = values.dtype, values.shape
        output.dtype, graph.inputs, graph.outputs = np.float32, [tensor for tensor, _ in feed], [output]
        return open_session(to_model(graph.copy())).run(None, {tensor.name: values for tensor, values in feed})[0]

    random = np.random.default_rng(0)
    true = np.sort(random.integers(0, 300, (2, spec.candidates)) / np.float32(300))[:, ::-1].astype("f4")
    given = run(table, [(scores, true), (classes, random.integers(0, len(spec.names), true.shape, "i4"))]).max(axis=2)
    assert ((given >= plugin.attrs["score_threshold"]) == (true > conf)).all()
    assert (given.astype(np.float16) == given).all() and (np.diff(given)[true[:, 1:] > conf] < 0).all()

    picks = np.sort(random.choice((true > conf).sum(axis=1).min(), 60, replace=False))
    padded = [np.pad(values[:, picks], ((0, 0), (0, 40))) for values in (given, true)]
    assert (run(final, [(scores, true), (kept, padded[0]), (count, np.full((2, 1), 60, "i4"))]) == padded[1]).all()
