import errno
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from signal import SIGHUP, SIGKILL, SIGTERM, default_int_handler, pthread_kill
from signal import signal as set_handler

import av
import numpy as np
import pytest

from pipeline.outputs.drawing import video as drawing
from pipeline.outputs.drawing.files import Drawings
from pipeline.outputs.drawing.video import VideoDrawer
from pipeline.results import Detections, Failure
from tests.support import DEMO, started
from tests.video.clips import NTSC, animation, awkward, cut, number_in, numbered, read, resized, write
from tests.video.servers import Camera, camera_pictures

NOTHING = (np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))


def fill(drawer, source, stride=1, found=NOTHING):
    for frame in read(source, stride=stride, keep_frames=True):
        if not isinstance(frame, Failure):
            height, width = frame.image.shape[:2]
            where = {
                "frame": frame.number,
                "time": frame.time,
                "image": frame.image,
                "pixel_aspect": frame.pixel_aspect,
            }
            drawer.add(Detections(*found, ("thing",), width, height, frame.source, **where))
    return drawer


def draw(source, target, stride=1, found=NOTHING):
    """The written video's stream facts, frame times and pictures, as FFmpeg reads them."""
    fill(VideoDrawer(target, stride), source, stride, found).close()
    with av.open(str(target)) as video:
        stream = video.streams.video[0]
        frames = list(video.decode(stream))
        facts = {
            "seconds": float(stream.duration * stream.time_base),
            "rate": stream.average_rate,
            "format": (stream.codec_context.name, frames[0].format.name, frames[0].colorspace, frames[0].color_range),
            "rotation": frames[0].rotation,
            "pixel_aspect": stream.sample_aspect_ratio or 1,
        }
        return facts, [frame.time for frame in frames], [frame.to_ndarray(format="bgr24") for frame in frames]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return awkward(tmp_path_factory.mktemp("clips"))


def test_29_97_frames_a_second_stay_exact(clips, tmp_path):
    facts, _, _ = draw(clips["a.mp4"][0], tmp_path / "out.mp4")
    assert facts == {
        "seconds": 1.001,
        "rate": NTSC,
        "format": ("h264", "yuv420p", 1, 1),
        "rotation": 0,
        "pixel_aspect": 1,
    }


@pytest.mark.parametrize("stride", [1, 7, 100])
@pytest.mark.parametrize(
    ("name", "seconds"),
    [("a.mp4", 1.001), ("a.mkv", 1.001), ("a.avi", 1.001), ("edit list", 1), ("joined", 2.002), ("late start", None)],
)
def test_times_and_length_are_kept(clips, tmp_path, name, seconds, stride):
    source, numbers, times = clips[name]
    facts, shown_at, pictures = draw(source, tmp_path / "out.mp4", stride)
    assert [number_in(picture) for picture in pictures] == list(numbers)[::stride]
    assert shown_at == pytest.approx(times[::stride], abs=1e-3)
    assert facts["seconds"] == pytest.approx(seconds or times[-1] + 1 / NTSC, abs=2e-3)


def test_a_phone_video_is_written_upright_in_its_colours(tmp_path):
    image = np.full((64, 96, 3), (40, 220, 40), np.uint8)
    image[:, 48:] = (40, 40, 220)
    facts, _, (picture,) = draw(write(tmp_path / "a.mp4", [image], turn=(-90, False)), tmp_path / "out.mp4")
    assert (facts["rotation"], picture.shape) == (0, (96, 64, 3))
    assert abs(picture[24::48, 32].astype(int) - [(40, 220, 40), (40, 40, 220)]).max() <= 6


def test_boxes_are_drawn(tmp_path):
    source = write(tmp_path / "a.mp4", [np.zeros((240, 320, 3), np.uint8)])
    box = (np.float32([[100, 100, 200, 200]]), np.float32([0.9]), np.int32([0]))
    _, _, (picture,) = draw(source, tmp_path / "out.mp4", found=box)
    assert picture[197:203, 150].max() > 80 > picture[220:].max()


def test_odd_and_changing_sizes(tmp_path):
    odd = write(tmp_path / "odd.mp4", [numbered(5, 161, 121)], pixels="yuv444p")
    assert [(p.shape, number_in(p)) for p in draw(odd, tmp_path / "out.mp4")[2]] == [((122, 162, 3), 5)]
    assert [p.shape for p in draw(resized(tmp_path), tmp_path / "out.mp4")[2]] == [(240, 320, 3)] * 24


def test_a_truncated_video_is_as_long_as_its_good_frames(tmp_path):
    facts, times, _ = draw(cut(write(tmp_path / "a.mkv", rate=25)), tmp_path / "out.mp4")
    assert facts["seconds"] == pytest.approx(len(times) / 25)


def test_the_file_appears_whole_or_not_at_all(clips, tmp_path):
    target = tmp_path / "out.mp4"
    target.write_bytes(b"earlier")
    drawer = fill(VideoDrawer(target), clips["joined"][0])
    assert target.read_bytes() == b"earlier"
    drawer.discard()
    VideoDrawer(Path(tmp_path, "no frames.mp4")).close()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("before", [7, 8, 9, 27, 28])
def test_a_pause_among_b_frames_does_not_lengthen_the_drawing(tmp_path, before):
    times = [number / 25 + 60 * (number >= before) for number in range(30)]
    facts, shown_at, _ = draw(write(tmp_path / "a.mp4", rate=25, times=times), tmp_path / "out.mp4")
    assert shown_at == pytest.approx(times)
    assert facts["seconds"] == pytest.approx(61.2)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("name", "gap"), [("a.mkv", 7200), ("a.ts", 7200), ("a.mp4", 7200), ("a.mkv", 3 * 86400)])
def test_a_long_gap_between_frames_is_kept(tmp_path, name, gap, stride):
    times = [0, 0.04, 0.08, gap, gap + 0.04, gap + 0.08]
    source = write(tmp_path / name, 6, rate=25, times=times, options={"bf": "0"})
    _, shown_at, pictures = draw(source, tmp_path / "out.mp4", stride)
    assert [number_in(picture) for picture in pictures] == list(range(0, 6, stride))
    assert shown_at == pytest.approx(times[::stride], abs=1e-3)


def test_a_gap_longer_than_mp4_can_hold_is_shortened(tmp_path):
    source = write(tmp_path / "a.mkv", 3, rate=25, times=[0, 0.04, 400 * 86400], options={"bf": "0"})
    _, shown_at, pictures = draw(source, tmp_path / "out.mp4")
    assert [number_in(picture) for picture in pictures] == [0, 1, 2]
    assert shown_at[2] == pytest.approx(2**31 / 1000, abs=1)


@pytest.mark.parametrize(("degrees", "upright"), [(0, Fraction(64, 45)), (90, Fraction(45, 64))])
def test_the_pixel_aspect_is_kept(tmp_path, degrees, upright):
    source = write(tmp_path / "a.mp4", [numbered(0, 96, 96)], pixel_aspect=Fraction(64, 45), turn=(degrees, False))
    assert draw(source, tmp_path / "out.mp4")[0]["pixel_aspect"] == upright


@pytest.mark.parametrize(("name", "step"), [("a.gif", 0.04), ("a.tif", 1)])
def test_an_animation_is_drawn_as_a_video(tmp_path, name, step):
    facts, _, pictures = draw(animation(tmp_path / name, 4), tmp_path / "out.mp4")
    assert [number_in(picture) for picture in pictures] == [0, 1, 2, 3]
    assert facts["seconds"] == pytest.approx(4 * step)


def numbers_in(path):
    with av.open(str(path)) as video:
        return [number_in(frame.to_ndarray(format="bgr24")) for frame in video.decode(video=0)]


def live_result(number):
    where = {"frame": number, "time": number / 25, "image": numbered(number)}
    return Detections(*NOTHING, ("thing",), 320, 240, "rtsp://127.0.0.1/camera", **where)


@pytest.mark.parametrize("count", [0, 10])
def test_a_live_drawing_that_fails_keeps_the_earlier_one_and_its_own_frames(tmp_path, monkeypatch, count):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    target = tmp_path / "out.mp4"
    target.write_bytes(b"earlier")
    drawer = VideoDrawer(target)
    for number in range(count):
        drawer.add(live_result(number))
    monkeypatch.setattr(drawing, "annotate", disk_full)
    with pytest.raises(OSError, match="No space"):
        drawer.add(live_result(count))
    drawer.close()
    assert target.read_bytes() == b"earlier"
    assert [numbers_in(path) for path in tmp_path.iterdir() if path != target] == [list(range(count))] * bool(count)


@pytest.mark.parametrize("interrupted_frame", [0, 5])
def test_a_signal_during_encoding_costs_a_live_drawing_no_frame(tmp_path, monkeypatch, request, interrupted_frame):
    encode = drawing._Encoder.write

    def encode_with_a_signal(encoder, picture, *rest):
        if number_in(picture) == interrupted_frame:
            pthread_kill(threading.main_thread().ident, SIGTERM)
            time.sleep(0.05)
        encode(encoder, picture, *rest)

    previous = set_handler(SIGTERM, default_int_handler)
    request.addfinalizer(lambda: set_handler(SIGTERM, previous))
    monkeypatch.setattr(drawing._Encoder, "write", encode_with_a_signal)
    results = [live_result(number) for number in range(10)]
    drawings = Drawings(tmp_path, {results[0].source: "out.mp4"}, None, 1)
    with pytest.raises(KeyboardInterrupt):
        list(drawings.draw(results))
    # A frame is encoded when the next one comes, which is then drawn too.
    assert numbers_in(tmp_path / "out.mp4") == list(range(interrupted_frame + 2))


@pytest.mark.parametrize("signal", [SIGHUP, SIGTERM, SIGKILL])
def test_a_live_drawing_plays_after_a_signal(tmp_path, exported, signal):
    model = exported(DEMO)
    with closing(Camera(camera_pictures(tmp_path, pixel_aspect=Fraction(2)), *[range(250)] * 9)) as camera:
        words = ["detect", camera.url, "--model", model, "--draw", tmp_path / "drawn"]
        with started(*words) as job:
            records = [job.stdout.readline() for _ in range(60)]
            job.send_signal(signal)
            job.communicate(timeout=60)
    assert all(records)
    (path,) = (tmp_path / "drawn").glob("*.mp4")
    assert ("unfinished" in path.name) == (signal == SIGKILL)
    assert len(numbers_in(path)) >= (30 if signal == SIGKILL else 60)
    with av.open(str(path)) as video:
        assert video.streams.video[0].sample_aspect_ratio == 2


@pytest.mark.parametrize("signals", [(SIGTERM, SIGTERM), (SIGTERM, SIGHUP), (SIGHUP, SIGHUP)])
def test_a_repeated_request_to_stop_does_not_cut_the_clean_up_short(tmp_path, exported, signals):
    """`timeout` signals its child and then its group, and a closed terminal's SIGHUP comes twice."""
    first, repeated = signals
    with closing(Camera(camera_pictures(tmp_path), *[range(250)] * 9)) as camera:
        words = ["detect", camera.url, "--model", exported(DEMO), "--draw", tmp_path / "drawn"]
        with started(*words) as job:
            records = [job.stdout.readline() for _ in range(30)]
            job.send_signal(first)
            for _ in range(50):
                time.sleep(0.001)
                job.send_signal(repeated)
            messages = job.communicate(timeout=60)[1]
    assert all(records)
    assert "Traceback" not in messages
    assert messages.splitlines()[-1] == "interrupted"
    (path,) = (tmp_path / "drawn").glob("*.mp4")
    assert "unfinished" not in path.name
    assert len(numbers_in(path)) >= 30


def test_a_drawing_that_cannot_grow_is_one_message_that_says_where(exported, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    clip = write(tmp_path / "clip.mp4", 400)
    python = [sys.executable, "-B"]  # under the limit it would cache modules cut short
    words = ["-m", "pipeline", "detect", clip, "--model", exported(DEMO), "--draw", tmp_path / "drawn"]
    done = subprocess.run([*python, *words], capture_output=True, text=True, preexec_fn=limit_file_size)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert str(tmp_path / "drawn") in done.stderr and done.stderr.endswith(".mp4: File too large\n")
