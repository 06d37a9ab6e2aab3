"""Cameras and web servers on loopback."""

import base64
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from scripts.benchmarks import rtsp
from tests.video.clips import write

LOGIN = base64.b64encode(b"admin:hunter2")


def camera_pictures(folder, **settings):
    """250 numbered frames at 50 fps, each as a list of H.264 units."""
    path = write(folder / "a.h264", 250, rate=50, options={"tune": "zerolatency", "bf": "0"}, **settings)
    return rtsp.pictures_in(path)


class Camera:
    """An RTSP server on loopback. Each visit gets one range of frames, and the line is then cut or goes silent.

    `headers` are H.264 units that it sends while connecting.
    """

    def __init__(self, pictures, *visits, silent=False, headers=()):
        self.headers = headers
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
                line.sendall(rtsp.answer(request, LOGIN, self.headers))
                if request.startswith(b"PLAY"):
                    return

    def play(self, line, visit):
        packetizer = rtsp.Packetizer(fps=50)
        for index in visit:
            line.sendall(packetizer.pack(self.pictures[index]))
            self.sent = index
            if self.done.wait(0.02):
                return

    def close(self):
        self.done.set()


class BareServer:
    """Sends bytes over plain TCP to its first visitor, and hangs up."""

    def __init__(self, data):
        self.server = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self.server.getsockname()[1]}"
        threading.Thread(target=self.serve, args=(data,), daemon=True).start()

    def serve(self, data):
        with suppress(OSError), self.server, self.server.accept()[0] as line:
            line.sendall(data)

    def close(self):
        self.server.close()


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


@contextmanager
def serving(answer):
    """Yields the URL of a web server that answers with the bytes of `answer(path)`, and gives their length."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = answer(self.path)
            with suppress(OSError):
                self.wfile.write(
                    b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body
                )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
