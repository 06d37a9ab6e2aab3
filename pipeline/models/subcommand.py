"""The one seam through which inference reaches `export` and `build`: it runs them as commands.

A process of their own keeps torch, and the builder's memory, out of the caller's.
"""

import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO, Literal

from pipeline.errors import InternalError, PipelineError

log = logging.getLogger("pipeline")

_ERROR = "error: "
_ABOUT_THE_OUTPUT = ("Wrote ", "Next: ")  # of no use to somebody who did not name the file


def announce(message: str) -> None:
    """Say why the caller is kept waiting. A program that has not set up logging shows only warnings."""
    log.log(logging.INFO if log.hasHandlers() else logging.WARNING, "%s", message)


def run_subcommand(
    verb: Literal["export", "build"], source: Path, target: Path, *flags: object, held: BinaryIO
) -> None:
    """Make `target` from `source`, and pass the command's messages on.

    Args:
        held: a locked file. The command inherits it, so the lock lasts as long as the work even if we are killed.

    Raises:
        PipelineError: with the command's own message.
    """
    words = [sys.executable, "-m", "pipeline", verb, source.absolute(), "-o", target, *flags]
    if log.isEnabledFor(logging.DEBUG):
        words.append("-v")
    with subprocess.Popen(
        list(map(str, words)),
        cwd=target.parent,  # `-m` imports from the working folder first, where the user may have a pipeline.py
        env=child_environment(),
        stdin=held,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            error = _relay(verb, process)
            process.wait()
        except BaseException:
            process.kill()
            process.wait()
            raise
    if process.returncode == 0:
        return
    if error.startswith(_ERROR):
        raise PipelineError(error.removeprefix(_ERROR))
    if process.returncode < 0:
        raise PipelineError(f"the {verb} of {source.name} was killed by signal {-process.returncode}. Is memory short?")
    raise InternalError(f"the {verb} of {source.name} failed unexpectedly ({error})")


def _relay(verb: str, process: "subprocess.Popen[str]") -> str:
    """Log the command's lines until it ends. Returns its error message, or else its last line."""
    assert process.stdout is not None
    lines = map(str.rstrip, process.stdout)
    last = ""
    for line in filter(None, lines):
        last = line
        if line.startswith(_ERROR):
            return "\n".join([line, *lines])
        if line.startswith("warning: "):
            log.warning("warning: %s: %s", verb, line.removeprefix("warning: "))
        elif not line.startswith(_ABOUT_THE_OUTPUT):
            announce(f"  {verb}: {line}")
    return last


def child_environment() -> dict[str, str]:
    """An environment in which Python finds the modules that this process finds."""
    package_parent = Path(__file__).parents[2]
    folders = [str(Path(folder).absolute()) for folder in [*sys.path, str(package_parent)]]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "PYTHONIOENCODING": "utf-8"}
