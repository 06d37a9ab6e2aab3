"""Choosing candidates in two passes gives what one TopK gives."""

import numpy as np
import onnx
import pytest

from pipeline.build.precision import to_half
from pipeline.build.rewrites import for_many_candidates
from pipeline.export.check import probe_pictures
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import OPSET, Ops, gs, to_model
from tests.support import DEMO

RANKS = {
    "all different": lambda random, shape: random.permutation(np.prod(shape)).reshape(shape) - 5000,
    "ties across both cuts": lambda random, shape: random.integers(-3, 2, shape),
    "all equal": lambda random, shape: np.zeros(shape),
    "a few scores among zeros": lambda random, shape: random.random(shape) * (random.random(shape) < 0.01),
    "very low logits": lambda random, shape: random.uniform(-59000, -10000, shape),
}


def top_k_model(count, anchors, after_convolution=False):
    """The best `count` of ranks [B,1,1,anchors], and their indices."""
    ranks = gs.Variable("ranks", np.float32, ["batch", 1, 1, anchors])
    graph = gs.Graph(inputs=[ranks], opset=OPSET)
    ops = Ops(graph)
    if after_convolution:  # which makes the ranking a part of what runs in FP16
        ranks = ops("Conv", ranks, np.ones((1, 1, 1, 1)))
    k = gs.Constant(onnxfile.CANDIDATE_COUNT, np.array([count], np.int64))
    values, indices = ops("TopK", ops("Flatten", ranks), k, axis=1, outputs=2)
    graph.outputs = [ops("Identity", values), ops("Identity", indices)]
    graph.outputs[0].dtype = np.float32
    graph.outputs[1].dtype = np.int64
    return to_model(graph)


def top_k_sizes(model):
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "TopK"]
    return [onnx.numpy_helper.to_array(constants[node.input[1]]).item() for node in nodes]


def assert_ranks_as_a_stable_sort(model, ranks, count):
    values, indices = open_session(model).run(None, {"ranks": ranks[:, None, None]})
    expected = np.argsort(-ranks, axis=1, kind="stable")[:, :count]
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(ranks, expected, axis=1))


@pytest.mark.parametrize("kind", RANKS)
@pytest.mark.parametrize(("count", "anchors"), [(2049, 2049), (2049, 8400), (3549, 3549), (3840, 8400)])
def test_two_passes_rank_as_a_stable_sort(count, anchors, kind):
    model = for_many_candidates(top_k_model(count, anchors))
    first, second = top_k_sizes(model)
    assert first + second == count
    assert max(first, second) <= 2048
    ranks = RANKS[kind](np.random.default_rng(0), (3, anchors)).astype(np.float32)
    assert_ranks_as_a_stable_sort(model, ranks, count)


@pytest.mark.parametrize("kind", RANKS)
def test_two_passes_rank_alike_in_fp16(kind):
    model = to_half(for_many_candidates(top_k_model(3840, 8400, after_convolution=True)))
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in inferred.value_info}
    assert [types[node.input[0]] for node in inferred.node if node.op_type == "TopK"] == [onnx.TensorProto.FLOAT16] * 2
    ranks = RANKS[kind](np.random.default_rng(0), (3, 8400)).astype(np.float16).astype(np.float32)
    assert_ranks_as_a_stable_sort(model, ranks, 3840)


def test_a_count_that_tensorrt_ranks_quickly_keeps_one_pass():
    assert top_k_sizes(for_many_candidates(top_k_model(2048, 8400))) == [2048]


@pytest.mark.parametrize(
    ("source", "flags", "rankings"),
    [
        pytest.param(DEMO, [], 1, id="demo"),
        pytest.param("yolov8n", [], 1, id="yolov8n"),
        pytest.param("yolov8n-seg", [], 1, id="yolov8n-seg"),
        pytest.param("yolo26n", ["--nms", "none", "--max-det", 3840], 2, id="yolo26n"),  # anchors, then their classes
    ],
)
def test_exports_have_the_same_candidates_in_two_passes(exported, source, flags, rankings):
    model, spec = onnxfile.load(exported(source, "--imgsz", 448, *flags))
    model = onnxfile.detach_tail(model, spec)
    rewritten = for_many_candidates(model)
    assert top_k_sizes(model) == [3840] * rankings
    assert top_k_sizes(rewritten) == [1920, 1920] * rankings

    images = probe_pictures(2, 448, 448)
    images[1] = 0
    wanted = open_session(model).run(None, {"images": images})
    if source == DEMO:  # it sees so little around a cell that many cells of a blank image score the same
        assert len(np.unique(wanted[1][1])) < 3000
    for ours, theirs in zip(open_session(rewritten).run(None, {"images": images}), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)
