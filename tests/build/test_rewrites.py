"""The rewrites for speed leave every family's candidates as they were."""

from collections import Counter

import cv2
import numpy as np
import pytest

from pipeline import onnxfile
from pipeline.build.rewrites import for_fp16, for_int8
from pipeline.runtime.letterbox import letterbox
from pipeline.runtime.onnxrt import session
from tests.support import FLOAT_RECIPES, photos

RECIPES = [*FLOAT_RECIPES, ["yolo26n_int8.onnx"]]


@pytest.mark.parametrize("rewrite", [for_fp16, for_int8])
@pytest.mark.parametrize("recipe", RECIPES, ids=" ".join)
def test_the_function_is_kept(exported, recipe, rewrite):
    model, spec = onnxfile.load(exported(*recipe))
    model, feed = (
        onnxfile.detach_tail(model, spec),
        {"images": letterbox(cv2.imread(str(photos()[0])), spec.canvas)[0][None]},
    )
    (boxes, scores, *_), (new_boxes, new_scores, *_) = (session(m).run(None, feed) for m in (model, rewrite(model)))
    assert new_scores == pytest.approx(scores, abs=1e-4) and scores.max() > 0.5
    # Scores that are all but equal may swap places.
    assert abs(boxes[0, :50, None] - new_boxes[0]).max(axis=2).min(axis=1).max() < 0.01


def test_what_becomes_of_yolov8n(exported):
    model, spec = onnxfile.load(exported("yolov8n.pt"))
    graphs = [f(onnxfile.detach_tail(model, spec)).graph for f in (lambda m: m, for_fp16, for_int8)]
    before, half, int8 = (Counter(node.op_type for node in graph.node) for graph in graphs)
    assert before["Concat"] - half["Concat"] == 8 and int8["Split"] == 0 and before["Add"] - int8["Add"] == 4

    def widths(graph):
        kernels = {tensor.name: tensor.dims for tensor in graph.initializer}
        return np.array([kernels[node.input[1]][0] for node in graph.node if node.op_type == "Conv"])

    assert widths(graphs[1])[0] == 64 and np.count_nonzero(widths(graphs[1]) == 80) == 3
    assert sorted(widths(graphs[2])[widths(graphs[2]) % 32 > 0]) == [16, 80, 80, 80]
