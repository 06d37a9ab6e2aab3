"""Too much, too slow, and a detector that fails."""

import gc
import io
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from PIL import Image

from pipeline import Detector
from pipeline.serve import Limits, create_app, health, options, server
from tests.serve.servers import PATIENCE, answer_on, begun, metrics, running, wait_for
from tests.support import DEMO, SCENES

PHOTO = SCENES[0].read_bytes()
WHOLE = f"Content-Length: {len(PHOTO)}"


class Hardware:
    """Stands between a detector and its back end, to hold batches up or make them fail."""

    def __init__(self, detector, monkeypatch):
        self.may_run = threading.Event()
        self.may_run.set()
        self.error = None
        self.images = 0
        self._run = detector._backend.run
        monkeypatch.setattr(detector._backend, "run", self.run)

    def run(self, items, *arguments):
        self.images += len(items)
        assert self.may_run.wait(PATIENCE)
        if self.error:
            raise self.error
        return self._run(items, *arguments)


@pytest.fixture
def hardware(detector, monkeypatch):
    hardware = Hardware(detector, monkeypatch)
    yield hardware
    hardware.may_run.set()


@pytest.mark.parametrize("more", [[], ["Expect: 100-continue"]])
def test_a_huge_body_is_refused_before_it_is_sent(client, more):
    with begun(client, "Content-Length: 32000001", *more) as connection:
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
        assert "32 MB" in answer_on(connection)[1]["error"]


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_client_that_sends_its_huge_body_anyway_hears_why(client, connection):
    with begun(client, "Content-Length: 33000000", f"Connection: {connection}", body=bytes(33_000_000)) as sent:
        assert answer_on(sent)[0] == 413


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        pytest.param(b"POST /detect HTTP/1.1\r\nCookie: " + b"a" * 65_510, b"64 KiB", id="a long header"),
        pytest.param(b"GET /health HTTP/1.1\r\n" + b"A: b\r\n" * 10_920, b"64 KiB", id="many headers"),
        pytest.param(b"GET /model HTTP/1.1\r\nHost: localhost\r\n\r\n" * 300, b"without waiting", id="many requests"),
    ],
)
def test_what_comes_before_a_body_has_a_limit_too(client, sent, cause):
    with socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE) as connection:
        connection.sendall(sent)
        with connection.makefile("rb") as answers:
            assert cause in answers.read()


def test_the_limit_on_headers_is_for_each_request(client):
    for _ in range(4):
        assert client.get("/health", headers={"Cookie": "a" * 40_000}).status_code == 200


def test_a_body_of_unknown_length_is_refused_at_the_limit(detector):
    chunk = b"%x\r\n%s\r\n" % (100_001, bytes(100_001))
    with running(create_app(detector, limits=Limits(max_megabytes=0.1))) as client:
        with begun(client, "Transfer-Encoding: chunked", body=chunk) as connection:
            assert answer_on(connection)[0] == 413
        assert client.post("/detect", content=bytes(100_000)).status_code == 422


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM"])
def test_a_huge_picture_is_refused_before_it_is_decoded(detector, hardware, kind):
    def post(width):
        file = io.BytesIO()
        Image.new("RGB", (width, 100)).save(file, kind)
        return client.post("/detect", content=file.getvalue())

    with running(create_app(detector, limits=Limits(max_megapixels=0.01))) as client:
        assert post(100).status_code == 200
        images = hardware.images
        response = post(101)
    assert response.status_code == 413
    assert "101x100" in response.json()["error"]
    assert hardware.images == images


@pytest.mark.parametrize("max_queue", [10, 512], ids=["the server's limit", "the detector's"])
def test_a_full_queue_refuses_at_once_and_the_rest_share_batches(detector, hardware, monkeypatch, max_queue):
    monkeypatch.setattr(detector._queue, "capacity", 12)
    monkeypatch.setattr(detector._queue, "_most", 2)
    with running(create_app(detector, limits=Limits(max_queue=max_queue))) as client, ThreadPoolExecutor(40) as threads:
        before = metrics(client)
        images = hardware.images
        hardware.may_run.clear()
        posts = [threads.submit(client.post, "/detect", content=PHOTO) for _ in range(40)]

        def accepted():
            return hardware.images - images + metrics(client)["pipeline_queue_length"]

        wait_for(lambda: accepted() + sum(post.done() for post in posts) == 40)
        refused = [post.result() for post in posts if post.done()]
        assert {(response.status_code, response.headers["retry-after"]) for response in refused} == {(503, "1")}
        hardware.may_run.set()
        served = [post.result().status_code for post in posts].count(200)
        assert 10 <= served == 40 - len(refused) <= max_queue
        assert metrics(client)["pipeline_batch_size_count"] - before["pipeline_batch_size_count"] < served
        assert client.post("/detect", content=PHOTO).status_code == 200


def test_slow_and_vanished_clients_hold_nobody_up(detector):
    app = create_app(detector, limits=Limits(max_queue=1))
    with running(app) as client:
        with begun(client, WHOLE, body=PHOTO[:500]) as slow:
            with begun(client, WHOLE, body=PHOTO[:500]):
                wait_for(lambda: app._detect._bodies.held_bytes == 1000)
                expected = client.post("/detect", content=PHOTO).json()
            wait_for(lambda: 'pipeline_requests_total{status="499"}' in metrics(client))
            slow.sendall(PHOTO[500:])
            assert answer_on(slow) == (200, expected)
        with begun(client, WHOLE, body=PHOTO):
            pass  # it leaves before its answer
        wait_for(lambda: client.post("/detect", content=PHOTO).json() == expected)


def test_an_upload_that_stalls_is_ended(detector):
    app = create_app(detector, limits=Limits(upload_seconds=0.05))
    with running(app) as client, begun(client, WHOLE, body=PHOTO[:500]) as connection:
        assert answer_on(connection)[0] == 408


def test_a_connection_that_stalls_in_its_headers_is_closed(detector, monkeypatch):
    app = create_app(detector)
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.2)
    with running(app, ready_at=None) as client:
        app.health.warmed_up.result()
        with (
            begun(client, WHOLE, body=PHOTO[:500]) as uploading,
            socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE) as stalled,
        ):
            stalled.sendall(b"POST /det")
            assert stalled.recv(1) == b""
            uploading.sendall(PHOTO[500:])
            assert answer_on(uploading)[0] == 200


def test_a_connection_that_is_idle_after_an_answer_is_closed(detector, monkeypatch):
    app = create_app(detector)
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.2)
    with running(app, ready_at=None) as client:
        app.health.warmed_up.result()
        with begun(client, WHOLE, body=PHOTO) as idle:
            assert answer_on(idle)[0] == 200
            assert idle.recv(1) == b""


def test_all_uploads_together_have_a_limit_and_give_their_memory_back(detector, monkeypatch):
    monkeypatch.setattr(options, "_LEAST_HELD_BYTES", 0)
    app = create_app(detector, limits=Limits(max_megabytes=0.1))
    bodies = app._detect._bodies
    nearly_whole = {"body": bytes(99_999)}
    with running(app) as client:
        with (
            begun(client, "Content-Length: 100000", **nearly_whole),
            begun(client, "Content-Length: 100000", **nearly_whole),
        ):
            wait_for(lambda: bodies.held_bytes == 199_998)
            assert client.post("/detect", content=PHOTO).status_code == 503
        wait_for(lambda: bodies.held_bytes == 0)
        assert [client.post("/detect", content=body).status_code for body in (PHOTO, b"bad")] == [200, 422]
        wait_for(lambda: bodies.held_bytes == 0)


def as_form(field, content, end=b"\r\n--x--\r\n"):
    head = b'--x\r\nContent-Disposition: form-data; name="%s"; filename="a.jpg"\r\n\r\n' % field
    return head + content + end


@pytest.mark.parametrize(
    ("make_body", "status"),
    [
        pytest.param(lambda filler: PHOTO + filler, 200, id="photo"),
        pytest.param(lambda filler: filler, 422, id="no image"),
        pytest.param(lambda filler: PHOTO[:20] + filler, 422, id="bad header"),
        pytest.param(lambda filler: PHOTO[:2] + b"\xff\xfe\0\2" + PHOTO[2:5000] + filler, 422, id="bad data"),
        pytest.param(lambda filler: b"\x89PNG\r\n\x1a\n" + filler, 422, id="bad PNG"),
        pytest.param(lambda filler: as_form(b"file", PHOTO + filler), 200, id="form"),
        pytest.param(lambda filler: as_form(b"other", filler), 400, id="other field"),
        pytest.param(lambda filler: as_form(b"file", filler, end=b""), 400, id="half a form"),
    ],
)
def test_no_body_waits_for_the_garbage_collector(client, make_body, status):
    body = make_body(b"\xff\xd9" + bytes(2_000_000))
    content_type = "multipart/form-data; boundary=x" if body.startswith(b"--x") else "image/jpeg"

    def post():
        with begun(client, f"Content-Length: {len(body)}", f"Content-Type: {content_type}", body=body) as connection:
            assert answer_on(connection)[0] == status

    post()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            post()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 4 * len(body)  # idle threads may each remember their last piece of work


def test_a_refused_body_is_not_kept_with_its_connection(client):
    body = bytes(50_000)
    with ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(40):
            connection = stack.enter_context(begun(client, "Content-Length: 50000", "Origin: null", body=body))
            assert answer_on(connection)[0] == 403
        held, _ = tracemalloc.get_traced_memory()
    assert held < 20 * len(body)


def test_it_is_ready_only_after_the_warm_up(detector, hardware):
    hardware.may_run.clear()
    with running(create_app(detector), ready_at=None) as client:
        response = client.get("/health")
        assert (response.status_code, response.json()) == (503, {"status": "starting"})
        assert client.post("/detect", content=PHOTO).headers["retry-after"] == "1"
        hardware.may_run.set()
        wait_for(lambda: client.get("/health").json() == {"status": "ready"})


def test_health_follows_the_hardware_with_and_without_requests(detector, hardware):
    with running(create_app(detector)) as client:
        hardware.error = RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
        wait_for(lambda: client.get("/health").json() == {"status": "failed"})
        hardware.error = None
        wait_for(lambda: client.get("/health").status_code == 200)
        hardware.error = RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
        assert client.post("/detect", content=PHOTO).status_code == 500
        assert client.get("/health").status_code == 503
        hardware.error = MemoryError()
        assert client.post("/detect", content=PHOTO).status_code == 503


def test_health_fails_when_the_hardware_hangs(detector, hardware, monkeypatch):
    with running(create_app(detector)) as client:
        monkeypatch.setattr(health, "STUCK_SECONDS", 0.1)
        hardware.may_run.clear()
        wait_for(lambda: client.get("/health").json() == {"status": "failed"})
        hardware.may_run.set()
        wait_for(lambda: client.get("/health").status_code == 200)


def test_a_closed_detector_is_no_fault_of_the_client(exported):
    detector = Detector(exported(DEMO))
    with running(create_app(detector)) as client:
        detector.close()
        assert client.post("/detect?conf=0.5", content=PHOTO).status_code == 500
        assert client.get("/health").status_code == 503
