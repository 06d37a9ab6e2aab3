import re
import socket
import struct
import threading
import time
from contextlib import closing, suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import islice, pairwise

import av
import pytest

from pipeline.results import Failure
from pipeline.video import container, live
from tests.video.clips import number_in, read, split, write

SDP = b"v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """250 numbered frames at 50 fps, each as a list of H.264 units."""
    path = write(tmp_path_factory.mktemp("live") / "a.h264", 250, rate=50, options={"tune": "zerolatency", "bf": "0"})
    with av.open(path) as source:
        return [re.split(b"\0?\0\0\x01", bytes(packet))[1:] for packet in source.demux() if packet.size]


class Camera:
    """An RTSP server on loopback. Each visit gets one range of frames, and the line is then cut or goes silent."""

    def __init__(self, pictures, *visits, silent=False):
        self.pictures, self.silent, self.sent = pictures, silent, -1
        self.done = threading.Event()
        self.server = socket.create_server(("127.0.0.1", 0))
        self.name = f"rtsp://127.0.0.1:{self.server.getsockname()[1]}/camera"
        self.url = self.name.replace("//", "//admin:hunter2@")
        threading.Thread(target=self.serve, args=(visits,), daemon=True).start()

    def serve(self, visits):
        with self.server:
            for visit in visits:
                with suppress(OSError), self.server.accept()[0] as line:
                    if visit:  # an empty visit is a camera that is still starting up
                        self.greet(line)
                        self.play(line, visit)
                        self.done.wait(30 if self.silent else 0)

    def greet(self, line):
        with line.makefile("rb") as requests:
            while request := b"".join(iter(lambda: requests.readline().lstrip(b"\r\n"), b"")):
                status, extra, body = b"200 OK", b"Session: 1\r\n", b""
                if b"Basic YWRtaW46aHVudGVyMg==" not in request:
                    status, extra = b"401 Unauthorized", b'WWW-Authenticate: Basic realm="test"\r\n'
                elif request.startswith(b"DESCRIBE"):
                    extra, body = b"Content-Length: %d\r\n" % len(SDP), SDP
                elif request.startswith(b"SETUP"):
                    extra += b"Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                line.sendall(b"RTSP/1.0 %s\r\n%s%s\r\n%s" % (status, re.search(rb"CSeq.*\n", request)[0], extra, body))
                if request.startswith(b"PLAY"):
                    return

    def play(self, line, visit):
        sequence = 0
        for index in visit:
            for unit in self.pictures[index]:
                sequence += 1
                last = unit is self.pictures[index][-1]
                packet = struct.pack(">BBHII", 0x80, 96 | last << 7, sequence, 1800 * (index - visit[0] + 1), 1) + unit
                line.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            self.sent = index
            if self.done.wait(0.02):
                return

    def close(self):
        self.done.set()


def test_a_stream_that_drops_comes_back_and_one_that_stays_away_fails(pictures, monkeypatch, caplog):
    monkeypatch.setattr(live, "PATIENCE", 3.0)
    with closing(Camera(pictures, range(84), (), (), range(120, 204))) as camera:
        frames, error = split(read(camera.url))
    shown = [number_in(frame.pixels) for frame in frames]
    assert shown == sorted(set(shown))
    assert {83, 203} <= set(shown)
    assert [frame.number for frame in frames] == [n if n < 84 else n - 36 for n in shown]
    assert all(a.time < b.time for a, b in pairwise(frames))
    assert all(frame.time == pytest.approx(frame.number / 50) for frame in frames if frame.number < 84)
    assert "not back within 3 s" in error
    assert {frame.source for frame in frames} == {camera.name}
    assert f"lost {camera.name}" in caplog.text
    assert "hunter2" not in caplog.text + error


def test_a_slow_detector_gets_the_newest_frame(pictures):
    with closing(Camera(pictures, range(250))) as camera, closing(read(camera.url, stride=2)) as results:
        first = next(results)
        while camera.sent < first.number + 100:
            time.sleep(0.01)
        second = next(results)
        assert second.number == number_in(second.pixels) > first.number + 50
        assert second.number % 2 == 0
    assert not any(thread.name == "pipeline-video" for thread in threading.enumerate())


def test_streams_interleave_and_a_bad_one_does_not_stop_the_others(pictures):
    with (
        closing(Camera(pictures, range(250))) as one,
        closing(Camera(pictures, range(250))) as two,
        closing(Camera(pictures, range(250))) as locked,
        closing(read(one.url, locked.url.replace("hunter2", "wrong"), two.url, batch=1)) as stream,
    ):
        results = list(islice(stream, 80))
    (failure,) = [result for result in results if isinstance(result, Failure)]
    assert failure.source == locked.name
    assert "401" in failure.error
    assert "wrong" not in failure.error
    assert {result.source for result in results[-20:]} == {one.name, two.name}


def test_a_silent_stream_times_out(pictures, monkeypatch):
    monkeypatch.setattr(container, "READ_TIMEOUT", 0.5)
    monkeypatch.setattr(live, "PATIENCE", 0.0)
    with closing(Camera(pictures, range(84), silent=True)) as camera:
        frames, error = split(read(camera.url))
    assert frames
    assert "no answer in time" in error


def test_a_recording_on_a_web_server_loses_no_frame(tmp_path):
    write(tmp_path / "a.mkv")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shown = []
        for frame in read(f"http://127.0.0.1:{server.server_port}/a.mkv"):
            time.sleep(0.01)
            shown.append(number_in(frame.pixels))
        server.shutdown()
    assert shown == list(range(30))


def test_a_missing_webcam_is_a_failure():
    assert list(read("9999")) == [Failure("9999", "cannot open the video: No such file or directory")]
