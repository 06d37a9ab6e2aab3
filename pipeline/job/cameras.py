"""Sharing many cameras out among processes, since one interpreter follows only a few hundred live frames a second.

Each process reads, detects and tracks its own cameras, and sends the results here to be counted and written.
"""

import logging
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import PipelineError, current_spelling, option
from pipeline.job.model import RunningModel
from pipeline.job.options import JobOptions
from pipeline.models.subcommand import child_environment
from pipeline.results import Detections, Result
from pipeline.video import public_name

log = logging.getLogger("pipeline")

_CLOSE_SECONDS = 5.0  # in which a process hangs up on its cameras, or is killed
_REMEMBERED_MESSAGES = 100

_Workers = dict[Any, "subprocess.Popen[bytes]"]  # each process by its connection


class Share(NamedTuple):
    """What one process is to do."""

    cameras: dict[str, str]  # by URL, the name for its results
    model: Path
    detector_options: dict[str, Any]
    stream_options: dict[str, Any]
    working_folder: Path
    log_level: int
    spelling: Callable[[str, object], str]


class LogMessage(NamedTuple):
    level: int
    text: str


def watch(
    urls: Sequence[str], processes: int, model: RunningModel, options: JobOptions
) -> Generator[Result, None, None]:
    """Yield the cameras' results as they come. The processes end when this is closed, or when ours dies."""
    cameras = [(url, public_name(url)) for url in dict.fromkeys(urls)]
    log.info("Watching %d cameras in %d processes", len(cameras), processes)
    workers: _Workers = {}
    try:
        for number in range(processes):
            share = Share(
                cameras=dict(cameras[number::processes]),
                model=model.path,
                detector_options={"device": options.device, **options.detector_options()},
                stream_options={"stride": options.stride, **options.tracking_options()},
                working_folder=Path.cwd(),
                log_level=log.getEffectiveLevel(),
                spelling=current_spelling(),
            )
            connection, process = _start_process()
            workers[connection] = process
            connection.send(share)
        yield from _results(workers, model.spec.names)
    finally:
        _stop(workers)


def _start_process() -> tuple[Connection, "subprocess.Popen[bytes]"]:
    """Its standard input is the connection, so that no password shows in a list of processes."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "pipeline.job.camera_process"],
            cwd=Path(__file__).parents[2],  # `-m` imports from the working folder first
            env=child_environment(),
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,  # NVIDIA's decoder prints there
            start_new_session=True,  # Ctrl-C is for the job, which then stops its processes
        )
    return ours, process


def _results(workers: _Workers, class_names: tuple[str, ...]) -> Generator[Result, None, None]:
    running = list(workers)
    recent: deque[tuple[str, object]] = deque(maxlen=_REMEMBERED_MESSAGES)  # each with its sender
    while running:
        for connection in wait(running):
            message = _receive(connection, workers[connection])
            if message is None:
                running.remove(connection)
            elif isinstance(message, PipelineError):
                raise message
            elif isinstance(message, LogMessage):
                # What is about the model, and not about a camera, comes from every process.
                if not any(text == message.text and sender is not connection for text, sender in recent):
                    recent.append((message.text, connection))
                    log.log(message.level, "%s", message.text)
            else:
                if isinstance(message, Detections):
                    message.names = class_names
                yield message


def _receive(connection: Any, process: "subprocess.Popen[bytes]") -> Result | LogMessage | PipelineError | None:
    """A process's next message. None says that all its sources have ended."""
    try:
        return connection.recv()
    except (EOFError, OSError):
        status = process.wait()
    cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    raise PipelineError(f"a process that watched cameras {cause}. If memory is short, lower {option('jobs')}.")


def _stop(workers: _Workers) -> None:
    for connection in workers:
        connection.close()
    deadline = time.monotonic() + _CLOSE_SECONDS
    try:
        for process in workers.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    finally:
        for process in workers.values():
            process.kill()
            process.wait()
