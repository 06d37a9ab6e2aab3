"""Who is let in."""

import asyncio

import httpx
import pytest

from pipeline.errors import PipelineError
from pipeline.serve import create_app
from pipeline.serve.options import KEY_VARIABLE
from tests.serve.servers import running
from tests.support import SCENES

KEY = "a-key-for-tests"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


def status_on_another_address(app, **headers):
    """As if the connection had come in on a network card. No socket is used."""

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://192.0.2.1:8000") as client:
            return await client.get("/model", headers=headers)

    app.health.warmed_up.result()
    return asyncio.run(ask()).status_code


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost", None, 200),
        ("LOCALHOST:9000", None, 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
        ("127.0.0.1:8000", "http://127.0.0.1:8000", 200),
        ("other.test", None, 403),
        ("other.test:8000", "http://other.test:8000", 403),
        ("localhost.other.test", None, 403),
        ("127.0.0.1.other.test", None, 403),
        ("localhost:80@other.test", None, 403),
        ("localhost:8000", "https://other.test", 403),
        ("localhost:8000", "http://localhost:3000", 403),
        ("localhost:8000", "null", 403),
    ],
)
def test_loopback_refuses_other_sites(client, host, origin, status):
    headers = {"Host": host, "Origin": origin} if origin else {"Host": host}
    assert client.post("/detect", content=SCENES[0].read_bytes(), headers=headers).status_code == status
    for path in ("/", "/health", "/model", "/metrics", "/openapi.json"):
        assert client.get(path, headers=headers).status_code == status


def test_a_proxys_name_can_be_allowed(detector):
    with running(create_app(detector, allow_host=["Proxy.test"])) as client:
        assert client.get("/model", headers={"Host": "proxy.test:8080"}).status_code == 200
        assert client.get("/model", headers={"Origin": "https://proxy.test"}).status_code == 200
        assert client.get("/model", headers={"Host": "other.test"}).status_code == 403


@pytest.mark.parametrize("name", ["*", "https://proxy.test", "proxy.test:8080", ""])
def test_a_name_that_is_none_is_refused(detector, name):
    with pytest.raises(PipelineError, match="name"):
        create_app(detector, allow_host=[name])


def test_a_key_guards_all_but_the_page_and_health(detector, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    with running(create_app(detector)) as client:
        assert client.get("/").status_code == 200
        for method, path in (("POST", "/detect"), ("GET", "/model"), ("GET", "/metrics"), ("GET", "/openapi.json")):
            for wrong in ("", "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}"):
                assert client.request(method, path, headers={"Authorization": wrong}).status_code == 401
            response = client.request(method, path, content=SCENES[0].read_bytes(), headers=WITH_KEY)
            assert response.status_code == 200
            assert KEY not in response.text
        assert client.get("/model", headers={**WITH_KEY, "Host": "other.test"}).status_code == 403


def test_another_address_needs_a_key_in_any_web_server(detector, monkeypatch):
    assert status_on_another_address(create_app(detector), Host="localhost") == 403
    assert status_on_another_address(create_app(detector, guard=False)) == 200
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert status_on_another_address(create_app(detector)) == 401
    assert status_on_another_address(create_app(detector), **WITH_KEY) == 200
