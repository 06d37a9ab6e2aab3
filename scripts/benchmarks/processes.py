"""Running commands, and measuring whole processes."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from typing import IO, Any, NamedTuple


class StartUp(NamedTuple):
    """Milliseconds from the start of a process."""

    first_result_ms: float
    whole_ms: float


def _python(words: tuple[object, ...]) -> list[str]:
    return [sys.executable, *map(str, words)]


def run_python(*words: object, stdout: int | IO[bytes] = subprocess.PIPE) -> "subprocess.CompletedProcess[str]":
    """Run Python with these arguments. Exit status 1, which says that some inputs failed, is no error."""
    done = subprocess.run(_python(words), stdout=stdout, stderr=subprocess.PIPE, text=True)
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        raise RuntimeError(f"{' '.join(map(str, words))}: exit {done.returncode}: {done.stderr[-1500:]}")
    return done


def new_process() -> ProcessPoolExecutor:
    """One process that shares no imports and no CUDA state with this one. It starts with its first task."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def time_start_up(*words: object) -> StartUp:
    """Time Python with these arguments to its first record or line of help, and to its end."""
    start = time.perf_counter()
    with subprocess.Popen(_python(words), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        arrivals = [time.perf_counter() for line in process.stdout if b"{" in line or b"usage" in line]
    end = time.perf_counter()
    if process.returncode or not arrivals:
        raise RuntimeError(f"{process.args!r} gave no result")
    return StartUp(1000 * (arrivals[0] - start), 1000 * (end - start))


def watch_memory(*words: object, after_records: Collection[int]) -> dict[str, Any]:
    """Run Python with these arguments, and note its MiB on the host and on GPU 0 after so many lines of output."""
    import psutil
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    levels = {}
    records = 0
    with subprocess.Popen(_python(words), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        for _ in process.stdout:
            records += 1
            if records in after_records:
                gpu_bytes = {user.pid: user.usedGpuMemory for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
                levels[f"after {records}"] = {
                    "host_mib": psutil.Process(process.pid).memory_info().rss >> 20,
                    "gpu_mib": gpu_bytes.get(process.pid, -1) >> 20,  # -1 where a container hides its id
                }
    return {**levels, "records": records, "exit": process.returncode}
