"""The bundled demo: a checkpoint that finds shapes, and the generated scenes that it is meant for."""

import os
from pathlib import Path

from pipeline.spec import Origin

# Of weights/demo.pt. `scripts/make_demo.py` rewrites this value.
SHA256 = "708e24e784c92068a4ea94883e65ebe3b6b325295a5cbe2c3b402b3d74d31689"
CHECKPOINT_NAME = "demo.pt"
SAMPLES = Path("samples")


def is_demo(origin: Origin) -> bool:
    """Whether a checkpoint is the bundled one. A copy that the user has renamed counts as theirs."""
    return origin == Origin(CHECKPOINT_NAME, SHA256)


def is_sample(path: str | os.PathLike[str]) -> bool:
    """Whether a path or pattern is ./samples or lies in it."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(SAMPLES))
