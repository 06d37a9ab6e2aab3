"""Ultralytics checkpoints, through `Detector`, against stored references and Ultralytics' own `predict`."""

import os
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

from pipeline import Detector, PipelineError
from pipeline.cli import main
from pipeline.export.checkpoints import modern
from pipeline.export.checkpoints.load import load
from pipeline.graph import onnxfile
from tests import seeded
from tests.support import assert_matches, corner_gap, data, iou, photos, reference, share_found

# Layouts without scales are narrowed, to keep the tests quick.
LAYOUTS = [
    ("yolov3-spp", "YOLOv3u", {"width_multiple": 0.125, "depth_multiple": 0.2}),
    ("yolov5n-p6", "YOLOv5u", {}),
    ("yolov6n", "YOLOv6", {}),
    ("yolov9t", "YOLOv9", {}),
    ("yolov10n", "YOLOv10", {}),
    ("yolo11n", "YOLO11", {}),
    ("yolo12n", "YOLO12", {}),
    ("yolo26n", "YOLO26", {}),
    ("yolov8n-rtdetr", "RT-DETR", {}),
]
# Our flags, and the value of Ultralytics' `nms` that means the same.
DEFAULT_HEAD = [], None
NMS_FREE_HEAD = ["--nms", "none"], False
BOTH_HEADS = pytest.mark.parametrize(("flags", "nms"), [DEFAULT_HEAD, NMS_FREE_HEAD], ids=["default", "nms-free"])


def predict(path, pictures, nms=None, imgsz=seeded.SIZE, conf=0.25):
    """Ultralytics' results with our default thresholds."""
    seeded.import_ultralytics()
    from ultralytics import RTDETR, YOLO

    model = (RTDETR if "rtdetr" in path.name else YOLO)(path)
    options = {"conf": conf, "iou": 0.65, "max_det": 1000, "rect": False, "retina_masks": True, "device": "cpu"}
    with mock.patch.dict(os.environ):  # choosing the CPU may hide the GPU from all later tests
        return model.predict(pictures, imgsz=imgsz, nms=nms, verbose=False, **options)


def records(results):
    """Ultralytics' results in the form of the stored references."""
    for result in results:
        height, width = result.orig_shape
        rows = (result.boxes if result.obb is None else result.obb).numpy()
        found = [
            {"box": box.clip(0, [width, height] * 2), "score": score, "class_id": class_id, "row": row}
            for row, (box, score, class_id) in enumerate(zip(rows.xyxy, rows.conf, rows.cls, strict=True))
        ]
        yield {"source": result.path, "width": width, "height": height, "detections": found}


def detect(model, pictures):
    with Detector(model) as detector:
        return list(detector.stream(pictures))


def compare(model, checkpoint, **options):
    """Assert that `model` finds what Ultralytics does. Returns both results and rows for each detection."""
    pictures = seeded.scenes()
    ours, theirs = detect(model, pictures), predict(checkpoint, pictures, **options)
    pairs = assert_matches(ours, list(records(theirs)), pixels=0.1, score=1e-3)
    assert len(pairs) > 20
    return [(found, row, theirs[ours.index(found)], wanted["row"]) for found, row, wanted in pairs]


def closest(results, stored):
    """(result, row, wanted) for each reference detection that has a match. For FP16, where a few have none."""
    assert share_found(results, stored, 0.85) >= 0.92
    for found, record in zip(results, stored, strict=True):
        for wanted in record["detections"]:
            overlap = iou(wanted["box"], found.xyxy)[0] * (found.class_id == wanted["class_id"])
            if overlap.max(initial=0) >= 0.85:
                yield found, overlap.argmax(), wanted


@pytest.mark.parametrize(("layout", "family", "overrides"), LAYOUTS, ids=[row[0] for row in LAYOUTS])
def test_layouts(exported, checkpoint_of, layout, family, overrides):
    checkpoint = checkpoint_of(layout, **overrides)
    model = exported(checkpoint)
    compare(model, checkpoint)
    graph, spec = onnxfile.load(model)
    assert (spec.family, spec.end_to_end) == (family, family == "RT-DETR")
    assert any(node.op_type == "EfficientNMS_TRT" for node in graph.graph.node) != spec.end_to_end
    assert [output.name for output in graph.graph.output] == ["num_dets", "det_boxes", "det_scores", "det_classes"]


def test_one_class_on_a_canvas_that_is_not_square(exported, tmp_path):
    checkpoint = seeded.ultralytics_checkpoint(tmp_path, "yolov8n", classes=1)
    compare(exported(checkpoint, "--imgsz", "96x160"), checkpoint, imgsz=(96, 160))


@pytest.mark.parametrize("layout", ["yolov10n", "yolo26n"])
def test_the_nms_free_head(exported, checkpoint_of, layout):
    model = exported(layout, "--nms", "none")
    compare(model, checkpoint_of(layout), nms=False)
    assert all(node.op_type != "EfficientNMS_TRT" for node in onnxfile.load(model)[0].graph.node)


@pytest.mark.parametrize("name", ["yolo26n-crack.pt", "yolov10n-car.pt"])
@BOTH_HEADS
def test_trained_models_with_two_heads_find_what_ultralytics_does(exported, name, flags, nms):
    model = exported(name, "--imgsz", 640, "--conf", 0.02, *flags)
    pictures = [cv2.imread(str(photo)) for photo in photos(12)]
    theirs = predict(data("weights", name), pictures, nms=nms, imgsz=640, conf=0.02)
    for ours, wanted in zip(detect(model, pictures), theirs, strict=True):
        assert ours.class_id.tolist() == wanted.boxes.cls.tolist()
        assert ours.xyxy == pytest.approx(wanted.boxes.xyxy.numpy(), abs=1)
        assert ours.confidence == pytest.approx(wanted.boxes.conf.numpy(), abs=1e-3)
    assert sum(map(len, theirs)) >= 5


def save(model, path):
    torch.save({"model": model, "train_args": {"imgsz": seeded.SIZE}}, path)
    return path


def test_the_head_that_was_in_use_when_a_checkpoint_was_saved_does_not_matter(exported, tmp_path):
    model = seeded.ultralytics_model("yolo26n")
    model.end2end = True
    checkpoint = save(model, tmp_path / "switched.pt")
    compare(exported(checkpoint), checkpoint)


def test_a_fused_checkpoint_that_has_only_its_nms_free_head(exported, tmp_path):
    model = seeded.ultralytics_model("yolov10n")
    model.end2end = True
    checkpoint = save(model.fuse(verbose=False), tmp_path / "fused.pt")
    compare(exported(checkpoint), checkpoint)
    head = model.model[-1]
    head.cv2 = head.cv3 = torch.nn.ModuleList([torch.nn.Identity()] * 3)  # as Ultralytics 8.3 fuses
    compare(exported(save(model, tmp_path / "fused-earlier.pt")), checkpoint)


def test_a_fused_checkpoint_that_has_lost_its_nms_free_head(exported, tmp_path, capsys):
    checkpoint = save(seeded.ultralytics_model("yolo26n").fuse(verbose=False), tmp_path / "fused-for-nms.pt")
    compare(exported(checkpoint), checkpoint)
    assert main(["export", str(checkpoint), "--nms", "none"]) == 2
    assert "no NMS-free head: it was fused" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "flags", "message"),
    [
        ("yolo26n", ["--nms", "none", "--iou", "0.5"], "needs no NMS, so --iou"),
        ("yolov8n-pose", ["--nms", "none"], "no NMS-free head: only YOLOv10"),
        ("yolov8n-pose", ["--nms", "efficient"], "use --nms runtime"),
        ("yolov8n-rtdetr", ["--aspect"], "Leave out --aspect"),
    ],
)
def test_options_that_a_head_cannot_honour(tmp_path, capsys, layout, flags, message):
    assert main(["export", str(seeded.ultralytics_checkpoint(tmp_path, layout)), *flags]) == 2
    assert message in capsys.readouterr().err


def test_masks_match_the_reference(exported):
    pairs = assert_matches(detect(exported("yolov8n-seg.pt"), photos()), reference("yolov8n-seg"))
    areas = np.array([(found.mask[row].sum(), wanted["mask_area"]) for found, row, wanted in pairs])
    assert areas[:, 0] == pytest.approx(areas[:, 1], rel=0.002, abs=1)


def test_keypoints_match_the_reference(exported):
    for found, row, wanted in assert_matches(detect(exported("yolo11n-pose.pt"), photos()), reference("yolo11n-pose")):
        assert (abs(found.keypoints[row] - wanted["keypoints"]) <= [1, 1, 0.01]).all()


@BOTH_HEADS
def test_yolo26_masks(exported, checkpoint_of, flags, nms):
    checkpoint = checkpoint_of("yolo26n-seg")
    pictures, model = seeded.scenes(), exported(checkpoint, *flags)
    both = either = 0
    for ours, theirs in zip(detect(model, pictures), predict(checkpoint, pictures, nms), strict=True):
        masks = ours.mask
        for score, mask in zip(theirs.boxes.conf.numpy(), theirs.masks.data.bool().numpy(), strict=True):
            own = masks[abs(ours.confidence - score).argmin()]  # by score, as Ultralytics drops empty masks
            both, either = both + (own & mask).sum(), either + (own | mask).sum()
    assert both / either > 0.97


@pytest.mark.parametrize(
    ("layout", "shape", "flags", "nms"),
    [
        ("yolo26n-pose", [5, 3], *DEFAULT_HEAD),
        ("yolo26n-pose", [5, 3], *NMS_FREE_HEAD),
        ("yolov8n-pose", [4, 2], *DEFAULT_HEAD),
    ],
)
def test_keypoints_of_seeded_models(exported, tmp_path, layout, shape, flags, nms):
    checkpoint = seeded.ultralytics_checkpoint(tmp_path, layout, kpt_shape=shape)
    for found, row, theirs, their_row in compare(exported(checkpoint, *flags), checkpoint, nms=nms):
        wanted = np.ones((shape[0], 3))
        wanted[:, : shape[1]] = theirs.keypoints.data[their_row]
        assert (abs(found.keypoints[row] - wanted) <= [0.1, 0.1, 1e-3]).all()


@pytest.mark.parametrize(
    ("layout", "flags", "nms"),
    [("yolov8n-obb", *DEFAULT_HEAD), ("yolo26n-obb", *DEFAULT_HEAD), ("yolo26n-obb", *NMS_FREE_HEAD)],
)
def test_rotated_boxes(exported, checkpoint_of, layout, flags, nms):
    checkpoint = checkpoint_of(layout)
    for found, row, theirs, their_row in compare(exported(checkpoint, *flags), checkpoint, nms=nms):
        assert corner_gap(found.corners[row], theirs.obb.xyxyxyxy[their_row].numpy()) < 0.1


@pytest.mark.gpu
def test_masks_on_an_engine(exported, built):
    pairs = closest(detect(built(exported("yolov8n-seg.pt")), photos()), reference("yolov8n-seg"))
    errors = [abs(found.mask[row].sum() / max(wanted["mask_area"], 1) - 1) for found, row, wanted in pairs]
    assert np.quantile(errors, 0.9) < 0.08


@pytest.mark.gpu
def test_keypoints_on_an_engine(exported, built):
    pairs = closest(detect(built(exported("yolo11n-pose.pt")), photos()), reference("yolo11n-pose"))
    errors = np.concatenate([abs(found.keypoints[row] - wanted["keypoints"]) for found, row, wanted in pairs])
    assert (np.quantile(errors, 0.9, axis=0) < [2, 2, 0.03]).all()


@pytest.mark.gpu
def test_rotated_boxes_on_an_engine(exported, built, checkpoint_of):
    checkpoint, pictures = checkpoint_of("yolov8n-obb"), seeded.scenes()
    results = detect(built(exported(checkpoint), "--fp32"), pictures)  # random weights amplify FP16's rounding
    hits = [
        (corner_gap(found.corners[found.class_id == class_id], corners) < 2).any()
        for found, theirs in zip(results, predict(checkpoint, pictures), strict=True)
        for corners, class_id in zip(theirs.obb.xyxyxyxy.numpy(), theirs.obb.cls.numpy(), strict=True)
    ]
    assert np.mean(hits) > 0.85
    assert sum(map(len, results)) == pytest.approx(len(hits), rel=0.15)


def test_an_old_ultralytics_refuses_what_it_would_get_wrong(checkpoint_of, monkeypatch):
    yolo26 = load(checkpoint_of("yolo26n")).model
    yolo11 = load(checkpoint_of("yolo11n")).model
    monkeypatch.setattr("ultralytics.__version__", "8.3.100")
    assert modern.traceable(yolo11, nms_free=False).family == "YOLO11"
    with pytest.raises(PipelineError, match=r"YOLO26 needs Ultralytics 8.4 .* 8\.3\.100.* pip install"):
        modern.traceable(yolo26, nms_free=False)
    yolo11.model[9].add = True
    with pytest.raises(PipelineError, match="SPPF layer needs Ultralytics"):
        modern.traceable(yolo11, nms_free=False)
    monkeypatch.delitem(modern._classes(), "Segment26")
    with pytest.raises(PipelineError, match="Segment26 needs Ultralytics"):
        modern.layer_class("ultralytics.nn.modules.head.Segment26")
