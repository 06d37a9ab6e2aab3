"""Expected failures. Each message gives the cause and the fix, and reaches a terminal without a traceback."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from pipeline.environment import gpu_extra, providers, ultralytics_package


class PipelineError(Exception):
    """The job cannot be done. The base of all errors that this package raises on purpose."""


class ImageError(PipelineError):
    """One input cannot be used; the others can."""


class OutOfMemoryError(PipelineError):
    """The host or the GPU lacks memory. The same call may work later, or with a smaller batch."""


class QueueFullError(PipelineError):
    """A detector has all the work that it takes, and the caller would not wait."""


class InternalError(PipelineError):
    """A fault of this package, or of CUDA or TensorRT below it. Nothing is wrong with the input."""


def _as_keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={value!r}"


_spell: Callable[[str, object], str] = _as_keyword


def option(name: str, value: object = None) -> str:
    """An option, for a message, as the caller would write it.

    `option("max_det", 300)` is `max_det=300` for a Python program, and `--max-det 300` on the command line.
    """
    return _spell(name, value)


def current_spelling() -> Callable[[str, object], str]:
    """How `option` spells now, for `options_spelled` in another process."""
    return _spell


@contextmanager
def options_spelled(spell: Callable[[str, object], str]) -> Iterator[None]:
    """Make `option` use `spell`, on all threads, for the length of the block."""
    global _spell
    previous = _spell
    _spell = spell
    try:
        yield
    finally:
        _spell = previous


def quote(word: object) -> str:
    """One word of a command, quoted as this system's shell needs it. cmd.exe knows only double quotes."""
    text = str(word)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w.:/\\+-]+", text):
        return text
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", text)  # or they would escape the quotation mark after them
    return '"' + escaped.replace('"', '""') + '"'


def command(*words: object) -> str:
    """A command of ours that can be pasted into a shell, whatever the paths in it hold."""
    return " ".join(map(quote, ["python", "-m", "pipeline", *words]))


def install_command(extra: str) -> str:
    """How to install an extra. "gpu" stands for whichever of the GPU extras fits this machine."""
    if extra == "gpu":
        extra = gpu_extra()
    text = f"pip install {quote(f'.[{extra}]')} (in the project's folder)"
    if extra == "export" and providers("ultralytics") is None and ultralytics_package() is None:
        text += ", then pip install --no-deps ultralytics (which keeps your OpenCV)"
    return text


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
        if error.filename:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error  # PyAV's cannot be given a name
