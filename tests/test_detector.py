"""`Detector` with yolov8n, on both back ends."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline import Detector, ImageError, PipelineError
from tests.support import ROOT, assert_matches, assert_same, data, photos, reference, share_found


@pytest.fixture(scope="module")
def detector(runnable):
    with Detector(runnable("yolov8n.pt"), decoder="cpu") as detector:
        yield detector


@pytest.fixture(scope="module")
def room():
    return cv2.imread(str(photos()[0]))


def test_onnx_runtime_matches_the_reference(exported):
    with Detector(exported("yolov8n.pt")) as detector:
        assert_matches(detector.stream(photos()), reference("yolov8n"), pixels=0.5, score=0.001)


@pytest.mark.gpu
def test_an_fp32_engine_matches_the_reference(exported, built):
    with Detector(built(exported("yolov8n.pt"), "--fp32"), decoder="cpu") as detector:
        assert_matches(detector.stream(photos()), reference("yolov8n"), pixels=1, score=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--nms", "runtime")], ids=["efficient", "runtime"])
def test_an_fp16_engine_with_gpu_decoding_finds_the_reference(exported, built, flags, record_property):
    with Detector(built(exported("yolov8n.pt", *flags)), decoder="gpu") as detector:
        results = list(detector.stream(photos()))
    record_property("share", share := share_found(results, reference("yolov8n"), 0.9))
    assert share >= 0.95
    assert sum(map(len, results)) == pytest.approx(sum(len(r["detections"]) for r in reference("yolov8n")), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("int8", [False, True], ids=["fp16", "int8"])
@pytest.mark.parametrize("flags", [(), ("--nms", "runtime")], ids=["efficient", "runtime"])
def test_boxes_are_finer_than_the_half_pixels_of_fp16(exported, built, flags, int8):
    precision = ("--int8", "--calib", data("coco-calib")) if int8 else ()
    with Detector(built(exported("yolov8n.pt", *flags), *precision)) as detector:
        right = np.concatenate([found.xyxy[:, 2] for found in detector.stream(photos()) if found.width == 640])
    right = right[(right > 512) & (right < 640)]
    assert len(right) > 10 and np.mean(right % 0.5 == 0) < 0.2


@pytest.mark.gpu
def test_tied_scores_do_not_leave_the_boxes_to_chance(exported, built):
    with Detector(built(exported("yolov8n.pt"))) as detector:
        first, second = (list(detector.stream(photos(404))) for _ in range(2))
        alone = list(map(detector, photos(404)))
    assert any(len(set(found.confidence)) < len(found) for found in first)
    for expected, *others in zip(first, second, alone, strict=True):
        for found in others:
            assert_same(found, expected)


@pytest.mark.gpu
def test_jpegs_decode_on_gpus_without_the_hardware_decoder(exported, built, monkeypatch):
    from pipeline.gpu import nvjpeg

    monkeypatch.setattr(nvjpeg, "HARDWARE", nvjpeg.CUDA)
    with Detector(built(exported("yolov8n.pt")), decoder="gpu") as detector:
        assert share_found(detector.stream(photos()), reference("yolov8n"), 0.9) >= 0.95


def test_a_result_depends_on_neither_neighbours_nor_position_nor_batch_size(runnable):
    paths = photos(7)
    with Detector(runnable("yolov8n.pt"), batch=3) as detector:
        alone = [detector(path) for path in paths]
        order = np.random.default_rng(0).permutation(np.arange(7 if "ONNX" in detector.backend else 200) % 7)
        for index, result in zip(order, detector.stream(paths[i] for i in order), strict=True):
            assert result.source == str(paths[index])
            assert_same(result, alone[index])
    assert sum(map(len, alone)) > 20


@pytest.mark.gpu
@pytest.mark.parametrize(("limit", "size"), [("FILE_BYTES", 400_000), ("PIXEL_BYTES", 2_000_000)])
def test_a_batch_that_does_not_fit_at_once_gives_the_same(exported, built, monkeypatch, room, limit, size):
    inputs = [*photos(9), b"text", room, photos()[9].read_bytes(), *photos(5)]
    with Detector(built(exported("yolov8n.pt"))) as detector:
        wanted = list(detector.stream(inputs))
    monkeypatch.setattr(f"pipeline.backends.tensorrt.staging.{limit}", size)
    with Detector(built(exported("yolov8n.pt")), batch=2) as detector:
        found = list(detector.stream(inputs))
    assert found.pop(9).error == wanted.pop(9).error
    for pair in zip(found, wanted, strict=True):
        assert_same(*pair)


def test_an_image_without_objects_gives_empty_arrays(detector, room):
    _, blank, _ = detector.stream([room, np.full((300, 200, 3), 114, np.uint8), room])
    assert (blank.xyxy.shape, blank.confidence.shape, blank.class_id.shape) == ((0, 4), (0,), (0,))
    assert (blank.width, blank.height, blank.truncated) == (200, 300, False)


def test_every_form_of_an_image_gives_the_same(detector, room):
    path, expected = photos()[0], detector(room)
    rgb = np.ascontiguousarray(room[..., ::-1])
    forms = [
        path,
        str(path),
        path.read_bytes(),
        Image.open(path),
        cv2.cvtColor(room, cv2.COLOR_BGR2BGRA),
        rgb[..., ::-1],
    ]
    for found in detector.stream(forms):
        assert_same(found, expected)
    grey = cv2.cvtColor(room, cv2.COLOR_BGR2GRAY)
    assert_same(detector(grey), detector(cv2.imencode(".png", grey)[1].tobytes()))


def test_a_stream_takes_one_image_or_a_stack_of_them(detector, room):
    detector.warm_up()
    for inputs, images in ((room, 1), (Image.open(photos()[0]), 1), (np.stack([room] * 2), 2)):
        assert [len(result) for result in detector.stream(inputs)] == [len(detector(room))] * images


def test_boxes_of_a_large_image_are_in_its_own_pixels(detector, room):
    large, small = detector(room.repeat(4, axis=0).repeat(4, axis=1)), detector(room)
    assert (large.width, large.height) == (2560, 1704)
    assert large.xyxy == pytest.approx(small.xyxy * 4, abs=0.01)


def test_a_bad_input_costs_no_other(detector, room, tmp_path):
    first, *failures, last = detector.stream(
        [room, tmp_path / "gone.jpg", b"text", np.zeros((3, 64, 64), np.uint8), 7, room]
    )
    assert_same(first, last)
    assert len(first) and not first.error and all(failure.error for failure in failures)
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        _ = failures[0].xyxy
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        detector(tmp_path / "gone.jpg")


def test_a_stream_is_lazy_and_survives_a_reused_buffer(detector, room):
    frames, buffer, made = [room, room[:, ::-1]], room.copy(), count()

    def camera():
        for number in made:
            buffer[...] = frames[number % 2]
            yield buffer

    results = list(islice(detector.stream(camera()), 4))
    assert next(made) <= 20 * detector.batch
    for number, result in enumerate(results):
        assert_same(result, detector(frames[number % 2]))


def test_threads_and_a_second_detector_do_not_disturb_each_other(detector, runnable):
    arrays = [cv2.imread(str(path)) for path in photos(4)]
    expected, rounds = [detector(array) for array in arrays], range(8 if "ONNX" in detector.backend else 400)
    with Detector(runnable("yolov8n.pt")) as other, ThreadPoolExecutor(8) as threads:
        for i, result in enumerate(threads.map(lambda i: (other if i % 3 else detector)(arrays[i % 4]), rounds)):
            assert_same(result, expected[i % 4])
    with pytest.raises(PipelineError, match="closed"):
        other(arrays[0])


def test_baked_thresholds_meet_what_they_can_exactly(detector, runnable, room):
    everything = detector(room)
    with Detector(runnable("yolov8n.pt"), conf=0.4, classes=["chair", 0], max_det=2) as narrow:
        found = narrow(room)
    wanted = np.flatnonzero((everything.confidence > 0.4) & np.isin(everything.class_id, [0, 56]))
    assert len(wanted) > 2 and found.class_name == ["chair", "person"]
    assert found.xyxy == pytest.approx(everything.xyxy[wanted[:2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({name: value}, "export .* --nms runtime")
            for name, value in [("conf", 0.1), ("iou", 0.5), ("max_det", 101), ("agnostic", True)]
        ),
        ({"classes": ["persn"]}, "no class 'persn'.* person"),
        ({"classes": [80]}, "no class '80'"),
        ({"conf": 25}, "between 0 and 1"),
        ({"bit_depth": 99}, "between 8 and 16"),
        ({"device": "gpu"}, "auto, cpu or"),
    ],
)
def test_what_cannot_be_met_is_refused(runnable, options, message):
    with pytest.raises(PipelineError, match=message):
        Detector(runnable("yolov8n.pt"), **options)


def test_a_runtime_tail_takes_any_thresholds(runnable, room):
    def count_with(**options):
        with Detector(runnable("yolov8n.pt", "--nms", "runtime"), **options) as detector:
            return len(detector(room))

    assert count_with(conf=0.001, max_det=250) == 250
    assert count_with(iou=0.95) > count_with() > count_with(iou=0.01) > count_with(iou=0.01, agnostic=True)


def test_results_convert_to_supervision(detector, room):
    supervision = pytest.importorskip("supervision")
    found = detector(room)
    converted = found.to_supervision()
    assert isinstance(converted, supervision.Detections) and (converted.xyxy == found.xyxy).all()
    assert converted[converted.class_id == 0]["class_name"].tolist() == ["person"] * found.class_name.count("person")


def test_inference_imports_neither_torch_nor_export_nor_build(runnable):
    program = "import sys, pipeline; pipeline.Detector(sys.argv[1])(sys.argv[2]); print(*sys.modules)"
    words = [sys.executable, "-c", program, runnable("yolov8n.pt"), photos()[0]]
    loaded = set(subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split())
    assert "pipeline.backends.finish" in loaded
    assert not loaded & {"torch", "pipeline.export", "pipeline.build"}
    assert "onnx_graphsurgeon" not in loaded or words[3].suffix == ".onnx"  # the CPU back end crops its graph
