"""Video through a real model: on ONNX Runtime with PyAV, and on TensorRT with NVDEC."""

import json
import logging
from contextlib import closing
from fractions import Fraction

import cv2
import numpy as np
import pytest

from pipeline import Detector
from pipeline.images.pictures import DeviceImage
from pipeline.video.live import Cameras
from scripts.benchmarks import rtsp
from tests.support import SCENES, cli, iou
from tests.video.clips import animation, awkward, cut, read, resized, split, stamps, until_lost, write
from tests.video.servers import Camera


@pytest.fixture(scope="module")
def detector(demo_model):
    with Detector(demo_model) as opened:
        yield opened


def scenes(size):
    return [cv2.resize(cv2.imread(str(path)), size, interpolation=cv2.INTER_AREA) for path in SCENES[:4]]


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
    stored = [np.rot90(scene, -degrees // 90) for scene in scenes((800, 600))]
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


def test_a_camera_gives_the_same_boxes_on_either_decoder(detector, demo_model, tmp_path, monkeypatch):
    pictures = rtsp.pictures_in(write(tmp_path / "a.h264", scenes((800, 600)), rate=50, options={"bf": "0"}))
    batches = Cameras.batches

    def watch(watcher):
        """A result for each scene that was not dropped, and the types of the frames' pixels."""
        types = set()

        def noted_batches(feed, size):
            for batch in batches(feed, size):
                types.update(type(frame.pixels) for frame in batch if hasattr(frame, "pixels"))
                yield batch

        monkeypatch.setattr(Cameras, "batches", noted_batches)
        with closing(Camera(pictures, [0, 1, 2, 3] * 40)) as camera:
            results, _ = split(until_lost(watcher.stream(camera.url)))
        return {result.frame % 4: result for result in results}, types

    ours, our_types = watch(detector)
    with Detector(demo_model, decoder="cpu") as on_cpu:
        theirs, their_types = watch(on_cpu)
    assert our_types == {DeviceImage if "TensorRT" in detector.backend else np.ndarray}
    assert their_types == {np.ndarray}
    gaps = [gap for scene in ours.keys() & theirs.keys() for gap in score_gaps(ours[scene], theirs[scene])]
    assert len(gaps) >= 4
    assert np.quantile(gaps, 0.8) < 0.03


@pytest.mark.parametrize("degrees", [0, 90])
def test_squeezed_pixels_give_the_boxes_of_the_true_picture_in_stored_pixels(detector, tmp_path, degrees):
    stored = [np.rot90(scene, -degrees // 90) for scene in scenes((214, 480))]
    pixel_aspect = Fraction(1, 3) if degrees else Fraction(3)
    path = write(tmp_path / "a.mp4", stored, pixel_aspect=pixel_aspect, turn=(degrees, False), options={"crf": "10"})
    count = 0
    for found, scene in zip(list(detector.stream(path)), scenes((642, 480)), strict=True):
        wanted = detector(scene)
        assert (found.width, found.height, found.pixel_aspect) == (214, 480, pytest.approx(3))
        for box, class_id in zip(wanted.xyxy[wanted.confidence > 0.7], wanted.class_id, strict=False):
            assert iou(box / [3, 1, 3, 1], found.xyxy[found.class_id == class_id]).max(initial=0) > 0.9
            count += 1
    assert count >= 8


def test_the_command_gives_a_record_for_each_frame_of_any_kind_of_video(demo_model, tmp_path):
    (tmp_path / "in").mkdir()
    gif = animation(tmp_path / "in" / "a.gif", 3)
    pages = animation(tmp_path / "in" / "b.tif", 2)
    unnamed = write(tmp_path / "in" / "c", 2, muxer="mpegts")
    done = cli("detect", tmp_path / "in", "--model", demo_model, "--draw", tmp_path / "drawn")
    assert done.returncode == 0, done.stderr
    found = [(record["source"], record["frame"]) for record in map(json.loads, done.stdout.splitlines())]
    assert found == [(gif, 0), (gif, 1), (gif, 2), (pages, 0), (pages, 1), (unnamed, 0), (unnamed, 1)]
    assert sorted(path.name for path in (tmp_path / "drawn").glob("*.mp4")) == ["a.gif.mp4", "b.tif.mp4", "c.mp4"]


def test_videos_and_images_keep_their_order(detector, tmp_path):
    one, two, photo = write(tmp_path / "1.mp4", 5), write(tmp_path / "2.mkv", 3), str(SCENES[0])
    found = [(result.source, result.frame) for result in detector.stream([one, two, photo, two], stride=2)]
    assert found == [(one, 0), (one, 2), (one, 4), (two, 0), (two, 2), (photo, None), (two, 0), (two, 2)]


def test_the_command_reports_a_truncated_video_after_its_good_frames(demo_model, tmp_path):
    path = cut(write(tmp_path / "a.mp4", rate=25, container={"movflags": "faststart"}), 13)
    done = cli("detect", path, "--model", demo_model, "--stride", 4)
    *frames, last = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1
    assert [(record["frame"], record["time"]) for record in frames] == [(0, 0), (4, 0.16), (8, 0.32), (12, 0.48)]
    assert last["source"] == path
    assert "cut short" in last["error"]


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
def test_frames_that_are_held_keep_their_pixels(gpu, tmp_path):
    import av

    from pipeline.gpu.cuda import call, driver

    path = write(tmp_path / "a.mp4", 200)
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
