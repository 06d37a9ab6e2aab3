"""A `Detector` behind HTTP: `create_app` makes the ASGI application, and `serve` runs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.errors import require
from pipeline.serve.options import Limits

if TYPE_CHECKING:
    from pipeline.serve.app import create_app
    from pipeline.serve.server import serve

__all__ = ["Limits", "create_app", "serve"]

_HOMES = {"create_app": "pipeline.serve.app", "serve": "pipeline.serve.server"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the options can be read at once, and without the extra."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for library in ("starlette", "prometheus_client", "python_multipart", "uvicorn", "httptools"):
        require(library, "serve")
    return getattr(import_module(_HOMES[name]), name)
