"""A load generator for POST /detect on loopback: several processes, each with many connections that stay open."""

import asyncio
import io
import json
import multiprocessing
import random
import re
import resource
import struct
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import uvloop
from PIL import Image

from pipeline.geometry import box_iou

LOOPBACK = "127.0.0.1"
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)

_GRACE_SECONDS = 10  # for the answers that are due at the end
_SURE_SCORE = 0.4  # objects nearer the threshold may come and go with the size of their batch
_SAME_OBJECT_IOU = 0.6


@dataclass(frozen=True)
class Load:
    """What to send. Each connection sends its next request as soon as it has an answer, or else as `rate` says.

    Attributes:
        rate: requests a second, sent whatever the answers are. Without it, clients wait for a second after a 503.
        bad_share: of the requests, which are then bad or huge.
        expected: each photo's record, to check the answers against.
    """

    port: int
    photos: tuple[Path, ...]
    connections: int
    seconds: float
    warm_up_seconds: float = 0.5
    rate: float | None = None
    bad_share: float = 0.0
    multipart: bool = False
    expected: Sequence[dict[str, Any]] = ()


@dataclass
class Tally:
    """What came back. `wrong` and `unanswered` cover the warm-up and the last answers too; the rest does not."""

    statuses: Counter[int] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)  # seconds, for status 200
    wrong: int = 0  # answers with the wrong status, without Retry-After, or with other boxes
    unanswered: int = 0
    not_sent: int = 0  # at a fixed rate, for want of a free connection

    def add(self, other: "Tally") -> None:
        self.statuses += other.statuses
        self.latencies += other.latencies
        self.wrong += other.wrong
        self.unanswered += other.unanswered
        self.not_sent += other.not_sent


class LoadGenerator:
    """Its processes start at once, and serve for one load after another."""

    def __init__(self, processes: int) -> None:
        self.processes = processes
        self._pool = multiprocessing.get_context("spawn").Pool(processes, _allow_many_connections)

    def run(self, load: Load, watch: Callable[[], None] = lambda: None) -> Tally:
        """Send a load, and call `watch` ten times a second meanwhile."""
        count = min(self.processes, load.connections)
        start = time.monotonic() + 0.3 + load.warm_up_seconds  # one clock for all processes
        shares = []
        for number in range(count):
            connections = len(range(number, load.connections, count))
            rate = load.rate and load.rate / count
            shares.append((replace(load, connections=connections, rate=rate), number, start))
        tallies = self._pool.starmap_async(_run_share, shares, chunksize=1)
        while not tallies.ready() and time.monotonic() < start + load.seconds + 2 * _GRACE_SECONDS:
            watch()
            tallies.wait(0.1)
        total = Tally()
        for tally in tallies.get(0):
            total.add(tally)
        return total

    def close(self) -> None:
        self._pool.terminate()


def has_same_objects(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two records are of one image: its size, and a box in each for every sure object of the other."""
    if (one["width"], one["height"]) != (other["width"], other["height"]):
        return False
    return _is_covered(one["detections"], other["detections"]) and _is_covered(other["detections"], one["detections"])


def _is_covered(objects: list[dict[str, Any]], others: list[dict[str, Any]]) -> bool:
    sure = [found["box"] for found in objects if found["score"] >= _SURE_SCORE]
    if not sure or not others:
        return not sure
    overlaps = box_iou(np.array(sure)[:, None], np.array([found["box"] for found in others]))
    return bool((overlaps.max(axis=1) >= _SAME_OBJECT_IOU).all())


class _Request(NamedTuple):
    message: bytes
    status: int  # the right one, unless the server is busy
    photo: int | None = None


def _message(body: bytes, *headers: str, length: int | None = None) -> bytes:
    lines = ["POST /detect HTTP/1.1", f"Host: {LOOPBACK}", f"Content-Length: {length or len(body)}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


@cache
def _good_requests(photos: tuple[Path, ...], multipart: bool) -> list[_Request]:
    requests = []
    for number, photo in enumerate(photos):
        body = photo.read_bytes()
        content_type = "image/jpeg"
        if multipart:
            head = b'--a9f3c1d7\r\nContent-Disposition: form-data; name="file"; filename="photo.jpg"\r\n\r\n'
            body = head + body + b"\r\n--a9f3c1d7--\r\n"
            content_type = "multipart/form-data; boundary=a9f3c1d7"
        requests.append(_Request(_message(body, f"Content-Type: {content_type}"), 200, number))
    return requests


@cache
def _bad_requests(photo: Path) -> list[_Request]:
    """Half a JPEG, no image, a picture of 900 megapixels, and a body of 1 GB, which is announced first as curl does."""
    whole = photo.read_bytes()
    small = io.BytesIO()
    Image.new("RGB", (64, 48)).save(small, "JPEG")
    enormous = small.getvalue().replace(struct.pack(">BHH", 8, 48, 64), struct.pack(">BHH", 8, 30_000, 30_000))
    return [
        _Request(_message(whole[: len(whole) // 2]), 422),
        _Request(_message(b"not an image " * 10_000), 422),
        _Request(_message(enormous), 413),
        _Request(_message(b"", "Expect: 100-continue", length=10**9), 413),
    ]


def _allow_many_connections() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))


def _run_share(load: Load, seed: int, start: float) -> Tally:
    return uvloop.run(_Clients(load, seed, start).run())


class _Clients:
    """One process's share of a load."""

    def __init__(self, load: Load, seed: int, start: float) -> None:
        self._load = load
        self._start = start
        self._end = start + load.seconds
        self._random = random.Random(seed)
        self._good = _good_requests(load.photos, load.multipart)
        self._bad = _bad_requests(load.photos[0])
        self._tally = Tally()
        self._checked: set[tuple[int, bytes]] = set()  # answers that were found right before
        self._open: set[_Connection] = set()
        self._idle: deque[_Connection] = deque()
        self._reconnecting: set[asyncio.Task] = set()

    async def run(self) -> Tally:
        await asyncio.wait_for(
            asyncio.gather(*(self._connect() for _ in range(self._load.connections))), _GRACE_SECONDS
        )
        if self._load.rate:
            await self._send_at_rate(self._load.rate)
        await asyncio.sleep(max(0, self._end - time.monotonic()))
        while self._waiting() and time.monotonic() < self._end + _GRACE_SECONDS:
            await asyncio.sleep(0.01)
        for connection in list(self._open):
            connection.transport.abort()  # which counts its request as unanswered
        await asyncio.sleep(0.01)
        return self._tally

    def on_answer(self, connection: "_Connection", request: _Request, head: bytes, body: bytes) -> None:
        now = time.monotonic()
        status = int(head[9:12])
        if self._start <= now < self._end:
            self._tally.statuses[status] += 1
            if status == 200:
                self._tally.latencies.append(now - connection.sent_at)
        if not self._is_right(request, status, head, body):
            self._tally.wrong += 1

        if b"connection: close" in head:
            connection.transport.close()
        elif status == 503 and not self._load.rate:
            asyncio.get_running_loop().call_later(1, self._on_free, connection)
        else:
            self._on_free(connection)

    def on_closed(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        if connection.request is not None:
            self._tally.unanswered += 1
        if time.monotonic() < self._end:
            task = asyncio.create_task(self._connect())
            self._reconnecting.add(task)
            task.add_done_callback(self._reconnecting.discard)

    def _waiting(self) -> bool:
        return any(connection.request is not None for connection in self._open)

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            _, connection = await loop.create_connection(lambda: _Connection(self), LOOPBACK, self._load.port)
        except OSError:
            self._tally.unanswered += 1
            return
        self._open.add(connection)
        self._on_free(connection)

    def _on_free(self, connection: "_Connection") -> None:
        if self._load.rate:
            self._idle.append(connection)
        elif time.monotonic() < self._end:
            self._send(connection)

    async def _send_at_rate(self, rate: float) -> None:
        begin = time.monotonic()
        done = 0
        while time.monotonic() < self._end:
            due = int((time.monotonic() - begin) * rate)
            for _ in range(due - done):
                if self._idle:
                    self._send(self._idle.popleft())
                elif time.monotonic() >= self._start:
                    self._tally.not_sent += 1
            done = due
            await asyncio.sleep(0.001)

    def _send(self, connection: "_Connection") -> None:
        if connection in self._open:
            is_bad = self._random.random() < self._load.bad_share
            connection.send(self._random.choice(self._bad if is_bad else self._good))

    def _is_right(self, request: _Request, status: int, head: bytes, body: bytes) -> bool:
        if status == 503:
            return b"retry-after:" in head
        if status != request.status:
            return False
        if request.photo is None or not self._load.expected or (request.photo, body) in self._checked:
            return True
        if not has_same_objects(json.loads(body), self._load.expected[request.photo]):
            return False
        self._checked.add((request.photo, body))
        return True


class _Connection(asyncio.Protocol):
    """One request at a time."""

    transport: Any

    def __init__(self, clients: _Clients) -> None:
        self.request: _Request | None = None  # the one that awaits its answer
        self.sent_at = 0.0
        self._clients = clients
        self._received = b""

    def send(self, request: _Request) -> None:
        self.request = request
        self.sent_at = time.monotonic()
        self.transport.write(request.message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, _, body = self._received.partition(b"\r\n\r\n")
        length = CONTENT_LENGTH.search(head)
        if self.request is not None and length and len(body) >= int(length[1]) > 0:
            request = self.request
            self.request = None
            self._received = b""
            self._clients.on_answer(self, request, head, body)

    def connection_lost(self, error: Exception | None) -> None:
        self._clients.on_closed(self)
