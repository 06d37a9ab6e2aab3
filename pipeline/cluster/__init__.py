"""Detection on several GPUs or machines. Ray Data does the scheduling, the retries and the ordering."""

import logging
import math
import os
import pickle
import warnings
from collections.abc import Generator, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pipeline.cluster.session import Devices, check, session
from pipeline.cluster.stores import Input, expand
from pipeline.cluster.worker import Job, Worker, is_moving
from pipeline.errors import PipelineError, require
from pipeline.models.files import is_engine
from pipeline.results import Failure, Result
from pipeline.spec import sidecar_path

log = logging.getLogger("pipeline")

# Images in a task. A worker's pipeline fills and drains once for each, so a GPU needs over a hundred batches.
GPU_TASK, CPU_TASK = 4096, 128
RETRIES = 5  # of a task whose worker died; Ray's default would retry a file that kills every worker for ever


def stream(
    sources: Iterable[str | os.PathLike[str] | Failure],
    model: str | os.PathLike[str],
    detector_options: dict[str, Any] | None = None,
    devices: Devices = "all",
    address: str | None = None,
    *,
    stride: int = 1,
) -> Generator[Result, None, None]:
    """What `Detector(model, **detector_options).stream(sources)` yields, from a `Detector` on each GPU.

    Args:
        sources: files, and URIs of objects or folders in any store that pyarrow reads, such as s3://bucket/photos.
        model: an engine, or an ONNX file, which gets one CPU worker on each machine.
        devices: "all", or the numbers of this machine's GPUs.
        address: the HOST:PORT of a Ray cluster, or "auto". Without it, a private Ray runs for the length of the job.
    """
    require("ray", "ray")
    path, address = Path(model), None if address == "local" else address
    gpus = check(path, devices, address)
    inputs = expand(sources)
    files = {file.name: file.read_bytes() for file in (path, sidecar_path(path)) if file.exists()}
    job = Job(path.name, files, detector_options or {}, stride)
    return _run(inputs, job, is_engine(path), gpus, address)


def _run(
    inputs: list[Input], job: Job, on_gpu: bool, gpus: Sequence[int], address: str | None
) -> Generator[Result, None, None]:
    if not inputs:
        return
    with session(address, gpus) as ray:
        count, needs = _workers(ray, on_gpu)
        # Several tasks for each worker, so that none stands idle for long at the end.
        tasks = _tasks(inputs, min(GPU_TASK if on_gpu else CPU_TASK, math.ceil(len(inputs) / (4 * count))))
        count = min(count, len(tasks))
        log.info("Running on Ray with %d %s worker%s", count, "GPU" if on_gpu else "CPU", "s" * (count > 1))

        rows = _dataset(ray, tasks, job, count, needs)
        try:
            for block in rows.iter_batches(batch_size=None, batch_format="pyarrow"):
                for piece in block["results"]:
                    results = pickle.loads(piece.as_buffer())
                    if isinstance(results, PipelineError):
                        raise results
                    yield from results
        except ray.exceptions.RayError as error:
            raise PipelineError(
                f"a Ray worker failed: {' '.join(str(error).split())[-500:]} Check that every machine has this "
                "package, in this version, and enough memory."
            ) from error


def _dataset(ray: Any, tasks: list[list[Input]], job: Job, count: int, needs: dict[str, float]) -> Any:
    rows = ray.data.from_items([{"task": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    context = rows.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    if any(is_moving(task[0]) for task in tasks):
        context.execution_no_progress_timeout_s = -1  # a long video is one long task
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # no other way bounds the retries
        return rows.map_batches(
            Worker,
            fn_constructor_args=(ray.put(job),),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=count, max_size=count),
            max_task_retries=RETRIES,
            **needs,
        )


def _workers(ray: Any, on_gpu: bool) -> tuple[int, dict[str, float]]:
    """How many workers there is room for, and what each needs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if on_gpu else "CPU"
    amounts = [int(node[kind]) for node in nodes if node.get(kind, 0) >= 1]
    if not amounts:
        raise PipelineError(f"the Ray cluster has no {kind}. Add a machine with one (engines need GPUs, ONNX CPUs).")
    # On the CPU one Detector uses all the cores of its machine.
    return (sum(amounts), {"num_gpus": 1}) if on_gpu else (len(amounts), {"num_cpus": min(amounts)})


def _tasks(inputs: list[Input], size: int) -> list[list[Input]]:
    """Runs of `size` images. A video is a task of its own."""
    tasks = []
    for moving, group in groupby(inputs, is_moving):
        run, step = list(group), 1 if moving else size
        tasks += [run[start : start + step] for start in range(0, len(run), step)]
    return tasks
