"""The tails, on made-up candidates, against torchvision's NMS."""

import cv2
import numpy as np
import onnx
import pytest
import torch
import torchvision

from pipeline import Detector
from pipeline.geometry import letterbox
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import OPSET, gs, to_model
from pipeline.graph.tails import PLUGIN, attach_tail
from pipeline.spec import DETECTIONS, RAN_OUT, Canvas, Origin, Spec, Thresholds, output_layouts
from tests.support import DEMO, SCENES

CLASSES = 3


def graph_with_tail(tail, candidates, thresholds, for_engine=False, end_to_end=False):
    """A graph whose inputs are the candidates, which are chosen from twice as many anchors."""
    names = tuple(map(str, range(CLASSES)))
    spec = Spec(
        "test",
        names,
        Canvas(64, 64),
        candidates,
        2 * candidates,
        Origin("", ""),
        tail=tail,
        thresholds=thresholds,
        end_to_end=end_to_end,
    )
    layouts = output_layouts(spec, spec.boundary)
    tensors = [gs.Variable(name, np.dtype(dtype), ["batch", *shape]) for name, (dtype, shape) in layouts.items()]
    return attach_tail(to_model(gs.Graph(inputs=tensors, outputs=tensors, opset=OPSET)), spec, for_engine)


def random_candidates(count, side, seed=0, distinct_scores=100_000):
    """Two images' candidates. Whole coordinates make IoUs of exactly 0, 0.5 and 1 common."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, side, (2, count, 2))
    boxes = np.concatenate([corners, corners + random.integers(1, 5, corners.shape)], axis=2)
    levels = [random.choice(distinct_scores, count, replace=distinct_scores < count) for _ in range(2)]
    scores = np.sort(levels)[:, ::-1] / distinct_scores
    return boxes.astype("f4"), scores.astype("f4"), random.integers(0, CLASSES, (2, count), "i4")


def run(model, inputs):
    names = [tensor.name for tensor in model.graph.input]
    return open_session(model).run(None, dict(zip(names, inputs, strict=True)))


def plugin(boxes, table, settings):
    """What NVIDIA's source says that the plugin does with one image. Equal scores are taken last first."""
    assert settings["iou_threshold"] >= np.finfo(np.float32).smallest_normal
    rows, classes = np.nonzero(table >= np.float32(settings["score_threshold"]))
    order = np.argsort(table[rows, classes], kind="stable")[::-1]
    rows, classes = rows[order], classes[order]
    overlaps = torchvision.ops.box_iou(*[torch.from_numpy(boxes[rows])] * 2).numpy()
    suppresses = overlaps >= np.float32(settings["iou_threshold"])
    if not settings["class_agnostic"]:
        suppresses &= classes[:, None] == classes
    kept = []
    for index in range(len(rows)):
        if len(kept) < settings["max_output_boxes"] and not suppresses[kept, index].any():
            kept.append(index)
    outputs = boxes[rows[kept]], table[rows[kept], classes[kept]], classes[kept].astype("i4")
    padding = settings["max_output_boxes"] - len(kept)
    return np.int32([len(kept)]), *(np.concatenate([a, np.zeros((padding, *a.shape[1:]), a.dtype)]) for a in outputs)


def run_with_plugin(model, candidates):
    """Run the nodes before and after the plugin on ONNX Runtime, and `plugin` in its place."""
    graph = gs.import_onnx(model)
    node = next(node for node in graph.nodes if node.op == PLUGIN)
    final, table = graph.outputs, node.inputs[1]
    table.dtype = np.float32
    graph.outputs = [table]
    (tables,) = run(to_model(graph.copy()), candidates)
    results = [plugin(boxes, scores, node.attrs) for boxes, scores in zip(candidates[0], tables, strict=True)]
    arrays = [np.stack(parts) for parts in zip(*results, strict=True)]
    for tensor, array in zip(list(node.outputs), arrays, strict=True):
        tensor.inputs.clear()
        tensor.dtype, tensor.shape = array.dtype, array.shape
        graph.inputs.append(tensor)
    graph.outputs = final
    return run(to_model(graph), [*candidates, *arrays])


def assert_as_torchvision(outputs, candidates, limits):
    for (count,), *found, boxes, scores, classes in zip(*outputs, *candidates, strict=True):
        apart = boxes + (0 if limits.agnostic else 1000 * classes[:, None].astype("f4"))
        by_rank = -torch.arange(len(scores), dtype=torch.float32)
        kept = torchvision.ops.nms(torch.from_numpy(apart), by_rank, float(np.float32(limits.iou))).numpy()
        kept = kept[scores[kept] > np.float32(limits.conf)][: limits.max_det]
        assert 0 < count == len(kept)
        for ours, wanted in zip(found, (boxes, scores, classes), strict=True):
            assert len(ours) == limits.max_det
            np.testing.assert_equal(ours[:count], wanted[kept])
            assert not ours[count:].any()


@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("iou", [0, 0.25, 0.5, 0.65, 1])
def test_all_tails_suppress_only_above_the_threshold(iou, agnostic):
    limits = Thresholds(iou=iou, agnostic=agnostic)
    candidates = random_candidates(400, side=8)
    assert_as_torchvision(run(graph_with_tail("onnx", 400, limits), candidates), candidates, limits)
    for for_engine in (False, True):
        model = graph_with_tail("efficient", 400, limits, for_engine)
        assert_as_torchvision(run_with_plugin(model, candidates), candidates, limits)


@pytest.mark.parametrize("limits", [Thresholds(), Thresholds(conf=0.9), Thresholds(max_det=7)])
def test_the_standard_tail_with_the_most_candidates(limits):
    model = graph_with_tail("onnx", 3840, limits)
    onnx.checker.check_model(model, full_check=True)
    candidates = random_candidates(3840, side=30)
    assert_as_torchvision(run(model, candidates), candidates, limits)


def test_the_standard_tail_when_nothing_passes():
    outputs = run(graph_with_tail("onnx", 50, Thresholds(conf=1)), random_candidates(50, side=8))
    assert [output.any() for output in outputs] == [False] * 4


@pytest.mark.parametrize("max_det", [10, 1000])
def test_after_an_nms_free_head_the_tail_only_cuts(max_det):
    model = graph_with_tail("efficient", 300, Thresholds(max_det=max_det), end_to_end=True)
    candidates = random_candidates(300, side=8)
    assert_as_torchvision(run(model, candidates), candidates, Thresholds(iou=1, max_det=max_det))


@pytest.mark.parametrize("conf", [0, 0.25])
def test_an_engines_plugin_takes_equal_scores_in_the_order_of_the_candidates(conf):
    limits = Thresholds(conf=conf, iou=0.3)
    candidates = random_candidates(3840, side=20, distinct_scores=20)
    model = graph_with_tail("efficient", 3840, limits, for_engine=True)
    assert_as_torchvision(run_with_plugin(model, candidates), candidates, limits)
    (keys,) = (array for array in map(onnx.numpy_helper.to_array, model.graph.initializer) if array.shape == (1, 3840))
    assert (keys.astype(np.float16) == keys).all()


@pytest.mark.parametrize(("conf", "max_det", "runs_out"), [(0, 1000, True), (0, 2, False), (0.25, 1000, False)])
def test_only_a_list_that_may_have_cost_a_detection_is_flagged(exported, conf, max_det, runs_out):
    path = exported(DEMO, "--conf", conf, "--iou", 0.01, "--max-det", max_det, "--imgsz", 640, "--nms", "onnx")
    model, spec = onnxfile.load(path)
    flagged = attach_tail(onnxfile.detach_tail(model, spec), spec, for_engine=True)
    scene = cv2.imread(str(SCENES[0]))
    outputs = dict(zip(DETECTIONS, run(flagged, [letterbox(scene, spec.canvas)[0][None]]), strict=True))
    assert (outputs["det_scores"][0, -1] == RAN_OUT) == runs_out


@pytest.mark.gpu
def test_the_plugin_at_iou_0_keeps_boxes_that_do_not_touch(exported, built):
    model = exported(DEMO, "--iou", 0, "--agnostic")
    with Detector(built(model)) as engine, Detector(model, device="cpu") as cpu:
        wanted = cpu(SCENES[0])
        found = engine(SCENES[0])
    assert len(found) == len(wanted) > 1
    assert sorted(found.class_id) == sorted(wanted.class_id)
