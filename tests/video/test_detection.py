"""Video through a real model: on ONNX Runtime with PyAV, and on TensorRT with NVDEC."""

import json
import logging

import cv2
import numpy as np
import pytest

from pipeline import Detector
from pipeline.images.pictures import DeviceImage
from tests.support import cli, data, iou, photos
from tests.video.clips import awkward, cut, read, resized, split, write


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def model(request, exported, built):
    graph = exported("yolov8n.pt")
    return built(graph) if request.param == "gpu" else graph


@pytest.fixture(scope="module")
def detector(model):
    with Detector(model) as opened:
        yield opened


@pytest.fixture(scope="module")
def gpu():
    from pipeline.gpu.cuda import Gpu

    return Gpu(0)


def score_gaps(ours, theirs):
    """For each clear detection of either, how far the other's score for the same box is; 1 if it has no such box."""
    gaps = []
    for a, b in ((ours, theirs), (theirs, ours)):
        for index in np.flatnonzero(a.confidence > 0.5):
            same = (iou(a.xyxy[index], b.xyxy)[0] > 0.9) & (b.class_id == a.class_id[index])
            gaps.append(abs(b.confidence[same] - a.confidence[index]).min(initial=1))
    return gaps


@pytest.mark.parametrize(
    ("matrix", "full", "degrees", "codec", "bits"),
    [
        ("601", False, 0, "libx264", 8),
        ("601", True, 90, "libx264", 8),
        ("709", False, 270, "libx264", 8),
        ("709", True, 180, "libx264", 8),
        ("2020", False, 0, "libx265", 10),
    ],
)
def test_a_frame_gives_the_boxes_of_its_png(detector, tmp_path, caplog, matrix, full, degrees, codec, bits):
    stored = [np.rot90(cv2.resize(cv2.imread(str(path)), (800, 600)), -degrees // 90) for path in photos(4)]
    path = write(tmp_path / "a.mp4", stored, matrix=matrix, full=full, turn=(degrees, False), codec=codec, bits=bits)
    gaps = []
    for found, frame in zip(list(detector.stream(path)), read(path), strict=True):
        assert (found.frame, found.time, found.width, found.height) == (frame.number, frame.time, 800, 600)
        cv2.imwrite(str(tmp_path / "frame.png"), frame.pixels)
        gaps += score_gaps(found, detector(tmp_path / "frame.png"))
    assert len(gaps) >= 8
    assert "on the CPU, not on NVDEC" not in caplog.text
    if "TensorRT" in detector.backend:  # the kernel converts colours exactly, FFmpeg to within 3 of 255
        assert np.quantile(gaps, 0.8) < 0.03
    else:
        assert max(gaps) < 1e-4


def test_videos_and_images_keep_their_order(detector, tmp_path):
    one, two, photo = write(tmp_path / "1.mp4", 5), write(tmp_path / "2.mkv", 3), str(photos(1)[0])
    found = [(result.source, result.frame) for result in detector.stream([one, two, photo, two], stride=2)]
    assert found == [(one, 0), (one, 2), (one, 4), (two, 0), (two, 2), (photo, None), (two, 0), (two, 2)]


def test_the_command_reports_a_truncated_video_after_its_good_frames(model, tmp_path):
    path = cut(write(tmp_path / "a.mp4", rate=25, container={"movflags": "faststart"}), 13)
    done = cli("detect", path, "--model", model, "--stride", 4)
    *frames, last = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1
    assert [(record["frame"], record["time"]) for record in frames] == [(0, 0), (4, 0.16), (8, 0.32), (12, 0.48)]
    assert last["source"] == path
    assert "cut short" in last["error"]


def stamps(results):
    frames, error = split(results)
    return [(frame.number, frame.time) for frame in frames], error


@pytest.mark.gpu
def test_nvdec_gives_the_times_and_failures_of_the_cpu(gpu, tmp_path):
    paths = [path for path, _, _ in awkward(tmp_path).values()]
    paths += [cut(write(tmp_path / f"cut.{kind}")) for kind in ("mkv", "ts", "avi")]
    paths += [cut(write(tmp_path / "cut.mp4", container={"movflags": "faststart"}))]
    for path in paths:
        results = list(read(path, gpu=gpu))
        assert stamps(results) == stamps(read(path)), path
        assert all(isinstance(frame.pixels, DeviceImage) for frame in split(results)[0]), path


@pytest.mark.gpu
def test_frames_that_are_held_keep_their_pixels(gpu):
    import av

    from pipeline.gpu.cuda import call, driver

    path = data("video", "car-detection.mp4")
    frames = list(read(path, gpu=gpu, stride=5))
    with av.open(str(path)) as video, gpu.current():
        wanted = [frame.to_ndarray(format="nv12") for frame in video.decode(video=0)][::5]
        for frame, planes in zip(frames, wanted, strict=True):
            found = np.empty_like(planes)
            call(driver.cuMemcpyDtoH, found.ctypes.data, frame.pixels.pointer, found.nbytes)
            assert np.array_equal(found, planes)


@pytest.mark.gpu
def test_what_nvdec_cannot_take_goes_to_the_cpu_with_one_note(gpu, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pipeline"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("pipeline"), "propagate", False)
    paths = [write(tmp_path / f"{index}.mp4", 3, pixels="yuv444p") for index in range(2)]
    assert [frame.pixels.shape for frame in read(*paths, gpu=gpu)] == [(240, 320, 3)] * 6
    assert caplog.text.count("yuv444p") == 1
    path = resized(tmp_path)
    frames = list(read(path, gpu=gpu))
    assert stamps(frames) == stamps(read(path))
    assert [frame.pixels.shape for frame in frames[12:]] == [(272, 480, 3)] * 12
