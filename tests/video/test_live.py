import socket
import threading
import time
from contextlib import ExitStack, closing
from itertools import count, islice, pairwise
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import pytest

from pipeline import Detector
from pipeline.errors import ImageError, PipelineError
from pipeline.results import Failure
from pipeline.video import CameraLost, download, live, opening
from pipeline.video.container import Video
from tests.support import DEMO, cli
from tests.video.clips import cut, number_in, numbered, read, split, until_lost, write
from tests.video.servers import Camera, WebServer, camera_pictures, serving

ENDLESS = [*range(250)] * 100  # a visit that outlasts a test on the slowest machine


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return camera_pictures(tmp_path_factory.mktemp("live"))


def test_a_stream_that_drops_comes_back_with_one_record_for_each_outage(pictures, monkeypatch, caplog):
    monkeypatch.setattr(live, "LONGEST_PAUSE", 0.1)
    with closing(Camera(pictures, range(84), *[()] * 5, range(120, 204))) as camera:
        results = until_lost(read(camera.url), times=2)
    frames = [result for result in results if not isinstance(result, Failure)]
    shown = [number_in(frame.pixels) for frame in frames]
    assert shown == sorted(set(shown))
    assert {83, 203} <= set(shown)
    assert [frame.number for frame in frames] == [n if n < 84 else n - 36 for n in shown]
    assert all(a.time < b.time for a, b in pairwise(frames))
    assert all(frame.time == pytest.approx(frame.number / 50) for frame in frames if frame.number < 84)
    lost = results[shown.index(83) + 1]
    assert len(results) == len(frames) + 2
    assert lost.events == [{"event": "lost", "time": 83 / 50}]
    assert "reconnecting" in lost.error
    assert {result.source for result in results} == {camera.name}
    assert f"lost {camera.name}" in caplog.text
    assert "hunter2" not in caplog.text + lost.error


def test_a_camera_is_retried_however_long_it_is_away(pictures, monkeypatch):
    days = count(step=86_400)
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: next(days)))
    with closing(Camera(pictures, range(24), (), (), range(24, 48))) as camera:
        *_, last, _ = until_lost(read(camera.url), times=2)
    assert number_in(last.pixels) == 47


def test_a_slow_detector_misses_no_outage_and_is_told_of_each_return(pictures, exported):
    with (
        Detector(exported(DEMO)) as detector,
        closing(Camera(pictures, range(24), range(24, 48), range(48, 72))) as camera,
        closing(detector.stream(camera.url)) as stream,
    ):
        events = []
        while len(events) < 5:
            result = next(stream)
            assert bool(result.error) == isinstance(result, CameraLost)
            events += result.events or []
            time.sleep(0.7)
    assert [event["event"] for event in events] == ["lost", "back", "lost", "back", "lost"]
    assert events[1]["seconds"] == pytest.approx(events[1]["time"] - events[0]["time"])


def test_closing_the_detector_ends_a_stream_whose_cameras_are_all_away(pictures, exported):
    with Detector(exported(DEMO)) as detector, closing(Camera(pictures, range(24))) as camera:
        stream = detector.stream(camera.url)
        next(result for result in stream if isinstance(result, CameraLost))
        threading.Timer(0.1, detector.close).start()
        with pytest.raises(PipelineError, match="is closed"):
            next(stream)


def test_a_camera_that_is_named_twice_is_read_once(tmp_path):
    with closing(
        WebServer(*[in_pieces(write(tmp_path / "a.mp4", 5, container={"movflags": "faststart"}))] * 2)
    ) as server:
        assert [frame.number for frame in read(server.url, server.url)] == [0, 1, 2, 3, 4]


def test_cameras_take_turns_when_they_do_not_fit_in_a_batch(pictures):
    with ExitStack() as stack:
        cameras = [stack.enter_context(closing(Camera(pictures, ENDLESS))) for _ in range(5)]
        feed = stack.enter_context(closing(live.Cameras([camera.url for camera in cameras], 1, False)))
        batches = feed.batches(2)
        sources = []
        for _ in range(10):
            while not all(camera.pending for camera in feed._cameras):
                time.sleep(0.005)
            sources += [frame.source for frame in next(batches)]
    assert sources == [camera.name for camera in cameras] * 4


def test_a_camera_that_hangs_or_never_answers_holds_up_no_other(pictures, monkeypatch):
    monkeypatch.setattr(opening, "OPEN_TIMEOUT", 60)
    monkeypatch.setattr(opening, "READ_TIMEOUT", 60)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        closing(Camera(pictures, range(84), silent=True)) as hanging,
        closing(Camera(pictures, range(150))) as good,
    ):
        results = until_lost(read(f"rtsp://127.0.0.1:{mute.getsockname()[1]}/", hanging.url, good.url))
    assert [result.source for result in results if isinstance(result, Failure)] == [good.name]
    assert number_in(results[-2].pixels) == 149


def test_a_slow_detector_gets_the_newest_frame(pictures, monkeypatch):
    monkeypatch.setattr(live, "CLOSE_TIMEOUT", 60)
    with closing(Camera(pictures, ENDLESS)) as camera, closing(live.Cameras([camera.url], 2, False)) as feed:
        (reader,) = feed._cameras
        batches = feed.batches(4)
        (first,) = next(batches)
        while reader._frame_count <= first.number + 51:
            time.sleep(0.01)
        (second,) = next(batches)
    assert second.number >= first.number + 50
    assert second.number % 2 == 0
    assert second.number % 250 == number_in(second.pixels)
    assert not reader.thread.is_alive()


def test_streams_interleave_and_a_bad_one_does_not_stop_the_others(pictures):
    with (
        closing(Camera(pictures, ENDLESS)) as one,
        closing(Camera(pictures, ENDLESS)) as two,
        closing(Camera(pictures, range(250))) as locked,
        closing(read(one.url, locked.url.replace("hunter2", "wrong"), two.url, batch=1)) as stream,
    ):
        results = list(islice(stream, 80))
    (failure,) = [result for result in results if isinstance(result, Failure)]
    assert failure.source == locked.name
    assert "401" in failure.error
    assert "wrong" not in failure.error
    assert {result.source for result in results[-20:]} == {one.name, two.name}


@pytest.mark.parametrize(("many", "cause"), [(2, "no answer in time"), (1, "timed out")])
def test_a_silent_stream_times_out(pictures, monkeypatch, many, cause):
    monkeypatch.setattr(live, "MANY_CAMERAS", many)
    monkeypatch.setattr(opening, "_HAS_COSTLY_TIMEOUT", True)
    monkeypatch.setattr(opening, "READ_TIMEOUT", 0.5)
    with closing(Camera(pictures, range(84), silent=True)) as camera:
        frames, error = split(until_lost(read(camera.url)))
    assert frames
    assert cause in error


def test_one_of_many_cameras_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(live, "MANY_CAMERAS", 1)
    monkeypatch.setattr(opening, "_HAS_COSTLY_TIMEOUT", True)
    monkeypatch.setattr(opening, "READ_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        (failure,) = read(f"rtsp://127.0.0.1:{mute.getsockname()[1]}/")
    assert "cannot open the video" in failure.error


def test_a_recording_on_a_web_server_loses_no_frame(tmp_path):
    recording = Path(write(tmp_path / "a.mkv")).read_bytes()
    with serving(lambda _: recording) as url:
        assert read_slowly(f"{url}/a.mkv", 0.01) == (list(range(30)), None)


def test_a_healthy_stream_prints_no_warning(exported, tmp_path):
    recording = Path(write(tmp_path / "a.mkv", 5)).read_bytes()
    with serving(lambda _: recording) as url:
        done = cli("detect", "-q", f"{url}/a.mkv", "--model", exported(DEMO), "--draw", tmp_path / "drawn")
    assert (done.returncode, done.stdout.count("\n"), done.stderr) == (0, 5, "")


def test_a_live_playlist_gives_each_frame_once_however_long_its_segments_take(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "READ_TIMEOUT", 0.1)
    monkeypatch.setattr(live, "PLAYLIST_PATIENCE", 10_000)
    write(tmp_path / "a.m3u8", 96, rate=12, options={"bf": "0"}, container={"hls_time": "2", "hls_list_size": "0"})
    shown = []

    def answer(path):
        """Of four segments, the last two appear once a frame has been seen."""
        if path != "/live.m3u8":
            time.sleep(0.3 if path == "/a2.ts" else 0)
            return (tmp_path / path[1:]).read_bytes()
        segments = [f"#EXTINF:0.2,\na{number}.ts\n" for number in range(4 if shown else 2)]
        return "".join(["#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n", *segments]).encode()

    with serving(answer) as url, closing(read(f"{url}/live.m3u8")) as frames:
        while not shown or shown[-1] < 80:
            frame = next(frames)
            assert not isinstance(frame, Failure)
            shown.append(number_in(frame.pixels))
            time.sleep(0.01)
    assert shown == list(range(24, 81))


def test_a_placeholder_during_an_outage_does_not_end_a_camera(tmp_path):
    def part(number):
        picture = cv2.imencode(".jpg", numbered(number))[1].tobytes()
        return b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(picture), picture)

    placeholder = in_pieces(write(tmp_path / "a.mp4", 3, container={"movflags": "faststart"}))
    with closing(WebServer([part(10), part(11)], placeholder, [part(20), part(21)])) as server:
        *_, last, _ = until_lost(read(server.url), times=3)
    assert number_in(last.pixels) == 21


def test_a_glitch_is_not_given_as_the_cause_of_a_later_outage(pictures):
    glitched = [*pictures[:5], [unit[:9] + bytes(20) + unit[9:] for unit in pictures[5]], *pictures[6:]]
    with closing(Camera(glitched, range(24))) as camera:
        assert until_lost(read(camera.url))[-1].error == "lost (the stream ended); reconnecting"


def test_a_protocol_that_pyav_lacks_is_named_as_the_cause(monkeypatch):
    def fail(*_, **__):
        raise av.error.ProtocolNotFoundError(0, "Protocol not found")

    monkeypatch.setattr(av, "open", fail)
    (failure,) = read("srt://127.0.0.1:9000")
    assert "this PyAV lacks the protocol" in failure.error


def test_a_missing_webcam_is_a_failure():
    assert list(read("9999")) == [Failure("9999", "cannot open the video: No such file or directory")]


def test_an_error_does_not_carry_the_url(pictures):
    with closing(Camera(pictures, range(1))) as camera, pytest.raises(ImageError, match="401") as caught:
        Video(camera.url.replace("hunter2", "wrong"))
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)


def read_slowly(url, pause):
    """The numbers in the frames' pictures, and the error that follows them."""
    results = []
    for result in islice(read(url), 1000):
        time.sleep(pause)
        results.append(result)
    frames, error = split(results)
    return [number_in(frame.pixels) for frame in frames], error


def in_pieces(path):
    data = Path(path).read_bytes()
    return [data[at : at + 4096] for at in range(0, len(data), 4096)]


def frame_by_frame(path, first=0, length=200):
    """A transport stream of 50 fps, as a piece for each frame."""
    images = [numbered(first + index, 64, 48) for index in range(length)]
    data = Path(write(path, images, rate=50, options={"bf": "0"})).read_bytes()
    with av.open(str(path)) as source:
        starts = [packet.pos for packet in source.demux() if packet.size]
    return [data[start:end] for start, end in pairwise([0, *starts[1:], len(data)])]


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize(
    ("name", "container"),
    [
        ("a.ts", {}),
        ("a.h264", {}),
        ("a.mkv", {}),
        ("a.mkv", {"live": "1"}),
        ("a.flv", {"flvflags": "no_duration_filesize"}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_recording_without_a_length_is_read_once_and_whole(tmp_path, name, container, chunked):
    with closing(WebServer(in_pieces(write(tmp_path / name, 60, container=container)), chunked=chunked)) as server:
        assert read_slowly(server.url, 0.003) == (list(range(60)), None)
        assert server.requests == 1


def test_a_recording_larger_than_the_buffer_loses_no_frame(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.video.packet_queue.MAX_BYTES", 1000)
    monkeypatch.setattr(download, "MAX_LAG", 0)
    with closing(WebServer(frame_by_frame(tmp_path / "a.ts"))) as server:
        assert read_slowly(server.url, 0.02) == (list(range(200)), None)
        assert server.requests == 1


@pytest.mark.parametrize("name", ["a.ts", "a.mkv"])
def test_a_download_that_breaks_off_is_reported(tmp_path, name):
    with closing(WebServer(in_pieces(cut(write(tmp_path / name, 90), 24)))) as server:
        shown, error = read_slowly(server.url, 0)
    assert shown == list(range(len(shown)))
    assert len(shown) > 20
    assert "cut short" in error


def test_a_recording_served_as_fast_as_it_plays_is_not_replayed(tmp_path):
    with closing(WebServer(frame_by_frame(tmp_path / "a.ts"), pause=0.02)) as server:
        assert read_slowly(server.url, 0.025) == (list(range(200)), None)


def test_a_live_stream_from_a_web_server_is_reconnected_and_outruns_a_slow_detector(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(download, "MAX_LAG", 0.5)
    visits = [frame_by_frame(tmp_path / "a.ts", 0, 220), frame_by_frame(tmp_path / "b.ts", 220, 30)]
    shown = []
    losses = 0
    with closing(WebServer(*visits, pause=0.02)) as server, closing(read(server.url)) as frames:
        while not shown or shown[-1] < 220:
            frame = next(frames)
            if isinstance(frame, CameraLost):
                losses += 1
            else:
                shown.append(number_in(frame.pixels))
            time.sleep(0.1)
    assert shown == sorted(set(shown))
    assert len(shown) < 150
    assert losses == 1
    assert "dropping frames" in caplog.text


def test_urls_that_differ_in_a_hidden_parameter_are_two_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with closing(WebServer(in_pieces(write(tmp_path / "a.ts", 5)))) as server:
        names = [frame.source for frame in read(server.url + "?id=secret1", server.url + "?id=secret2")]
    assert [names.count(name) for name in set(names)] == [5, 5]
    assert "secret" not in str(names)
