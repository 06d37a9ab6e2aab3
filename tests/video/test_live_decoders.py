"""Cameras on each decoder in turn, and what happens when NVDEC cannot take one."""

import gc
import logging
import math
import time
from contextlib import ExitStack, closing
from itertools import groupby, pairwise
from pathlib import Path

import av
import numpy as np
import pytest

from pipeline.images.pictures import DeviceImage, Frame
from pipeline.video import CameraLost, live
from scripts.benchmarks import rtsp
from tests.video.clips import number_in, numbered, read, split, until_lost, write
from tests.video.servers import BareServer, Camera, WebServer, camera_pictures, serving

FALLBACK = "on the CPU, not on NVDEC"
PARAMETER_SETS = (7, 8)  # types of H.264's units


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return camera_pictures(tmp_path_factory.mktemp("live"))


@pytest.fixture(autouse=True)
def warnings_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pipeline"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("pipeline"), "propagate", False)


@pytest.fixture
def every_frame(monkeypatch):
    """Lets no frame replace another, so that a slow machine gets them all too."""
    offer = live._Camera._offer

    def offer_patiently(camera, frame):
        camera._wait_until_taken()
        offer(camera, frame)

    monkeypatch.setattr(live._Camera, "_offer", offer_patiently)
    monkeypatch.setattr("pipeline.video.catching_up.MAX_LAG", math.inf)


@pytest.fixture
def short_stays(monkeypatch):
    monkeypatch.setattr("pipeline.video.switching.SHORTEST_STAY", 0)


def is_on_gpu(frame):
    return isinstance(frame.pixels, DeviceImage)


def decoders(frames):
    """The decoders that the frames came from, one after the other."""
    return ["nvdec" if on_gpu else "cpu" for on_gpu, _ in groupby(frames, is_on_gpu)]


def shown(frames, gpu):
    """The numbers in the frames' pictures."""
    return [number_in(luma(frame.pixels, gpu) if is_on_gpu(frame) else frame.pixels) for frame in frames]


def luma(pixels, gpu):
    from pipeline.gpu.cuda import call, driver

    plane = np.empty((pixels.height, pixels.width), np.uint8)
    with gpu.current():
        call(driver.cuMemcpyDtoH, plane.ctypes.data, pixels.pointer, plane.nbytes)
    return plane


def watch(pictures, gpu, count=72, headers=(), **options):
    """The frames of one connection."""
    with closing(Camera(pictures, range(count), headers=headers)) as camera:
        return split(until_lost(read(camera.url, gpu=gpu, **options)))[0]


def test_a_camera_that_is_cut_returns_to_its_decoder(pictures, decoder_gpu, every_frame, caplog):
    with closing(Camera(pictures, range(72), (), range(120, 192))) as camera:
        results = until_lost(read(camera.url, gpu=decoder_gpu, stride=2), times=2)
    frames = [result for result in results if isinstance(result, Frame)]
    assert isinstance(results[36], CameraLost)
    assert shown(frames, decoder_gpu) == [*range(0, 72, 2), *range(120, 192, 2)]
    assert [frame.number for frame in frames] == list(range(0, 144, 2))
    assert [frame.time for frame in frames[:36]] == pytest.approx(np.arange(36) / 25)
    assert {frame.source for frame in frames} == {camera.name}
    assert decoders(frames) == ["nvdec" if decoder_gpu else "cpu"]
    assert FALLBACK not in caplog.text


def test_past_connections_leave_no_frame_for_the_collector(pictures, decoder_gpu):
    def frames_in_memory():
        return sum(type(found) is av.VideoFrame for found in gc.get_objects())

    gc.collect()
    before = frames_in_memory()
    gc.disable()
    try:
        with closing(Camera(pictures, *[range(12)] * 3)) as camera:
            until_lost(read(camera.url, gpu=decoder_gpu), times=3)
        assert frames_in_memory() < before + 3
    finally:
        gc.enable()


def test_the_decoder_holds_no_frame_back(pictures, decoder_gpu, monkeypatch):
    monkeypatch.setattr("pipeline.video.opening.READ_TIMEOUT", 20)
    start = time.monotonic()
    with (
        closing(Camera(pictures, range(80), silent=True)) as camera,
        closing(read(camera.url, gpu=decoder_gpu)) as frames,
    ):
        last = next(frame for frame in frames if frame.number >= 78)
        assert shown([last], decoder_gpu) == [78]  # FFmpeg has 79, until the next begins or it gives up
    assert time.monotonic() - start < 20


def test_headers_may_come_only_while_connecting(pictures, decoder_gpu, every_frame):
    headers = [unit for unit in pictures[0] if unit[0] & 31 in PARAMETER_SETS]
    bare = [[unit for unit in picture if unit[0] & 31 not in PARAMETER_SETS] for picture in pictures]
    frames = watch(bare, decoder_gpu, headers=headers)
    assert shown(frames, decoder_gpu) == list(range(72))
    assert decoders(frames) == ["nvdec" if decoder_gpu else "cpu"]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.ts", "libx264", {}),
        ("a.ts", "libx265", {"tune": "zerolatency"}),
        ("a.flv", "libx264", {"bf": "0"}),
    ],
)
def test_other_streams_keep_their_order_and_times(tmp_path, decoder_gpu, every_frame, name, codec, options):
    container = {"flvflags": "no_duration_filesize"} if name == "a.flv" else None
    path = write(tmp_path / name, 60, rate=25, codec=codec, options=options, container=container)
    with closing(BareServer(Path(path).read_bytes())) as server:
        frames, _ = split(until_lost(read(server.url, gpu=decoder_gpu)))
    assert shown(frames, decoder_gpu) == list(range(60))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 25)
    assert decoders(frames) == ["nvdec" if decoder_gpu else "cpu"]


def test_lost_packets_do_not_cost_a_camera_its_decoder(pictures, decoder_gpu, every_frame, monkeypatch):
    if decoder_gpu:
        monkeypatch.setattr("pipeline.video.switching.SHORTEST_STAY", 0)
    halved = [unit[: len(unit) // 2] for unit in pictures[30]]
    frames = watch([*pictures[:15], *pictures[18:30], halved, *pictures[31:]], decoder_gpu, count=93)[-24:]
    assert shown(frames, decoder_gpu) == list(range(72, 96))
    assert decoders(frames) == ["nvdec" if decoder_gpu else "cpu"]


def test_recordings_and_kept_frames_stay_on_the_cpu(pictures, decoder_gpu, tmp_path):
    recording = Path(write(tmp_path / "a.mkv")).read_bytes()
    with serving(lambda _: recording) as url, closing(WebServer([recording])) as unsized:
        for source in (f"{url}/a.mkv", unsized.url):
            assert [number_in(frame.pixels) for frame in read(source, gpu=decoder_gpu)] == list(range(30))
    assert decoders(watch(pictures, decoder_gpu, count=24, keep_frames=True)) == ["cpu"]


@pytest.mark.gpu
def test_cameras_that_nvdec_cannot_take_go_to_the_cpu_with_one_warning(gpu, tmp_path, every_frame, caplog):
    pictures = camera_pictures(tmp_path, pixels="yuv444p")
    with ExitStack() as stack:
        cameras = [stack.enter_context(closing(Camera(pictures, range(36)))) for _ in range(2)]
        results = until_lost(read(*(camera.url for camera in cameras), gpu=gpu), times=2)
    for camera in cameras:
        frames, _ = split(result for result in results if result.source == camera.name)
        assert shown(frames, gpu) == list(range(36))
    assert caplog.text.count(FALLBACK) == caplog.text.count("yuv444p") == 1


@pytest.mark.gpu
def test_a_change_of_size_loses_no_frame(gpu, pictures, tmp_path, every_frame, short_stays, caplog):
    images = [numbered(index, 480, 272) for index in range(72, 108)]
    larger = rtsp.pictures_in(write(tmp_path / "a.h264", images, rate=50, options={"tune": "zerolatency", "bf": "0"}))
    frames = watch([*pictures[:72], *larger], gpu, count=108)
    assert shown(frames, gpu) == list(range(108))
    assert decoders(frames) == ["nvdec", "cpu", "nvdec"]
    assert frames[-1].pixels.upright_size == (480, 272)
    assert all(later.time - frame.time == pytest.approx(0.02) for frame, later in pairwise(frames))
    assert caplog.text.count(FALLBACK) == 1


@pytest.mark.gpu
def test_a_camera_is_on_the_cpu_only_while_the_gpu_is_full(
    gpu, pictures, every_frame, short_stays, monkeypatch, caplog
):
    monkeypatch.setattr("pipeline.video.switching.RESERVED_BYTES", 1 << 60)
    frames = []
    with closing(Camera(pictures, range(96))) as camera, closing(read(camera.url, gpu=gpu)) as stream:
        while len(frames) < 96:
            frames.append(next(stream))
            if len(frames) == 40:
                monkeypatch.setattr("pipeline.video.switching.RESERVED_BYTES", 0)
    assert shown(frames, gpu) == list(range(96))
    assert decoders(frames) == ["cpu", "nvdec"]
    assert caplog.text.count(FALLBACK) == caplog.text.count("too little free memory") == 1


@pytest.mark.gpu
def test_reconnecting_frees_the_decoder(gpu, pictures, monkeypatch):
    from pipeline.video import nvdec

    made = []
    make = nvdec.Decoder.__init__

    def make_and_note(decoder, *arguments):
        assert not any(hasattr(earlier, "_decoder") for earlier in made)
        make(decoder, *arguments)
        made.append(decoder)

    monkeypatch.setattr(nvdec.Decoder, "__init__", make_and_note)
    with closing(Camera(pictures, *[range(12)] * 4)) as camera:
        until_lost(read(camera.url, gpu=gpu), times=4)
    assert len(made) == 4
