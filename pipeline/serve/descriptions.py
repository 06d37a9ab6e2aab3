"""What the server says about itself: its model, and its interface in OpenAPI."""

from dataclasses import asdict
from importlib import import_module
from typing import Any

from pipeline.detector import Detector
from pipeline.serve.forms import FIELD
from pipeline.serve.options import Limits
from pipeline.serve.query import lowest_conf

Schema = dict[str, Any]

_TEXT = {"type": "string"}
_NUMBER = {"type": "number"}
_INTEGER = {"type": "integer"}
_IMAGE = {"type": "string", "format": "binary"}
_SOURCE = {"type": ["string", "null"], "description": "The file name in a multipart form."}

_ERRORS = {
    400: "The URL's options or the form cannot be used.",
    401: "The API key is missing or wrong.",
    403: "The Host or Origin header names another site.",
    408: "The body came too slowly.",
    413: "The body or the picture is over its limit.",
    422: "The image cannot be used.",
    500: "The detector failed.",
    503: "The queue is full, or the model is not ready. Wait for the seconds in Retry-After.",
}


def describe_model(detector: Detector, limits: Limits) -> dict[str, Any]:
    """The answer to GET /model. It holds no path."""
    spec = detector.spec
    return {
        "family": spec.family,
        "task": spec.task,
        "names": detector.names,
        "height": spec.canvas.height,
        "width": spec.canvas.width,
        "thresholds": asdict(detector.thresholds),
        "lowest_conf": lowest_conf(detector),
        "batch": detector.batch,
        "backend": detector.backend,
        "limits": asdict(limits),
    }


def describe_interface(root_path: str, has_key: bool) -> dict[str, Any]:
    """The answer to GET /openapi.json, for an application that is mounted at `root_path`."""
    status = _object({"status": {"enum": ["starting", "ready", "failed"]}})
    health = _get("health", "Whether the model is warm, and works.", _json(status))
    health["get"]["responses"]["503"] = {"description": "It is starting, or has failed.", "content": _json(status)}
    health["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "Object detection", "version": import_module("pipeline").__version__},
        "servers": [{"url": root_path or "/"}],
        "security": [{"key": []}] if has_key else [],
        "paths": {
            "/detect": {"post": _detect_operation()},
            "/health": health,
            "/model": _get("model", "The model's classes, thresholds and limits.", _json({"type": "object"})),
            "/metrics": _get("metrics", "Figures for Prometheus.", {"text/plain": {"schema": _TEXT}}),
        },
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "schemas": {
                "Detection": _detection_schema(),
                "Record": _record_schema(),
                "Error": _object({"source": _SOURCE, "error": _TEXT}),
            },
        },
    }


def _detect_operation() -> dict[str, Any]:
    options = {
        "conf": "The score to exceed: a number such as 0.3, or by class: 0.3,person=0.5.",
        "classes": "The classes to keep, by name or number: person,car.",
    }
    responses = {"200": {"description": "The objects, best first.", "content": _json(_reference("Record"))}}
    for status, meaning in _ERRORS.items():
        responses[str(status)] = {"description": meaning, "content": _json(_reference("Error"))}
    return {
        "operationId": "detect",
        "summary": "Find the objects in one image.",
        "parameters": [
            {"name": name, "in": "query", "description": meaning, "schema": _TEXT} for name, meaning in options.items()
        ],
        "requestBody": {
            "required": True,
            "content": {
                "application/octet-stream": {"schema": _IMAGE},
                "multipart/form-data": {"schema": _object({FIELD: _IMAGE})},
            },
        },
        "responses": responses,
    }


def _record_schema() -> Schema:
    always = {"source": _SOURCE, "width": _INTEGER, "height": _INTEGER, "detections": _array(_reference("Detection"))}
    truncated = {"type": "boolean", "description": "A limit of the model was reached, so objects may be missing."}
    return _object(always, truncated=truncated)


def _detection_schema() -> Schema:
    box = _array(_NUMBER, "x1, y1, x2, y2 in pixels of the upright image.")
    return _object(
        {"box": box, "score": _NUMBER, "class_id": _INTEGER, "name": _TEXT},
        keypoints=_array(_array(_NUMBER), "For pose models: x, y and confidence of each."),
        corners=_array(_array(_NUMBER), "For rotated boxes: x and y of each of the four."),
        mask=_object({"size": _array(_INTEGER, "Height and width."), "counts": _TEXT}),
    )


def _get(name: str, summary: str, content: dict[str, Any]) -> dict[str, Any]:
    responses = {"200": {"description": summary, "content": content}}
    return {"get": {"operationId": name, "summary": summary, "responses": responses}}


def _json(schema: Schema) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _object(required: dict[str, Any], **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _array(items: Schema, description: str = "") -> Schema:
    return {"type": "array", "items": items, "description": description}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}
