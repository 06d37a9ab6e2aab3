"""Recognition of each family from its structure, and refusals where the structure does not settle it."""

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import Detector
from pipeline.spec import Canvas, Thresholds
from tests.export.foreign.graphs import (
    HEIGHT,
    V5,
    V6,
    V8,
    V9,
    WIDTH,
    Nas,
    Offsets,
    Paddle,
    X,
    adopted,
    append,
    corners,
    refusal,
    save,
)

pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN = ("--channels", "rgb", "--input-range", 1, "--resize", "stretch")
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("make", "family", "margin"),
    [
        (V8, "YOLOv8-style", 0),
        (lambda: V8(centred=False), "YOLOv8-style", 0),
        (V9, "YOLOv8-style", 0),
        (V5, "YOLOv5 or YOLOv7", 0),
        (V6, "YOLOv6", 0),
        (Nas, "YOLO-NAS", 4),
        (lambda: Nas(classes=4), "YOLO-NAS", 4),
        (lambda: Nas(classes=1), "YOLO-NAS", 4),
    ],
)
@pytest.mark.parametrize("batch", [1, 4])
def test_a_family_is_recognised_and_its_batch_freed(path, make, family, margin, batch):
    model = make()
    _, spec = adopted(save(model, path, batch=batch), model.predict)
    assert (spec.family, spec.fixed_batch, spec.canvas) == (family, None, Canvas(HEIGHT, WIDTH, margin=margin))


@pytest.mark.parametrize("decoded", [False, True])
def test_yolox_takes_bgr_levels_and_its_slicing_becomes_one_convolution(path, decoded):
    model = X(decoded)
    exported, spec = adopted(save(model, path, opset=11), lambda x: model.predict(x.flip(1) * 255))
    assert (spec.family, spec.canvas.resize) == ("YOLOX", "top-left")
    assert [node.op_type for node in exported.graph.node if "images" in node.input] == ["Conv"]


def test_ultralytics_metadata_settles_a_table_whose_arithmetic_is_unknown(path, capsys):
    model = V8()

    def unknown(x):
        boxes, scores = model(x).split([4, 3], 1)
        return torch.cat([(boxes / 64).exp().log() * 64, scores], 1)

    save(model, path, function=unknown)
    assert "--head yolov8 or" in refusal(capsys, path)
    metadata = {"author": "Ultralytics", "names": "{0: 'a', 1: 'b', 2: 'c'}"}
    save(model, path, function=unknown, metadata=metadata)
    assert adopted(path, model.predict)[1].names == ("a", "b", "c")


def as_corners(rows):
    across, down, width, height = rows[..., :4].split(1, 2)
    sides = [across - width / 2, down - height / 2, across + width / 2, down + height / 2]
    return torch.cat([*sides, rows[..., 4:]], 2)


def as_shares(rows):
    return torch.cat([rows[..., :4] / torch.tensor([WIDTH, HEIGHT] * 2), rows[..., 4:]], 2)


@pytest.mark.parametrize(("make", "rework"), [(V5, as_corners), (V5, as_shares), (V6, as_corners), (V8, as_corners)])
def test_a_yolo_table_that_the_graph_goes_on_to_change_is_read_before_that(path, make, rework):
    model = make()
    save(model, path, function=lambda x: rework(model(x).transpose(1, 2) if make is V8 else model(x)))
    adopted(path, model.predict)


def test_so_is_the_decoded_table_of_yolox(path):
    model = X(decoded=True)
    save(model, path, function=lambda x: as_corners(model(x)))
    adopted(path, lambda x: model.predict(x.flip(1) * 255))


def test_a_named_yolo_may_yield_shares_of_its_input_size(path):
    model = V8()
    save(model, path, function=lambda x: as_shares(model(x).transpose(1, 2)))
    adopted(path, model.predict, "--head", "yolov8")


def test_a_changed_table_is_read_as_it_is_if_the_user_describes_it(path):
    model = V5()
    save(model, path, function=lambda x: as_shares(as_corners(model(x))))
    adopted(path, model.predict, "--boxes", "xyxy")


def test_the_scores_of_a_split_table_are_not_taken_for_the_table(path):
    model = V5(classes=9)
    save(model, path, function=model.predict)
    assert len(adopted(path, model.predict)[1].names) == 9
    assert len(adopted(path, model.predict, *PLAIN, "--boxes", "xyxy")[1].names) == 9


def test_keypoints_of_a_yolov5_or_yolov7_fork_are_not_taken_for_classes(path, capsys):
    assert "between 0 and 1" in refusal(capsys, save(V5(points=1), path))


def test_a_yolox_head_without_its_stem_is_not_guessed(path, capsys):
    assert "--head yolox or --head yolov6" in refusal(capsys, save(X(focus=False), path))


def test_one_class_needs_the_family_since_yolov7_scores_by_objectness_alone(path, capsys):
    model = V5(classes=1)
    assert "--head yolov5 or --head yolov7" in refusal(capsys, save(model, path))
    adopted(path, lambda x: (corners(model(x)), model(x)[..., 4:5]), "--head", "yolov7")
    save(model, path, metadata={"stride": "16", "names": "['nut']"})
    assert adopted(path, model.predict)[1].names == ("nut",)


def test_ppyoloe_and_its_successor_differ_only_in_their_input(path, capsys):
    model = Paddle()
    save(model, path, torch.rand(1, 3, HEIGHT, WIDTH), torch.ones(1, 2))
    assert "--head ppyoloe or --head ppyoloe+" in refusal(capsys, path)
    assert adopted(path, model.predict, "--head", "ppyoloe+")[1].canvas.resize == "stretch"
    adopted(path, lambda x: model.predict((x - MEAN) / STD), "--head", "ppyoloe")


def test_the_plugin_is_cut_off_a_yolo_and_its_thresholds_are_kept(path):
    model = V5()
    save(model, path, function=lambda x: ((y := model(x))[..., :4], y[..., 5:] * y[..., 4:5]))
    limits = {"score_threshold": 0.35, "iou_threshold": 0.45, "max_output_boxes": 20}
    append(path, "EfficientNMS_TRT", 4, domain="TRT", box_coding=[1], background_class=[-1], **limits)
    exported, spec = adopted(path, model.predict)
    assert spec.thresholds == Thresholds(0.35, 0.45, 1000)
    assert [node.op_type for node in exported.graph.node].count("EfficientNMS_TRT") == 1
    assert adopted(path, model.predict, "--conf", 0.5)[1].thresholds == Thresholds(0.5, 0.45, 1000)


@pytest.mark.parametrize(("own_limit", "max_det"), [(5, 1000), (2000, 2000), (10_000, 3840)])
def test_no_object_vanishes_by_the_plugins_own_limit(path, own_limit, max_det):
    model = V8(centred=False)
    save(model, path, function=lambda x: model(x).transpose(1, 2).split([4, 3], 2))
    append(path, "EfficientNMS_TRT", 4, score_threshold=0.25, iou_threshold=1.0, max_output_boxes=own_limit)
    _, spec = adopted(path, model.predict)
    assert spec.thresholds.max_det == max_det

    image = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    boxes, scores = model.predict(torch.from_numpy(image).flip(2).permute(2, 0, 1)[None] / 255)
    has_area = (boxes[0, :, 2:] > boxes[0, :, :2]).all(1)
    passing = scores[0].amax(1) > 0.25
    with Detector(path.with_suffix(".e2e.onnx")) as detector:
        found = detector(image)
    assert 5 < (passing & has_area).sum() <= len(found) <= passing.sum()
    assert not found.truncated


def test_the_plugins_anchors_activation_and_background_are_honoured(path, capsys):
    model = Offsets()
    anchors = model.anchors[None, :, [1, 0, 3, 2]].numpy()
    save(model, path, function=lambda x: ((y := model(x))[0][..., [1, 0, 3, 2]], y[1]))
    append(path, "EfficientNMS_TRT", 4, [anchors], box_coding=1, score_activation=1, background_class=1)
    assert "reads cxcywh or cycxhw" in refusal(capsys, path, *PLAIN, "--boxes", "xyxy")

    def predict(x):
        boxes, scores = model.predict(x)
        return boxes, scores * torch.tensor([1, 0, 1])

    _, spec = adopted(path, predict, *PLAIN, "--boxes", "cycxhw", "--names", "cat,dog")
    assert spec.names == ("cat", "background", "dog")


def test_the_plugins_corner_anchors_are_added(path):
    model = Offsets()
    anchors = corners(model.anchors)
    append(save(model, path), "EfficientNMS_TRT", 4, [anchors[None].numpy()], score_activation=1)
    adopted(path, lambda x: (model(x)[0] + anchors, model(x)[1].sigmoid()), *PLAIN, "--boxes", "xyxy")


@pytest.mark.parametrize("make", [V5, Nas])
def test_classes_survive_an_nms_that_sees_only_the_best_score(path, make):
    model = make()

    def ahead(x):
        boxes, scores = model.predict(x)
        best, classes = scores.max(2)
        return boxes + (classes * 4096.0).unsqueeze(2), best[:, None]

    append(save(model, path, function=ahead), "NonMaxSuppression", 1, [[10], np.float32([0.5])])
    _, spec = adopted(path, model.predict)
    assert (len(spec.names), spec.end_to_end, spec.thresholds.iou) == (3, False, 0.5)


def test_a_top_k_without_nms_is_an_end_to_end_head(path):
    model = V8(centred=False)

    def best(x, count=10):
        boxes, scores = model.predict(x)
        top, index = scores.flatten(1).topk(count)
        return boxes.gather(1, (index // 3)[..., None].expand(-1, -1, 4)), top, index % 3

    def predict(x):
        boxes, top, classes = best(x, 200)
        return boxes, nn.functional.one_hot(classes, 3) * top[..., None]

    _, spec = adopted(save(model, path, function=best), predict)
    assert spec.end_to_end
    assert spec.thresholds.max_det == 1000  # and not the 10 of its own top-k


@pytest.mark.parametrize(
    ("order", "code"),
    [
        ("xyxy", lambda b: b),
        ("yxyx", lambda b: (b / torch.tensor([WIDTH, HEIGHT] * 2))[..., [1, 0, 3, 2]]),
        ("cxcywh", lambda b: torch.cat([(b[..., :2] + b[..., 2:]) / 2, b[..., 2:] - b[..., :2]], 2)),
    ],
)
@pytest.mark.parametrize("joined", [False, True])
def test_any_boxes_and_scores_in_pixels_or_shares(path, order, code, joined):
    model = Offsets()

    def outputs(x):
        boxes, scores = model.predict(x)
        return torch.cat([code(boxes), scores], 2) if joined else (scores.transpose(1, 2), code(boxes))

    adopted(save(model, path, function=outputs), model.predict, *PLAIN, "--boxes", order)


@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize("boxes_first", [False, True])
def test_a_map_of_boxes_and_one_of_scores_for_each_level(path, nhwc, boxes_first):
    model = Offsets()

    def maps(x):
        offsets, logits = model.maps(x)
        levels = [*offsets, *logits] if boxes_first else [*logits, *offsets]
        return tuple(level.permute(0, 2, 3, 1) if nhwc else level for level in levels)

    anchors = path.with_suffix(".npy")
    np.save(anchors, model.anchors)
    flags = ["--boxes", "cxcywh", "--activation", "sigmoid", "--anchors", anchors, "--variances", 1]
    adopted(save(model, path, function=maps), model.predict, *PLAIN, *flags)


def test_each_missing_fact_is_asked_for_by_its_flag(path, capsys):
    model = Offsets()
    save(model, path)
    np.save(anchors := path.with_suffix(".npy"), corners(model.anchors))
    assert "--head ssd or --head efficientdet or --head generic" in refusal(capsys, path)
    message = refusal(capsys, path, "--head", "generic")
    assert all(flag in message for flag in ("--channels", "--input-range", "--resize", "--boxes"))
    flags = [*PLAIN, "--boxes", "xyxy"]
    for flag, value in {"--activation": "softmax", "--background": "none", "--anchors": anchors}.items():
        assert flag in refusal(capsys, path, *flags)
        flags += [flag, value]
    assert "--variances" in refusal(capsys, path, *flags)
    adopted(path, lambda x: (model.predict(x)[0], model(x)[1].softmax(2)), *flags, "--variances", 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--head", "yolov5"], "built like yolov8"),
        (["--activation", "sigmoid"], "--activation"),
        (["--variances", "1"], "--variances"),
        (["--layout", "nhwc"], "does not fit"),
        (["--imgsz", "320"], "64x96, built in"),
        (["--background", "3"], "from 0 to 2"),
        (["--outputs", "nothing"], "no tensor 'nothing'"),
        (["--names", "a,b"], "2 names"),
        (["--resize", "stretch", "--pad", "0"], "no border"),
        (["--mean", "120", "--input-range", "1"], "contradicts"),
        (["--std", "1,0,1"], "positive numbers"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(path, capsys, flags, words):
    assert words in refusal(capsys, save(V8(), path), *flags)


def test_files_that_hold_no_detector_are_named_for_what_they_are(path, capsys):
    classifier = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))
    assert "as a classifier does" in refusal(capsys, save(classifier, path))
    assert "feature maps" in refusal(capsys, save(classifier[0], path))
    assert "not one batch of images" in refusal(capsys, save(classifier[3], path, torch.rand(1, 4)))
    assert "one or three channels" in refusal(capsys, save(nn.Conv2d(4, 4, 3), path, torch.rand(1, 4, 8, 8)))
    model = V5()
    assert "--grid" in refusal(capsys, save(model, path, function=model.raw))
