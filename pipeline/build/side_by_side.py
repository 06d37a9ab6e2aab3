"""Filling the timing cache from several processes, so that the build itself finds its kernels timed.

TensorRT times one layer after the other, on one core, and mostly waits for its compiler.
"""

import hashlib
import logging
import math
import pickle
import subprocess
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.build import monitor
from pipeline.build.builder import Settings
from pipeline.build.forms import FormedGraph
from pipeline.build.parts import Part, cut_into_parts
from pipeline.concurrency import cores
from pipeline.environment import available_memory, is_jetson
from pipeline.files import cache_dir
from pipeline.graph.shapes import Profile
from pipeline.models.subcommand import child_environment

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

log = logging.getLogger("pipeline")

_FEWEST_PARTS = 4  # with fewer, starting the processes takes longer than it saves
_MOST_JOBS = 8  # more take longer to start, and disturb each other's timings more
# What one process needs. On the GPU, that is besides its tensors, which TensorRT holds in several layouts.
_HOST_BYTES = 4 << 30
_GPU_BYTES = 2 << 30
_GPU_BYTES_PER_INPUT_VALUE = 32


def time_side_by_side(formed: FormedGraph, profile: Profile, settings: Settings, gpu: "Gpu") -> None:
    """Add the timings of a graph's parts to the timing cache. Whatever fails here is left to the build itself."""
    if settings.timing_cache is None or not settings.opt_level or settings.jobs == 1:
        return
    record = _Record(settings)
    parts = [part for part in cut_into_parts(formed, profile) if part.fingerprint not in record.timed]
    if len(parts) < _FEWEST_PARTS:
        return
    jobs = min(settings.jobs or _jobs_that_fit(parts, gpu), len(parts))
    if jobs > 1:
        log.info("Timing kernels for %d parts of the network, %d at a time", len(parts), jobs)
        _time_parts(parts, jobs, settings, gpu.ordinal, record)


def _jobs_that_fit(parts: list[Part], gpu: "Gpu") -> int:
    if is_jetson():  # its GPU is the limit, and has no memory of its own
        return 1
    largest = max(sum(math.prod(sizes.most) for sizes in part.profile.values()) for part in parts)
    free, _ = gpu.memory()
    on_gpu = free // (_GPU_BYTES + _GPU_BYTES_PER_INPUT_VALUE * largest)
    return min(cores(), _MOST_JOBS, on_gpu, available_memory() // _HOST_BYTES)


class _Record:
    """The fingerprints of the parts that a timing cache holds. TensorRT's own keys cannot be read."""

    def __init__(self, settings: Settings) -> None:
        assert settings.timing_cache
        key = (settings.timing_cache.resolve(), settings.precision, settings.opt_level, settings.workspace_mib)
        self._path = cache_dir() / "timing" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.parts"
        self.timed: set[str] = set()
        with suppress(OSError):  # a read-only home costs only time
            if not settings.timing_cache.exists():
                self._path.unlink()
            self.timed = set(self._path.read_text().split())

    def add(self, part: Part) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                print(part.fingerprint, file=file)


def _time_parts(parts: list[Part], jobs: int, settings: Settings, device: int, record: _Record) -> None:
    waiting = deque(parts)
    done: list[Part] = []

    def keep_timing(worker: "subprocess.Popen[bytes]") -> None:
        assert worker.stdin and worker.stdout
        with suppress(IndexError, OSError, EOFError):  # no part is left, or the process has died
            while True:
                part = waiting.popleft()
                pickle.dump((part, settings, device), worker.stdin)
                worker.stdin.flush()
                fault = pickle.load(worker.stdout)
                done.append(part)
                if fault:
                    log.debug("A part was not timed: %s", fault)
                else:
                    record.add(part)
        worker.kill()
        worker.communicate()

    start = time.monotonic()
    total = sum(part.layers for part in parts)
    workers: list[subprocess.Popen[bytes]] = []
    with ThreadPoolExecutor(jobs) as threads:
        try:
            workers.extend(_start_worker() for _ in range(jobs))
            futures = [threads.submit(keep_timing, worker) for worker in workers]
            while wait(futures, monitor.HEARTBEAT_SECONDS).not_done:
                layers = monitor.Layers(sum(part.layers for part in done), total, start)
                log.info("%s", monitor.status(time.monotonic() - start, layers))
        finally:
            for worker in workers:
                worker.kill()
    log.info("That took %.0f s. Now building the whole network.", time.monotonic() - start)


def _start_worker() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", "pipeline.build.part_timer"],
        cwd=Path(__file__).parents[2],  # `-m` imports from the working folder first
        env=child_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if log.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
    )
