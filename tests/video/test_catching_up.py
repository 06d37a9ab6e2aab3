"""A live stream whose decoder cannot keep up skips to a later keyframe, instead of falling ever further behind."""

import threading
import time
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import pytest

from pipeline.video import catching_up, download, live
from pipeline.video.catching_up import recent_packets
from tests.video.clips import number_in, read, split, until_lost
from tests.video.servers import Camera, WebServer, camera_pictures
from tests.video.test_live import frame_by_frame
from tests.video.test_live_decoders import shown

KEYFRAME_INTERVAL = 12  # of the test clips
TIMELINE = SimpleNamespace(tick=0.01, interval=0.01)


@pytest.fixture
def slow_decoder(monkeypatch):
    """Takes four times as long as a camera of 50 fps allows. No frame that it has decoded is dropped."""
    offer = live._Camera._offer

    def offer_slowly(camera, frame):
        time.sleep(0.08)
        camera._wait_until_taken()
        offer(camera, frame)

    monkeypatch.setattr(live._Camera, "_offer", offer_slowly)


def assert_skips_to_keyframes(numbers, count):
    landings = [later for earlier, later in pairwise(numbers) if later != earlier + 1]
    assert landings and all(number % KEYFRAME_INTERVAL == 0 for number in landings)
    assert numbers[-1] == count - 1
    assert len(numbers) < count / 2


def test_a_camera_skips_to_keyframes_and_its_frames_keep_their_numbers(tmp_path, decoder_gpu, slow_decoder):
    with closing(Camera(camera_pictures(tmp_path), range(250))) as camera:
        frames, _ = split(until_lost(read(camera.url, gpu=decoder_gpu)))
    numbers = shown(frames, decoder_gpu)
    assert_skips_to_keyframes(numbers, 250)
    assert [frame.number for frame in frames] == numbers
    assert [frame.time for frame in frames] == pytest.approx([number / 50 for number in numbers])


def test_so_does_a_live_stream_from_a_web_server(tmp_path, slow_decoder, monkeypatch):
    monkeypatch.setattr(download, "MAX_LAG", 0.5)
    with closing(WebServer(frame_by_frame(tmp_path / "a.ts", 0, 250), pause=0.02)) as server:
        frames, _ = split(read(server.url))
    assert_skips_to_keyframes([number_in(frame.pixels) for frame in frames], 250)


def packet(pts, is_keyframe=True):
    return SimpleNamespace(pts=pts, is_keyframe=is_keyframe, size=1)


@pytest.fixture
def clock(monkeypatch):
    """Stands still until a test sets `clock.now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(catching_up, "time", clock)
    return clock


def taken_promptly(camera):
    """The timestamps that reach a decoder which is done with each packet before the camera sends the next."""
    asked_for = threading.Semaphore(1)

    def one_at_a_time():
        while asked_for.acquire() and (sent := next(camera, None)):
            yield sent

    taken = []
    for found in recent_packets(one_at_a_time(), TIMELINE, pytest.fail):
        taken.append(found.pts)
        asked_for.release()
    return taken


def test_a_camera_whose_clock_is_slow_loses_nothing(clock):
    def camera():
        for pts in range(300):
            clock.now += 0.05
            yield packet(pts)

    assert taken_promptly(camera()) == list(range(300))


def test_a_backlog_without_a_keyframe_is_kept(clock):
    taken = []
    for found in recent_packets((packet(pts, pts == 0) for pts in range(500)), TIMELINE, pytest.fail):
        taken.append(found.pts)
        clock.now += 1
    assert taken == list(range(500))


def test_a_thread_reads_ahead_only_while_the_stream_is_late(clock):
    read_ahead = []

    def camera():
        for pts in range(400):
            clock.now = max(pts / 100, 3 if pts >= 100 else 0)  # the network stalls for two seconds
            if threading.current_thread() is not threading.main_thread():
                read_ahead.append(pts)
            yield packet(pts)

    assert taken_promptly(camera()) == list(range(400))
    assert read_ahead[0] == 101 and 270 < read_ahead[-1] < 280
