"""`export_model`, as a Python program calls it."""

import json

import cv2
import numpy as np
import onnx
import pytest

from pipeline import Detector, PipelineError
from pipeline.export.convert import export_model
from pipeline.export.foreign import ForeignOptions
from pipeline.geometry import letterbox
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.spec import METADATA_KEY, Thresholds
from tests import seeded
from tests.support import DEMO


@pytest.fixture
def checkpoint(tmp_path):
    return seeded.classic_checkpoint(tmp_path)


def spec_of(path):
    return onnxfile.load(path)[1]


def test_keywords_take_python_values(checkpoint):
    path = export_model(
        str(checkpoint), imgsz=(64, 96), conf=np.float32(0.5), iou=0, max_det=np.int64(9), agnostic=1, names=["a", "b"]
    )
    assert path == checkpoint.with_suffix(".onnx")
    spec = spec_of(path)
    assert (spec.canvas.height, spec.canvas.width, spec.names) == (64, 96, ("a", "b"))
    assert spec.thresholds == Thresholds(0.5, 0, 9, True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"nms": False}, "nms takes one of efficient, onnx, runtime, none"),
        ({"nms": "none"}, "Leave out nms='none'"),
        ({"names": ["cat"]}, "^names gives 1 name"),
        ({"output": "model.engine"}, "^output takes"),
        ({"foreign": ForeignOptions(pad=0)}, "^pad: only for ONNX files"),
    ],
)
def test_errors_name_keywords_and_not_flags(checkpoint, keywords, message):
    with pytest.raises(PipelineError, match=message):
        export_model(checkpoint, **keywords)


@pytest.mark.parametrize(("max_det", "chosen"), [(None, False), (1000, True), (100, True)])
def test_whether_the_user_set_max_det_is_noted_and_kept(checkpoint, max_det, chosen):
    first = export_model(checkpoint, max_det=max_det)
    assert spec_of(first).max_det_chosen is chosen
    assert spec_of(export_model(first, conf=0.5)).max_det_chosen is chosen
    assert spec_of(export_model(first, max_det=5)).max_det_chosen is True


@pytest.mark.parametrize(("max_det", "chosen"), [(100, False), (300, True)])
def test_a_file_that_does_not_say_who_set_max_det(checkpoint, max_det, chosen):
    path = export_model(checkpoint, max_det=max_det)
    model = onnx.load(path)
    description = json.loads(onnxfile.metadata(model)[METADATA_KEY])
    del description["max_det_chosen"]
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(description)})
    onnx.save(model, path)
    again = spec_of(export_model(path, nms="runtime"))
    assert (again.thresholds.max_det, again.max_det_chosen) == (max_det, chosen)


def test_an_nms_free_export_can_get_the_runtime_tail_and_go_back(exported, tmp_path):
    runtime = export_model(exported("yolo26n", "--nms", "none"), nms="runtime", output=tmp_path / "runtime.onnx")
    assert (spec_of(runtime).tail, spec_of(runtime).end_to_end) == ("runtime", True)
    assert spec_of(export_model(runtime, nms="none")) == spec_of(exported("yolo26n", "--nms", "none"))


def test_a_crowd_is_found_in_full_by_default(exported):
    picture = np.full((1024, 1024, 3), 60, np.uint8)
    for row, column in np.ndindex(16, 16):
        cv2.circle(picture, (64 * column + 32, 64 * row + 32), 22, (40, 200, 230), -1, cv2.LINE_AA)
    with Detector(exported(DEMO, "--imgsz", 1024)) as detector:
        found = detector(picture)
    assert (len(found), found.truncated) == (256, False)

    model, spec = onnxfile.load(exported(DEMO, "--imgsz", 1024, "--nms", "onnx"))
    counts, *_ = open_session(model).run(None, {"images": letterbox(picture, spec.canvas)[0][None]})
    assert counts.tolist() == [[256]]
