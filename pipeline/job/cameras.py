"""Sharing many cameras out among processes, since one interpreter follows only a few hundred live frames a second.

Each process reads, detects and tracks its own cameras, and sends the results here to be counted and written.
"""

import logging
import math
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

from pipeline.backends import choose_gpu
from pipeline.concurrency import cores
from pipeline.environment import available_memory
from pipeline.errors import PipelineError, current_spelling, option
from pipeline.gpu.opening import open_gpu
from pipeline.job.model import RunningModel
from pipeline.job.options import JobOptions
from pipeline.models.subcommand import child_environment
from pipeline.results import Detections, Result
from pipeline.video import public_name

log = logging.getLogger("pipeline")

_CAMERAS_PER_PROCESS = 25
_MOST_PROCESSES = 4  # they take turns on the GPU, and with eight each waits too long for its turn
_HOST_BYTES = 2 << 30  # that a process needs, besides its cameras
_GPU_BYTES = 3 << 30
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


def process_count(cameras: int, model: RunningModel, options: JobOptions) -> int:
    """How many processes are to watch so many cameras: as asked, or as they need and cores and memory allow."""
    if options.jobs:
        return min(options.jobs, cameras)
    assert not isinstance(options.device, list)
    ordinal = choose_gpu(model.path, options.device)
    if ordinal is None:  # the network is the limit, and has all cores already
        return 1
    free_gpu_bytes, _ = open_gpu(ordinal).memory()
    return _processes_that_fit(cameras, free_gpu_bytes)


def _processes_that_fit(cameras: int, free_gpu_bytes: int) -> int:
    wanted = math.ceil(cameras / _CAMERAS_PER_PROCESS)
    room = min(cores() // 2, available_memory() // _HOST_BYTES, free_gpu_bytes // _GPU_BYTES)
    return max(1, min(wanted, room, _MOST_PROCESSES))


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
