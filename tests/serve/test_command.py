"""`serve` from its start to its end."""

import signal
import socket
import sys

import pytest

from pipeline import Detector
from pipeline.cli import main
from pipeline.errors import InternalError
from pipeline.serve import server
from pipeline.serve.options import KEY_VARIABLE
from tests.serve.servers import PATIENCE, answer_on, begun, command, is_listening, wait_for
from tests.support import DEMO, SCENES

PHOTO = SCENES[0].read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="has no such signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_what_was_accepted_and_nothing_is_logged(exported, monkeypatch, number):
    monkeypatch.setenv(KEY_VARIABLE, "a-key-for-tests")
    with command("--model", exported(DEMO), "--max-det", 1) as (process, client):
        assert client.base_url.host == "127.0.0.1"
        assert client.post("/detect", content=PHOTO, headers={"Authorization": "Bearer wrong"}).status_code == 401
        headers = ["Authorization: Bearer a-key-for-tests", f"Content-Length: {len(PHOTO)}", "Expect: 100-continue"]
        with begun(client, *headers) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            process.send_signal(number)
            wait_for(lambda: not is_listening(client))
            connection.sendall(PHOTO)
            status, answer = answer_on(connection)
        assert (status, len(answer["detections"])) == (200, 1)
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read() == ""


@pytest.mark.parametrize(
    ("key", "flags", "cause"),
    [
        (" ", ["--host", "0.0.0.0"], KEY_VARIABLE),
        ("", ["--host", "::"], KEY_VARIABLE),
        ("secret", ["--host", "0.0.0.0", "--allow-host", "proxy.test"], "Leave --allow-host out"),
        ("secret word", [], "ASCII"),
        ("", ["--port", "70000"], "--port"),
        ("", ["--max-megabytes", "0"], "--max-megabytes"),
        ("", ["--max-megapixels", "251"], "--max-megapixels"),
        ("", ["--device", "0,1"], "device"),
    ],
)
def test_refusals_come_before_any_socket(exported, monkeypatch, capsys, key, flags, cause):
    monkeypatch.setenv(KEY_VARIABLE, key)
    monkeypatch.setattr(server, "_listen", lambda *_: pytest.fail("it went on to listen"))
    assert main(["serve", "--model", str(exported(DEMO)), *flags]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert "secret" not in message


def test_a_port_in_use_is_named(exported, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--model", str(exported(DEMO)), "--port", str(port)]) == 2
    assert f"port {port}" in capsys.readouterr().err


def test_a_failed_warm_up_ends_the_command(exported, monkeypatch, capsys):
    def fail(*_, **__):
        raise InternalError("the GPU has gone")

    monkeypatch.setattr(Detector, "warm_up", fail)
    monkeypatch.setattr(server, "tune_process", lambda: None)
    assert main(["serve", "--model", str(exported(DEMO)), "--port", "0"]) == 2
    assert capsys.readouterr().err.count("the GPU has gone") == 1
