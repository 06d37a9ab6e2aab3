"""Running the application on uvicorn, from the socket to the last answer."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import uvicorn

from pipeline.detector import Detector
from pipeline.errors import PipelineError, option
from pipeline.serve.app import App
from pipeline.serve.guard import ANY_HOST, Guard, is_loopback, read_key
from pipeline.serve.options import HOST, KEY_VARIABLE, PORT, Limits
from pipeline.serve.protocol import LeanProtocol
from pipeline.serve.tuning import tune_process

log = logging.getLogger("pipeline")

IDLE_SECONDS = 75  # above the 60 of common load balancers, which must be the ones to close
_SHUTDOWN_SECONDS = 120
_BACKLOG = 4096
_TICKS_PER_SECOND = 10  # uvicorn's


def serve(
    model: str | os.PathLike[str],
    *,
    host: str = HOST,
    port: int = PORT,
    allow_host: Sequence[str] = (),
    limits: Limits | None = None,
    **detector_options: Any,
) -> None:
    """Answer HTTP requests until SIGTERM or Ctrl-C, then finish those that were accepted.

    It tunes the whole process for serving. To share one, mount `create_app` in an application of your own.

    Args:
        model, detector_options: as for `Detector`.
        host: any address but loopback needs a key in the environment variable PIPELINE_API_KEY.
        port: 0 takes one that is free.
        allow_host, limits: as for `create_app`.

    Raises:
        PipelineError: the address cannot be used or lacks a key, or the model does not load or run.
    """
    family, address = _resolve(host, port)
    guard = _guard_for(address[0], allow_host)
    with _listen(family, address) as listener, Detector(model, **detector_options) as detector:
        app = App(detector, limits or Limits(), guard)
        server = WebServer(app)
        url = _url(listener)

        def announce(warmed_up: Future) -> None:
            if warmed_up.exception():
                server.stop()
            else:
                log.info("Ready at %s (%s)", url, detector.backend)

        tune_process()
        try:
            with _on_signals(server.stop):
                app.health.warmed_up.add_done_callback(announce)
                server.run([listener])
        finally:
            wait([app.health.warmed_up])  # it must not lose its detector
        app.health.warmed_up.result()


class WebServer(uvicorn.Server):
    """uvicorn with our settings. It also closes connections that stall outside a request, which uvicorn leaves open."""

    def __init__(self, app: Any) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=LeanProtocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client is told of its bad form
        self._idle: dict[Any, Any] = {}  # the connections that were idle at the last look, with their last request

    def stop(self) -> None:
        """Take no more connections, and return from `run` when all requests have their answers."""
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if counter % round(IDLE_SECONDS * _TICKS_PER_SECOND) == 0:
            self._close_stalled_connections()
        return await super().on_tick(counter)

    def _close_stalled_connections(self) -> None:
        idle = {}
        connections: list[Any] = list(self.server_state.connections)
        for connection in connections:
            request = connection.cycle
            if request is not None and not request.response_complete:
                continue
            if connection in self._idle and self._idle[connection] is request:
                connection.transport.abort()
            else:
                idle[connection] = request
        self._idle = idle


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    """The address to listen on. Of a name that has several, IPv4 is taken."""
    if not 0 <= port <= 65535:
        raise PipelineError(f"{option('port')} must be between 0 and 65535, not {port}")
    try:
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise PipelineError(f"{host!r} is no address ({error}). Give {option('host')} one of this machine's.") from None
    family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    return family, address


def _guard_for(address: str, allow_host: Sequence[str]) -> Guard:
    if is_loopback(address):
        return Guard(allow_host)
    if read_key() is None:
        raise PipelineError(
            f"other machines can reach {address}, so it needs an API key. Set the environment variable {KEY_VARIABLE} "
            f"to a long random text, or leave {option('host')} out."
        )
    if allow_host:
        raise PipelineError(f"on {address} the key decides, and any host is allowed. Leave {option('allow_host')} out.")
    return Guard([ANY_HOST])


def _listen(family: socket.AddressFamily, address: tuple) -> socket.socket:
    """This comes before the model, which may take minutes to build, so that a port in use shows at once."""
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise PipelineError(
            f"cannot listen on port {address[1]} of {address[0]}: {cause}. "
            f"Choose another {option('port')} or {option('host')}."
        ) from error


def _url(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    if listener.family == socket.AF_INET6:
        address = f"[{address}]"
    return f"http://{address}:{port}"


@contextmanager
def _on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Let the signals that end a program call `stop`. When it is done, uvicorn raises those that it caught again."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.Signals:
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
                previous[number] = signal.signal(number, lambda *_: stop())
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
