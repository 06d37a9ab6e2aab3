"""A file that chooses its own detections gives the same ones after `export`. The reference is the file itself."""

import numpy as np
import onnx
import pytest
import torch
from torchvision.ops import batched_nms, nms

from pipeline import Detector, export_model
from pipeline.export.check import probe_pictures
from pipeline.export.foreign import ForeignOptions
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.spec import Thresholds
from tests import seeded
from tests.export.foreign.graphs import HEIGHT, V5, V8, WIDTH, Nas, append, save
from tests.export.foreign.test_detr import RtDetr, in_pixels

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def thresholds(path, **options):
    return onnxfile.load_detector(export_model(path, **options))[1].thresholds


def assert_own_results(path, size=(HEIGHT, WIDTH), batch=1, **options):
    """Compare with a file whose rows hold a box, a score and a class. Returns the thresholds of its export."""
    levels = (probe_pictures(batch, *size, seed=3) * 255).astype(np.uint8)
    session = open_session(onnxfile.load(path)[0])
    rows = session.run(None, {session.get_inputs()[0].name: levels / np.float32(255)})[0][0]
    with Detector(export_model(path, **options)) as detector:
        found = detector(levels[0, ::-1].transpose(1, 2, 0).copy())
        spec = detector.spec
    rows = rows[rows[:, 4] > (0.25 if spec.end_to_end else 0)]
    assert len(found) == len(rows) > 3
    np.testing.assert_allclose(found.confidence, rows[:, 4], atol=1e-4)
    np.testing.assert_array_equal(found.class_id, rows[:, 5])
    if spec.task == "obb":
        np.testing.assert_allclose(found.corners.mean(axis=1), rows[:, :2], atol=0.1)
    else:
        np.testing.assert_allclose(found.xyxy, rows[:, :4].clip(0, size[::-1] * 2), atol=0.1)
    return spec.thresholds


def ultralytics_file(folder, monkeypatch, layout, **settings):
    model = seeded.ultralytics_model(layout)
    from ultralytics import YOLO

    head = model.model[-1]
    # Ultralytics moves each class by one canvas, so larger boxes would suppress those of the next class.
    if head.reg_max > 1:
        for branch in head.cv2:
            branch[-1].bias.data -= torch.arange(head.reg_max).repeat(4)
    torch.save({"model": model, "train_args": {"task": model.task}}, folder / "model.pt")
    monkeypatch.setattr("ultralytics.engine.exporter.check_requirements", lambda *_, **__: True)
    return folder / YOLO(folder / "model.pt").export(format="onnx", imgsz=seeded.SIZE, simplify=False, **settings)


@pytest.mark.parametrize(
    ("layout", "settings", "wanted"),
    [
        ("yolov8n", {"max_det": 1200}, Thresholds(0.2, 0.1, 1200)),
        ("yolov8n", {"agnostic_nms": True, "dynamic": True, "batch": 2}, Thresholds(0.2, 0.1, agnostic=True)),
        ("yolov8n-obb", {}, Thresholds(0.2, 0.1)),
        ("yolov8n-obb", {"agnostic_nms": True, "opset": 12}, Thresholds(0.2, 0.1, agnostic=True)),
    ],
)
def test_ultralytics_nms(tmp_path, monkeypatch, layout, settings, wanted):
    path = ultralytics_file(tmp_path, monkeypatch, layout, nms=True, conf=0.2, iou=0.1, **settings)
    assert assert_own_results(path, (seeded.SIZE, seeded.SIZE), settings.get("batch", 1)) == wanted
    assert onnxfile.load_detector(path.with_suffix(".e2e.onnx"))[1].fixed_batch is None


def test_ultralytics_nms_free_head_with_one_class_for_each_box(tmp_path, monkeypatch):
    path = ultralytics_file(tmp_path, monkeypatch, "yolo26n", nms=False, agnostic_nms=True)
    assert_own_results(path, (seeded.SIZE, seeded.SIZE))


def with_nms(predict, suppress):
    """A function from one image to the rows that `suppress(boxes, scores, classes)` keeps."""

    def detect(x):
        boxes, table = predict(x)
        scores, classes = table[0].max(1)
        rows = torch.cat([boxes[0], scores[:, None], classes[:, None].float()], 1)
        return rows[suppress(boxes[0], scores, classes)][None]

    return detect


def filter_first(boxes, scores, classes):
    passing = (scores >= 0.35).nonzero()[:, 0]
    return passing[batched_nms(boxes[passing], scores[passing], classes[passing], 0.3)]


def filter_last(boxes, scores, _):
    kept = nms(boxes, scores, 0.3)
    return kept[scores[kept] > 0.35]


def offset_of_zero(boxes, scores, classes):
    """As YOLOv6 and YOLOv7 write it for `--max-wh 0`."""
    return filter_last(boxes + classes[:, None].float() * 0, scores, classes)


def filter_by_width_too(boxes, scores, classes):
    wide = (boxes[:, 2] - boxes[:, 0] + 1 > 0.9).nonzero()[:, 0]
    return wide[filter_first(boxes[wide], scores[wide], classes[wide])]


@pytest.mark.parametrize(
    ("suppress", "agnostic"),
    [(filter_first, False), (filter_last, True), (offset_of_zero, True), (filter_by_width_too, False)],
)
@pytest.mark.parametrize("opset", [11, 17])
def test_thresholds_around_a_standard_node(path, suppress, agnostic, opset):
    model = V5()
    save(model, path, function=with_nms(model.predict, suppress), opset=opset)
    assert assert_own_results(path) == Thresholds(0.35, 0.3, agnostic=agnostic)


def test_flags_override_the_files_thresholds(path):
    model = V5()
    save(model, path, function=with_nms(model.predict, filter_last))
    assert thresholds(path, conf=0.1) == Thresholds(0.1, 0.3, agnostic=True)
    assert thresholds(path, iou=0.9, max_det=5, agnostic=False) == Thresholds(0.35, 0.9, 5)


def test_a_detr_keeps_an_nms_that_was_added_to_it(path):
    model = RtDetr()

    def predict(x):
        logits, boxes = model(x)
        return in_pixels(boxes, torch.empty(1, 3, HEIGHT, WIDTH)), logits.sigmoid()

    def suppress(boxes, scores, _):
        return nms(boxes, scores, 0.93)

    save(model, path, function=with_nms(predict, suppress), opset=17)
    assert assert_own_results(path) == Thresholds(iou=0.93, agnostic=True)


def test_a_node_that_sees_every_class_is_not_agnostic_also_where_the_tensors_are_named(path):
    model = Nas()

    def ahead(x):
        boxes, scores = model.predict(x)
        return boxes, scores.transpose(1, 2)

    save(model, path, function=ahead, output_names=["boxes", "scores"])
    append(path, "NonMaxSuppression", 1, [[2000], np.float32([0]), np.float32([0.4])])
    assert thresholds(path) == Thresholds(0.4, 0, 2000)
    assert thresholds(path, foreign=ForeignOptions(outputs="boxes,scores")) == Thresholds(0.4, 0, 2000)


def test_a_threshold_that_is_an_input_is_left_to_the_flag(path):
    model = V8(centred=False)
    save(model, path, function=lambda x: ((y := model.predict(x))[0], y[1].transpose(1, 2)))
    proto = onnx.load(append(path, "NonMaxSuppression", 1, [[10], np.float32([0.5]), np.float32([0.4])]))
    conf = proto.graph.initializer.pop()
    proto.graph.input.append(onnx.helper.make_tensor_value_info(conf.name, conf.data_type, [1]))
    onnx.save(proto, path)
    assert thresholds(path) == Thresholds(iou=0.5)


def test_a_plugin_after_a_yolo_keeps_its_background_and_agnostic_setting(path):
    model = V8(centred=False)
    save(model, path, function=model.predict)
    append(path, "EfficientNMS_TRT", 4, iou_threshold=1.0, background_class=1, class_agnostic=1)
    with Detector(export_model(path)) as detector:
        found = detector(seeded.scenes(1)[0])
        assert detector.spec.thresholds == Thresholds(iou=1, agnostic=True)
    assert set(found.class_id) == {0, 2}
