"""uvicorn's HTTP protocol, made cheaper for large requests with small answers.

As it comes, it copies each body twice, stops and restarts reading for any over 64 KiB, makes one system call for an
answer's headers and another for its body, and sets a timer after each answer. It also loses the body of a request that
offers an upgrade to HTTP/2, as Java's client does by default, and it keeps any amount of headers, and of requests that
are sent without waiting.
"""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_UNREAD_BYTES = 512 << 10  # of a body, beyond which reading waits for the application
_MAX_HEADER_BYTES = 64 << 10
_MAX_PIPELINED = 128  # requests of one connection that wait behind the one being answered


class LeanProtocol(HttpToolsProtocol):
    """For `uvicorn.Config(http=...)`. It never upgrades a connection."""

    _header_bytes = 0  # received since the last end of a request's headers, or piece of a body

    def connection_made(self, transport: Any) -> None:
        super().connection_made(_JoiningTransport(transport, self.loop))  # type: ignore[arg-type]

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        earlier_request = self.cycle
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        if self.cycle is not earlier_request:
            self._header_bytes = 0
        if self._header_bytes > _MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over the limit of {_MAX_HEADER_BYTES >> 10} KiB.")
        elif len(self.pipeline) > _MAX_PIPELINED:
            self.send_400_response(f"Over {_MAX_PIPELINED} requests were sent without waiting for an answer.")

    def _parse(self, data: bytes | memoryview) -> bytes:
        """Returns what is still to be parsed: a request that offered an upgrade, without the offer."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            headers = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
            if len(headers) == len(self.headers):
                raise httptools.HttpParserError("CONNECT is for proxies") from None
            first_line = b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)
            (body_start,) = upgrade.args
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([first_line, *headers, b"", data[body_start:]])
        return b""

    def _should_upgrade(self) -> bool:
        """So that uvicorn starts nothing for a request with an offer, which `_parse` gives it again."""
        return True

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        request: Any = self.cycle
        if request.response_complete:
            return
        if not request.body:
            request.body = body  # as bytes, it reaches the application without a copy
        elif isinstance(request.body, bytes):
            request.body = bytearray().join([request.body, body])  # which can grow in place from here on
        else:
            request.body += body
        if len(request.body) > _UNREAD_BYTES:
            self.flow.pause_reading()
        request.message_event.set()

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:  # or else it is a later request, which came without waiting
            self.cycle.body = bytearray()  # a refused one's would stay until the connection's next request
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()  # uvicorn would also set a timer, but `WebServer` closes idle connections


class _JoiningTransport:
    """A transport that sends all that is written in one turn of the event loop as one piece."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._pieces: list[bytes] = []
        self.is_closing = transport.is_closing  # asked often, so it does not go through `__getattr__`

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._loop.call_soon(self._flush)
        self._pieces.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        if self._pieces and not self._transport.is_closing():
            self._transport.write(b"".join(self._pieces))
        self._pieces.clear()
