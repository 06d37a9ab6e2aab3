"""Servers on loopback for the tests, and a client that can misbehave."""

import http.client
import json
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress

import httpx

from pipeline.serve.server import WebServer
from tests.support import started

PATIENCE = 60  # seconds, after which a test counts as hung


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def client_of(url):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)


@contextmanager
def running(app, ready_at="/health"):
    """An ASGI application on a real web server in this process. Yields a client of it."""
    server = WebServer(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with client_of(url) as client:
                if ready_at:
                    wait_for(lambda: client.get(ready_at).status_code == 200)
                yield client
        finally:
            server.stop()
            thread.join(PATIENCE)


@contextmanager
def command(*flags):
    """`serve` as a user starts it. Yields the process and a client, once it says that it is ready."""
    with started("serve", "--port", 0, *flags) as process:
        said = ""
        while not (ready := re.search(r"Ready at (\S+)", said)):
            line = process.stderr.readline()
            assert line, said
            said += line
        with client_of(ready[1]) as client:
            yield process, client


@contextmanager
def begun(client, *headers, body=b""):
    """A connection on which a POST's headers and this much of its body have been sent."""
    lines = ["POST /detect HTTP/1.1", "Host: localhost", *headers, "", ""]
    with socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE) as connection:
        connection.sendall("\r\n".join(lines).encode() + body)
        yield connection


def answer_on(connection):
    """The status and the JSON of the next response."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def is_listening(client):
    with suppress(ConnectionError), socket.create_connection((client.base_url.host, client.base_url.port)):
        return True
    return False


def metrics(client):
    lines = client.get("/metrics").text.splitlines()
    return {name: float(value) for name, value in (line.split() for line in lines if not line.startswith("#"))}
