"""The rewrites for speed leave every family's candidates as they were."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pipeline.build.rewrites import for_fp16, for_int8
from pipeline.build.rewrites.folding import fold_pixels
from pipeline.export.check import probe_pictures
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import OPSET, Ops, gs, to_graph, to_model
from tests.support import DEMO

SEEDED = ["yolov8n", "yolov8n-seg", "yolov8n-obb", "yolov8n-rtdetr", "yolo11n-pose", "yolo12n", "yolo26n"]
SEEDED += ["yolov3-tiny", "yolov5n-p6", "yolov6n", "yolov9t", "yolov10n"]
RECIPES = [[DEMO], ["yolov8n", "--aspect"], *([layout] for layout in SEEDED)]
# Third-party files, for the layouts that Ultralytics does not have.
RECIPES += [["yolov5n.pt", "--imgsz", "256"], ["yolov5s-focus.pt", "--imgsz", "256"], ["yolox_nano.onnx"]]
RECIPES += [[f"yolov7{name}-narrow.pt", "--imgsz", "256x320"] for name in ("-tiny", "", "-e6e")]


def candidates_graph(path):
    model, spec = onnxfile.load(path)
    return onnxfile.detach_tail(model, spec), spec


def connections(model):
    return {(node.name, *node.input) for node in model.graph.node}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: " ".join([Path(recipe[0]).name, *recipe[1:]]))
def test_the_graph_changes_and_its_function_does_not(exported, recipe):
    model, spec = candidates_graph(exported(*recipe))
    feed = {"images": probe_pictures(1, *spec.canvas.least)}
    boxes, scores, *_ = open_session(model).run(None, feed)
    assert scores.max() > 1.1 * scores.min()
    changed = False
    for rewritten in (for_fp16(model), for_int8(model)):
        changed |= connections(rewritten) != connections(model)
        new_boxes, new_scores, *_ = open_session(rewritten).run(None, feed)
        np.testing.assert_allclose(new_scores, scores, rtol=0, atol=1e-4 * scores.max())
        # Scores that are all but equal may swap places, so each box is compared with the nearest.
        distances = abs(boxes[0, :50, None] - new_boxes[0]).max(axis=2)
        assert distances.min(axis=1).max() < 0.01
    assert changed


@pytest.mark.parametrize("rewrite", [for_fp16, for_int8])
def test_convolutions_that_another_tool_quantised_are_left_alone(exported, rewrite):
    model, _ = candidates_graph(exported("yolo26n_int8.onnx"))
    rewritten = rewrite(model)
    before, after = ([node for node in one.graph.node if "Conv" in node.op_type] for one in (model, rewritten))
    assert len(before) > 50
    assert sorted(map(str, after)) == sorted(map(str, before))
    feed = {"images": probe_pictures(1, 640, 640)}
    assert np.array_equal(open_session(rewritten).run(None, feed)[1], open_session(model).run(None, feed)[1])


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


def test_what_becomes_of_yolov8n(exported):
    model, _ = candidates_graph(exported("yolov8n"))
    half = for_fp16(model).graph
    int8 = for_int8(model).graph

    def removed(graph, op):
        return Counter(n.op_type for n in model.graph.node)[op] - Counter(n.op_type for n in graph.node)[op]

    def convolutions(graph):
        return [node for node in graph.node if node.op_type == "Conv"]

    def attributes(node):
        return {attribute.name for attribute in node.attribute}

    assert removed(half, "Concat") == 8
    assert removed(int8, "Add") == 4
    assert "Split" not in {node.op_type for node in int8.node}
    assert sum("auto_pad" in attributes(conv) for conv in convolutions(half)) == 1  # on the largest level
    assert sum(".copy" in node.name for node in int8.node) == 10

    for graph, stem_width in ((half, 64), (int8, 16)):
        kernels = {tensor.name: tensor.dims for tensor in graph.initializer}
        first, *others = [kernels[conv.input[1]][0] for conv in convolutions(graph)]
        assert first == stem_width
        assert [width for width in others if width % 32] == [3, 3, 3]  # the classes of each level
        # TensorRT 8 does not read the kernel's shape off quantised weights.
        assert all("kernel_shape" in attributes(conv) for conv in convolutions(graph))
