"""Answers in JSON, written straight to ASGI."""

from starlette.types import Receive, Scope, Send

from pipeline.outputs.records import json_line, record
from pipeline.results import Failure
from pipeline.serve.deadline import Deadline

Headers = dict[bytes, bytes]  # a request's, by their names in lower case
Header = tuple[bytes, bytes]

_JSON = (b"content-type", b"application/json")
_LINGER_SECONDS = 10


class Refusal(Exception):
    """A request that gets an error as its answer. The message gives the cause and the fix."""

    def __init__(self, status: int, message: str, *headers: Header) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    def body(self, source: str | None = None) -> bytes:
        """The record that `detect` writes for an input that failed."""
        return json_line(record(Failure(source, str(self))))


def try_later(cause: str) -> Refusal:
    return Refusal(503, f"{cause}. Try again in a second", (b"retry-after", b"1"))


def drop_tracebacks(error: BaseException | None) -> None:
    """Free the frames of an error and of its causes. They hold the request's body, often in a reference cycle."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


async def send_json(send: Send, status: int, body: bytes, *headers: Header, more: bool = False) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [_JSON, length, *headers]})
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def refuse_unread(refusal: Refusal, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
    """Answer a request whose body has not been read to its end.

    On a connection that stays open, the web server drops the rest. One that is closed on unread data is reset, and the
    client may lose the answer. So there the answer is sent whole, and the rest is dropped here, before the close.
    """
    stays_open = scope["http_version"] != "1.0" and b"close" not in headers.get(b"connection", b"").lower()
    if stays_open and b"expect" not in headers:  # after Expect, nobody knows whether the body will still come
        await send_json(send, refusal.status, refusal.body(), *refusal.headers)
        return
    await send_json(send, refusal.status, refusal.body(), *refusal.headers, (b"connection", b"close"), more=True)
    with Deadline(_LINGER_SECONDS):
        while (await receive()).get("more_body"):
            pass
    await send({"type": "http.response.body"})
