"""The ASGI application: the guard, and the way to each path."""

from collections.abc import Iterable
from importlib.resources import files

from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from pipeline.detector import Detector
from pipeline.serve.descriptions import describe_interface, describe_model
from pipeline.serve.endpoint import DetectEndpoint
from pipeline.serve.guard import Guard
from pipeline.serve.health import Health
from pipeline.serve.metrics import MEDIA_TYPE, Metrics
from pipeline.serve.options import Limits
from pipeline.serve.replies import Refusal, drop_tracebacks, refuse_unread

_WITHOUT_KEY = ("/", "/health")  # the page asks for the key, and a load balancer has none
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def create_app(
    detector: Detector, *, limits: Limits | None = None, allow_host: Iterable[str] = (), guard: bool = True
) -> "App":
    """An ASGI application that answers with a detector's results. It may be run by itself, or mounted in another.

    The detector starts warming up at once, in the background. It remains the caller's to close.

    Args:
        limits: on bodies, pictures and the queue.
        allow_host: names besides localhost that the `Host` and `Origin` headers may have on loopback.
        guard: check those headers, and the key in PIPELINE_API_KEY, without which only loopback is answered. Turn it
            off only where the application around this one decides who may come in.

    Raises:
        PipelineError: the key or a name cannot be used.
    """
    if allow_host and not guard:
        raise ValueError("allow_host has no effect with guard=False")
    return App(detector, limits or Limits(), Guard(allow_host) if guard else None)


class App:
    """See `create_app`. It needs no lifespan events, which a mounted application does not get."""

    def __init__(self, detector: Detector, limits: Limits, guard: Guard | None) -> None:
        self.health = Health(detector)
        self._guard = guard
        self._model = describe_model(detector, limits)
        self._metrics = Metrics(detector, limits)
        self._detect = DetectEndpoint(detector, limits, self.health, self._metrics)
        self._html = (files("pipeline.serve") / "page.html").read_bytes()
        self._getters = {
            "/": self._get_page,
            "/health": self._get_health,
            "/model": self._get_model,
            "/metrics": self._get_metrics,
            "/openapi.json": self._get_interface,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await Router()(scope, receive, send)  # acknowledges lifespan events, and closes WebSockets
            return
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        headers = dict(scope["headers"])
        try:
            if self._guard:
                self._guard.check(scope, headers, needs_key=path not in _WITHOUT_KEY)
            if path == "/detect":
                _check_method(scope, "POST")
                await self._detect(scope, headers, receive, send)
            elif path in self._getters:
                _check_method(scope, "GET", "HEAD")
                response = await self._getters[path](scope)
                await response(scope, receive, send)
            else:
                raise Refusal(404, f"there is no such path. Use /detect, {', '.join(self._getters)}")
        except Refusal as refusal:
            if path == "/detect":
                self._metrics.count_error(refusal.status)
            drop_tracebacks(refusal)
            await refuse_unread(refusal, scope, headers, receive, send)

    async def _get_page(self, scope: Scope) -> Response:
        return HTMLResponse(self._html, headers={"content-security-policy": _PAGE_POLICY})

    async def _get_health(self, scope: Scope) -> Response:
        status = await self.health.check()
        return JSONResponse({"status": status}, 200 if status == "ready" else 503)

    async def _get_model(self, scope: Scope) -> Response:
        return JSONResponse(self._model)

    async def _get_metrics(self, scope: Scope) -> Response:
        return Response(self._metrics.as_text(), media_type=MEDIA_TYPE)

    async def _get_interface(self, scope: Scope) -> Response:
        has_key = self._guard is not None and self._guard.has_key
        return JSONResponse(describe_interface(scope.get("root_path", ""), has_key))


def _check_method(scope: Scope, *methods: str) -> None:
    if scope["method"] not in methods:
        raise Refusal(405, f"this path takes {methods[0]}", (b"allow", ", ".join(methods).encode()))
