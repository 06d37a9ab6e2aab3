"""The rewrites for speed leave every family's candidates as they were."""

from collections import Counter

import cv2
import numpy as np
import pytest

from pipeline.build.rewrites import for_fp16, for_int8, for_runtime_tail
from pipeline.build.rewrites.folding import fold_pixels
from pipeline.geometry import letterbox
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import OPSET, Ops, gs, to_graph, to_model
from tests.support import FLOAT_RECIPES, OTHER_FAMILIES, photos

RECIPES = [*FLOAT_RECIPES, *OTHER_FAMILIES, ["yolo26n_int8.onnx"]]


@pytest.mark.parametrize("rewrite", [for_fp16, for_int8, for_runtime_tail])
@pytest.mark.parametrize("recipe", RECIPES, ids=" ".join)
def test_the_function_is_kept(exported, recipe, rewrite):
    model, spec = onnxfile.load(exported(*recipe))
    model, feed = (
        onnxfile.detach_tail(model, spec),
        {"images": letterbox(cv2.imread(str(photos()[0])), spec.canvas)[0][None]},
    )
    (boxes, scores, *_), (new_boxes, new_scores, *_) = (
        open_session(m).run(None, feed) for m in (model, rewrite(model))
    )
    assert new_scores == pytest.approx(scores, abs=1e-4) and scores.max() > 0.5
    # Scores that are all but equal may swap places.
    assert abs(boxes[0, :50, None] - new_boxes[0]).max(axis=2).min(axis=1).max() < 0.01


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_folding_keeps_the_function_of_any_stem(seed, int8):
    random, images = np.random.default_rng(seed), gs.Variable("images", np.float32, ["batch", 3, 24, 40])
    ops = Ops(graph := gs.Graph(inputs=[images], opset=OPSET))

    def conv(tensor, before, after, stride, least=1, most=6):
        size = random.integers(least, most + 1, 2)
        total = np.maximum(size - random.integers(1, stride + 1, 2), 0)
        start = random.integers(0, total + 1)
        kernel, pads = random.normal(size=(after, before, *size)) / 4, [*start.tolist(), *(total - start).tolist()]
        linear = ops("Conv", tensor, kernel, random.normal(size=after), strides=[stride] * 2, pads=pads)
        return ops("Mul", linear, ops("Sigmoid", linear))

    stem = conv(images, 3, 5, 2, 4) if int8 else conv(images, 3, 5, 2, 3, 3)
    left, right = ops("Split", conv(stem, 5, 7, 2), [3, 4], axis=1, outputs=2)
    graph.outputs = [conv(ops.concat([left, ops("Add", right, conv(right, 4, 4, 1, 2))], axis=1), 7, 6, 2)]
    graph.outputs[0].dtype = np.float32
    fold_pixels(folded := to_graph(model := to_model(graph)), int8)
    widths = sorted(len(node.inputs[1].values) for node in folded.nodes if node.op == "Conv")
    assert widths == ([5, 6, 8, 14, 32] if int8 else [6, 8, 14, 20])
    feed = {"images": random.normal(size=(2, 3, 24, 40)).astype(np.float32)}
    (wanted,), (found,) = (open_session(one).run(None, feed) for one in (model, to_model(folded)))
    assert found == pytest.approx(wanted, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("origin", ["asymmetric", "half_pixel", "align_corners"])
def test_only_a_resize_that_repeats_pixels_becomes_a_transposed_convolution(origin, rounding):
    random, images = np.random.default_rng(0), gs.Variable("images", np.float32, ["batch", 3, 8, 12])
    ops = Ops(graph := gs.Graph(inputs=[images], opset=OPSET))
    small = ops("Conv", images, random.normal(size=(5, 3, 2, 2)), strides=[2, 2])
    modes = {"coordinate_transformation_mode": origin, "nearest_mode": rounding}
    large = ops("Resize", small, gs.Variable.empty(), [1.0, 1.0, 2.0, 2.0], **modes)
    graph.outputs = [ops("Relu", ops("Conv", ops.concat([large, images], axis=1), random.normal(size=(4, 8, 1, 1))))]
    graph.outputs[0].dtype = np.float32
    rewritten, feed = for_fp16(model := to_model(graph)), {"images": random.random((1, 3, 8, 12), np.float32)}
    assert open_session(rewritten).run(None, feed)[0] == pytest.approx(open_session(model).run(None, feed)[0], abs=1e-4)
    if (origin, rounding) == ("asymmetric", "floor"):  # as PyTorch exports it
        assert "ConvTranspose" in [node.op_type for node in rewritten.graph.node]


def test_two_passes_give_the_candidates_of_one_even_among_ties(exported):
    model, spec = onnxfile.load(exported("yolov8n.pt", "--nms", "runtime"))
    twice = for_runtime_tail(model)
    assert [node.op_type for node in twice.graph.node].count("TopK") == 2
    photo = letterbox(cv2.imread(str(photos()[0])), spec.canvas)[0]
    feed = {"images": np.stack([photo, np.zeros_like(photo)])}  # most cells of a blank image score the same
    for found, wanted in zip(*(open_session(one).run(None, feed) for one in (twice, model)), strict=True):
        assert np.array_equal(found, wanted)


def test_what_becomes_of_yolov8n(exported):
    model, spec = onnxfile.load(exported("yolov8n.pt"))
    graphs = [f(onnxfile.detach_tail(model, spec)).graph for f in (lambda m: m, for_fp16, for_int8)]
    before, half, int8 = (Counter(node.op_type for node in graph.node) for graph in graphs)
    assert before["Concat"] - half["Concat"] == 8 and int8["Split"] == 0 and before["Add"] - int8["Add"] == 4
    assert sum(a.name == "auto_pad" for node in graphs[1].node for a in node.attribute) == 1  # the largest level
    assert sum(".copy" in node.name for node in graphs[2].node) == 10

    def widths(graph):
        kernels = {tensor.name: tensor.dims for tensor in graph.initializer}
        return np.array([kernels[node.input[1]][0] for node in graph.node if node.op_type == "Conv"])

    for rewritten, first in zip(map(widths, graphs[1:]), (64, 16), strict=True):
        assert rewritten[0] == first and [width for width in rewritten[1:] if width % 32] == [80, 80, 80]
    for graph in graphs[1:]:  # TensorRT 8 does not read it off quantised weights
        assert all(any(a.name == "kernel_shape" for a in n.attribute) for n in graph.node if n.op_type == "Conv")
