"""Cameras and web servers on loopback."""

import re
import socket
import struct
import threading
import time
from contextlib import suppress

import av

from tests.video.clips import write

SDP = b"v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"


def camera_pictures(folder, **settings):
    """250 numbered frames at 50 fps, each as a list of H.264 units."""
    path = write(folder / "a.h264", 250, rate=50, options={"tune": "zerolatency", "bf": "0"}, **settings)
    with av.open(path) as source:
        return [re.split(b"\0?\0\0\x01", bytes(packet))[1:] for packet in source.demux() if packet.size]


class Camera:
    """An RTSP server on loopback. Each visit gets one range of frames, and the line is then cut or goes silent."""

    def __init__(self, pictures, *visits, silent=False):
        self.pictures = pictures
        self.silent = silent
        self.sent = -1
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


class WebServer:
    """Answers without a Content-Length. Each visit gets a list of pieces, `pause` seconds apart; the last repeats."""

    def __init__(self, *visits, chunked=True, pause=0.0):
        self.visits = visits
        self.chunked = chunked
        self.pause = pause
        self.requests = 0
        self.done = threading.Event()
        self.server = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.server.getsockname()[1]}/video"
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with suppress(OSError):
            while True:
                line = self.server.accept()[0]
                pieces = self.visits[min(self.requests, len(self.visits) - 1)]
                self.requests += 1
                threading.Thread(target=self.answer, args=(line, pieces), daemon=True).start()

    def answer(self, line, pieces):
        with suppress(OSError), line:
            line.recv(1 << 16)
            line.sendall(b"HTTP/1.1 200 OK\r\n" + b"Transfer-Encoding: chunked\r\n" * self.chunked + b"\r\n")
            start = time.monotonic()
            for index, piece in enumerate([*pieces, b""]):
                line.sendall(b"%x\r\n%s\r\n" % (len(piece), piece) if self.chunked else piece)
                if self.done.wait(max(0, start + (index + 1) * self.pause - time.monotonic())):
                    return

    def close(self):
        self.done.set()
        self.server.shutdown(socket.SHUT_RDWR)
        self.server.close()
