"""Trained files against COCO's labels, and other libraries' models against those libraries."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch

from pipeline import Detector
from pipeline.backends import describe
from pipeline.graph.inference import open_session
from tests.export.foreign import zoo
from tests.export.foreign.graphs import save
from tests.support import data, iou, photos

pytestmark = pytest.mark.filterwarnings("ignore")


def detect(model, inputs, **options):
    with Detector(model, **options) as detector:
        return list(detector.stream(inputs))


@pytest.mark.parametrize("name", ["yolox_nano.onnx", "yolo26n_int8.onnx"])
def test_trained_files_find_the_labelled_objects(exported, name):
    labels = json.loads(data("coco-val", "instances.json").read_text())
    ids = {image["file_name"]: image["id"] for image in labels["images"]}
    categories = {category["name"]: category["id"] for category in labels["categories"]}
    model, hits = exported(name, "--names", "coco"), []
    with Detector(model, conf=0.5) as detector:
        for path, found in zip(photos(12), detector.stream(photos(12)), strict=True):
            truth = [label for label in labels["annotations"] if label["image_id"] == ids[path.name]]
            for box, class_id in zip(found.xyxy, found.class_id, strict=True):
                own = [label["bbox"] for label in truth if label["category_id"] == categories[detector.names[class_id]]]
                hits.append((iou(box, [[x, y, x + w, y + h] for x, y, w, h in own]) > 0.5).any())
    assert len(hits) >= 15
    assert np.mean(hits) >= 0.85


def test_yolo26_keeps_the_rows_that_its_own_top_k_gives(exported):
    runner = open_session(onnx.load(data("weights", "yolo26n_int8.onnx")))
    arrays, images = zoo.resized_photos(640, 3)
    rows = max((runner.run(None, {"images": image[None].numpy()})[0][0] for image in images), key=lambda r: r[4, 4])
    found = max(detect(exported("yolo26n_int8.onnx", "--names", "coco"), arrays), key=len)
    rows = rows[rows[:, 4] > 0.25]
    zoo.assert_same(found, rows[:, :4].clip(0, 640), rows[:, 4], rows[:, 5])


@pytest.mark.parametrize(
    ("name", "settings"),
    [("yolov8n.pt", {"nms": True}), ("yolov8n-seg.pt", {"dynamic": True}), ("yolo11n-pose.pt", {"opset": 20})],
)
def test_ultralytics_onnx_gives_what_its_checkpoint_gives(exported, tmp_path, name, settings):
    from ultralytics import YOLO

    checkpoint = YOLO(shutil.copy(data("weights", name), tmp_path))
    foreign = tmp_path / checkpoint.export(format="onnx", imgsz=256, simplify=False, **settings)
    arrays = zoo.resized_photos(256, 16)[0]
    results = detect(exported(foreign, "--iou", 0.65), arrays)
    wanted = checkpoint.predict(arrays, imgsz=256, iou=0.65, device="cpu", retina_masks=True, verbose=False)
    assert sum(map(len, results)) >= 3
    for found, theirs in zip(results, wanted, strict=True):
        np.testing.assert_allclose(found.xyxy, theirs.boxes.xyxy, atol=0.1)
        np.testing.assert_allclose(found.confidence, theirs.boxes.conf, atol=1e-3)
        np.testing.assert_array_equal(found.class_id, theirs.boxes.cls)
        if len(found) and theirs.keypoints is not None:
            points = np.clip(found.keypoints[..., :2], 0, 256)
            np.testing.assert_allclose(points, theirs.keypoints.xy.clip(0, 256), atol=0.1)
        if len(found) and theirs.masks is not None:
            ours, masks = found.mask, theirs.masks.data.numpy() > 0
            assert (ours & masks).sum() / (ours | masks).sum() > 0.9  # the two crop to the box differently


def ssd_detections(model, images):
    with torch.no_grad():
        return [[result[key] for key in ("boxes", "scores", "labels")] for result in model(images)]


def test_torchvisions_ssd_exported_whole(exported, tmp_path):
    model, (arrays, images) = zoo.ssdlite(), zoo.pictures(320)
    source = save(model, tmp_path / "ssdlite.onnx", images[:1])
    results = detect(exported(source, "--head", "ssd", "--input-range", 1), arrays)
    for found, wanted in zip(results, ssd_detections(model, images), strict=True):
        zoo.assert_same(found, *wanted)


@pytest.fixture(scope="module")
def nhwc_ssd(exported, tmp_path_factory):
    """SSDlite's offsets and logits from an 8x512x512x3 input: the torch model, and the export."""
    model, folder = zoo.ssdlite(512), tmp_path_factory.mktemp("ssd")
    example = torch.rand(8, 512, 512, 3)
    source = save(model, folder / "nhwc.onnx", example, function=lambda x: zoo.ssd_head(model, x.permute(0, 3, 1, 2)))
    np.save(folder / "anchors.npy", zoo.ssd_anchors(model, 512))
    anchors = (
        "--anchors",
        folder / "anchors.npy",
        "--outputs",
        ",".join(o.name for o in onnx.load(source).graph.output),
    )
    return model, exported(source, *zoo.SSD_FLAGS, *anchors, *zoo.SSD_LIMITS)


def test_torchvisions_ssd_as_nhwc_offsets(nhwc_ssd):
    (model, adopted), (arrays, images) = nhwc_ssd, zoo.pictures(512)
    assert describe(adopted).fixed_batch is None
    for found, wanted in zip(detect(adopted, arrays), ssd_detections(model, images), strict=True):
        zoo.assert_same(found, *wanted)


def test_effdets_efficientdet(exported, tmp_path):
    effdet = pytest.importorskip("effdet")

    torch.manual_seed(0)
    config = effdet.get_efficientdet_config("tf_efficientdet_d0")
    config.update({"image_size": (256, 256), "num_classes": 3, "fpn_cell_repeats": 1, "box_class_repeats": 1})
    model, (arrays, images) = effdet.EfficientDet(config, pretrained_backbone=False), zoo.pictures(256)
    mean, std = (
        torch.tensor(values).view(3, 1, 1)
        for values in (effdet.data.IMAGENET_DEFAULT_MEAN, effdet.data.IMAGENET_DEFAULT_STD)
    )
    images = (images - mean) / std
    zoo.settle(model, lambda: model(images))
    with torch.no_grad():
        logits = torch.cat([level.flatten() for level in model(images)[0]])
        model.class_net.predict.conv_pw.bias += -1.1 - logits.topk(60).values[-1]
        bench = effdet.DetBenchPredict(model)
        wanted = bench(images)
    results = detect(
        exported(save(model, tmp_path / "d0.onnx", images[:1]), "--head", "efficientdet", "--iou", 0.5), arrays
    )
    for found, rows in zip(results, wanted.numpy(), strict=True):
        rows = rows[rows[:, 4] > 0.25]
        rows = rows[np.sort(np.unique(rows[:, :4], axis=0, return_index=True)[1])]
        zoo.assert_same(found, rows[:, :4].clip(0, 256), rows[:, 4], rows[:, 5] - 1)


@pytest.mark.gpu
def test_yolox_in_fp16_on_tensorrt(exported, built):
    model = exported("yolox_nano.onnx", "--names", "coco")
    assert_close(detect(built(model), photos()), detect(model, photos()), 0.35)


@pytest.mark.gpu
def test_the_nhwc_model_in_fp16_on_tensorrt(nhwc_ssd, built):
    model, arrays = nhwc_ssd[1], zoo.pictures(512, 4)[0]
    assert_close(detect(built(model, "--batch", 8), arrays), detect(model, arrays), 0.55)


def assert_close(results, wanted, sure):
    """Either side has nine in ten of the other's detections that score above `sure`."""
    for these, those in ((results, wanted), (wanted, results)):
        hits = [
            (iou(box, other.xyxy[(other.class_id == label) & (abs(other.confidence - score) < 0.05)]) > 0.85).any()
            for found, other in zip(these, those, strict=True)
            for box, score, label in zip(found.xyxy, found.confidence, found.class_id, strict=True)
            if score > sure
        ]
        assert len(hits) >= 10
        assert np.mean(hits) >= 0.9
