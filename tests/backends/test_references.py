"""A trained YOLOv8n on COCO photos, against what Ultralytics finds there."""

import numpy as np
import pytest

from pipeline import Detector
from tests.support import assert_matches, assert_same, data, photos, reference, share_found


@pytest.fixture(scope="module")
def engine(exported, tuned):
    return tuned(exported("yolov8n.pt"))


def test_onnx_runtime_matches_the_reference(exported):
    with Detector(exported("yolov8n.pt")) as detector:
        assert_matches(detector.stream(photos()), reference("yolov8n"), pixels=0.5, score=0.001)


@pytest.mark.gpu
def test_an_fp32_engine_matches_the_reference(exported, built):
    with Detector(built(exported("yolov8n.pt"), "--fp32"), decoder="cpu") as detector:
        assert_matches(detector.stream(photos()), reference("yolov8n"), pixels=1, score=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--nms", "runtime")], ids=["efficient", "runtime"])
def test_an_fp16_engine_with_gpu_decoding_finds_the_reference(exported, built, engine, flags):
    with Detector(built(exported("yolov8n.pt", *flags)) if flags else engine, decoder="gpu") as detector:
        results = list(detector.stream(photos()))
    assert share_found(results, reference("yolov8n"), 0.9) >= 0.95
    assert sum(map(len, results)) == pytest.approx(sum(len(r["detections"]) for r in reference("yolov8n")), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("int8", [False, True], ids=["fp16", "int8"])
@pytest.mark.parametrize("flags", [(), ("--nms", "runtime")], ids=["efficient", "runtime"])
def test_boxes_are_finer_than_the_half_pixels_of_fp16(exported, built, tuned, flags, int8):
    precision = ("--int8", "--calib", data("coco-calib")) if int8 else ()
    build = built if flags else tuned
    with Detector(build(exported("yolov8n.pt", *flags), *precision)) as detector:
        right = np.concatenate([found.xyxy[:, 2] for found in detector.stream(photos()) if found.width == 640])
    right = right[(right > 512) & (right < 640)]
    assert len(right) > 10 and np.mean(right % 0.5 == 0) < 0.2


@pytest.mark.gpu
def test_tied_scores_do_not_leave_the_boxes_to_chance(engine):
    with Detector(engine) as detector:
        first = list(detector.stream(photos(404)))
        second = list(detector.stream(iter(photos(404))))
        alone = list(map(detector, photos(404)))
    assert any(len(set(found.confidence)) < len(found) for found in first)
    for expected, *others in zip(first, second, alone, strict=True):
        for found in others:
            assert_same(found, expected)


@pytest.mark.gpu
def test_jpegs_decode_on_gpus_without_the_hardware_decoder(engine, monkeypatch):
    from pipeline.gpu import nvjpeg

    monkeypatch.setattr(nvjpeg, "HARDWARE", nvjpeg.CUDA)
    with Detector(engine, decoder="gpu") as detector:
        assert share_found(detector.stream(photos()), reference("yolov8n"), 0.9) >= 0.95
