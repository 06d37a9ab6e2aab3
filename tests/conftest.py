"""Fixtures that make models once per run.

Set PIPELINE_TEST_MODELS to a folder to keep exported files and engines between runs.
"""

import hashlib
import os
from pathlib import Path

import pytest

from pipeline.cli import main
from tests.support import data


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from pipeline.runtime.device import gpu_count

        if not gpu_count():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """made("export", source, ".onnx", *flags): the output of a command, which runs only once."""
    folder = Path(os.environ.get("PIPELINE_TEST_MODELS") or tmp_path_factory.mktemp("models"))

    def make(command, source, suffix, *flags):
        words = [flag.name if isinstance(flag, Path) else str(flag) for flag in flags]
        tag = "-" + hashlib.sha256(" ".join(words).encode()).hexdigest()[:6] if flags else ""
        target = folder / f"{source.stem}{tag}{suffix}"
        if not target.exists():
            assert main([command, str(source), "-o", str(target), *map(str, flags)]) == 0
        return target

    return make


@pytest.fixture(scope="session")
def exported(made):
    """exported("yolov8n.pt", "--nms", "runtime"): an ONNX file from the test data's weights, or from a path."""
    return lambda source, *flags: made(
        "export", source if isinstance(source, Path) else data("weights", source), ".onnx", *flags
    )


@pytest.fixture(scope="session")
def built(made):
    """built(onnx, "--fp32"): an engine at optimisation level 0. For tests marked `gpu`."""
    return lambda source, *flags: made("build", source, ".engine", "--opt-level", 0, *flags)
