"""Expected failures. Each message gives the cause and the fix, and reaches a terminal without a traceback."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class PipelineError(Exception):
    """The job cannot be done."""


class ImageError(PipelineError):
    """One input cannot be used; the others can."""


def command(*words: object) -> str:
    """A command of ours that can be pasted into a shell, whatever the paths in it hold."""
    return shlex.join(["python", "-m", "pipeline", *map(str, words)])


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' (in the project's folder)"


def require(module: str, extra: str) -> ModuleType:
    """Import a module that belongs to an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise PipelineError(f"cannot import {module} ({error}). Install it: {install_command(extra)}") from error


@contextmanager
def naming(path: object) -> Iterator[None]:
    """A failed write does not say which file it was to."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
