"""YOLO detectors on TensorRT, or on ONNX Runtime where there is no GPU."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.errors import ImageError, InternalError, OutOfMemoryError, PipelineError, QueueFullError

if TYPE_CHECKING:
    from pipeline.build.workflow import build_engine
    from pipeline.detector import Detector
    from pipeline.evaluation import EvalOptions, evaluate_models
    from pipeline.export.convert import export_model
    from pipeline.export.foreign import ForeignOptions
    from pipeline.job import JobOptions, run_job
    from pipeline.results import Detections, Failure

__version__ = "0.1.0"

__all__ = [
    "Detections",
    "Detector",
    "EvalOptions",
    "Failure",
    "ForeignOptions",
    "ImageError",
    "InternalError",
    "JobOptions",
    "OutOfMemoryError",
    "PipelineError",
    "QueueFullError",
    "build_engine",
    "evaluate_models",
    "export_model",
    "run_job",
]

# Recent ONNX Runtime reports usage to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# CUDA spreads streams over 8 hardware queues by default, so that decoding would wait in line behind an engine.
# More than 16 gain nothing, and slow its start.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "16")

# Imported on first use, so that `--help` does not wait for NumPy.
_HOMES = {
    "Detections": "results",
    "Failure": "results",
    "Detector": "detector",
    "ForeignOptions": "export.foreign",
    "build_engine": "build.workflow",
    "export_model": "export.convert",
    "EvalOptions": "evaluation",
    "evaluate_models": "evaluation",
    "JobOptions": "job",
    "run_job": "job",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
