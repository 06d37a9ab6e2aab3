"""Detection on several GPUs or machines. Ray Data does the scheduling, the retries and the ordering."""

import logging
import math
import os
import pickle
import warnings
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pipeline import errors
from pipeline.cluster.checks import Devices, check_address, choose_gpus
from pipeline.cluster.connection import connected
from pipeline.cluster.stores import File, Input, Sources, expand
from pipeline.cluster.worker import Worker, WorkerSettings
from pipeline.errors import PipelineError, require
from pipeline.models.cache import runnable_model
from pipeline.models.files import is_engine
from pipeline.results import Result
from pipeline.spec import sidecar_path

log = logging.getLogger("pipeline")

# A worker's pipeline fills and drains once for each task, so a GPU needs over a hundred batches in one.
_GPU_TASK_IMAGES = 4096
_CPU_TASK_IMAGES = 128
_TASKS_PER_WORKER = 4  # at least, so that none stands idle for long at the end
_RETRIES = 5  # of a task whose worker died; Ray's default would retry a file that kills every worker for ever


def stream(
    sources: Sources,
    model: str | os.PathLike[str],
    detector_options: dict[str, Any] | None = None,
    devices: Devices = "all",
    address: str | None = None,
    *,
    stride: int = 1,
    track: bool = False,
    lines: Sequence[Any] = (),
    zones: Sequence[Any] = (),
) -> Generator[Result, None, None]:
    """Yield what `Detector(model, **detector_options).stream(sources)` does, from a `Detector` on each GPU.

    Args:
        sources: one or many of: files, folders, globs, and URIs of objects or folders in any store that pyarrow reads,
            such as s3://bucket/photos.
        model: as for `Detector`. An ONNX file gets one CPU worker on each machine. See `model_for_workers`.
        detector_options: keywords for each `Detector`, such as {"conf": 0.5}.
        devices: "all", or the numbers of this machine's GPUs.
        address: the HOST:PORT of a Ray cluster, or "auto". Without it, a private Ray runs for the length of the job.
        stride, track, lines, zones: as for `Detector.stream`. Only videos can be tracked.

    Raises:
        PipelineError: at once, if the arguments do not go together or a store cannot be listed; while iterating, if
            Ray cannot start, or a worker cannot load the model or keeps dying.
    """
    path = model_for_workers(model, devices, address, (detector_options or {}).get("batch"))
    if address == "local":
        address = None
    gpus = choose_gpus(path, devices, address)
    if address is not None:
        check_address(address)
    inputs = expand(sources)
    stream_options = {"stride": stride, "track": track, "lines": lines, "zones": zones}
    tracks = track or len(lines) or len(zones)
    if tracks and any(isinstance(entry, File) and not entry.is_video for entry in inputs):
        raise PipelineError("Ray shares images out among workers, so it tracks only videos. Use one device for images.")
    files = {file.name: file.read_bytes() for file in (path, sidecar_path(path)) if file.exists()}
    settings = WorkerSettings(path.name, files, detector_options or {}, stream_options, errors.current_spelling())
    return _run(inputs, settings, is_engine(path), gpus, address)


def model_for_workers(
    model: str | os.PathLike[str], devices: Devices, address: str | None, batch: int | None = None
) -> Path:
    """The ONNX file or engine to send to the workers. A checkpoint is exported, and built for this machine's GPU."""
    require("ray", "ray")
    device: object = "cpu" if devices == "cpu" else "auto"
    if not isinstance(devices, str) and len(devices) and address in (None, "local"):
        device = devices[0]
    return runnable_model(model, device, batch=batch)


def _run(
    inputs: list[Input], settings: WorkerSettings, on_gpu: bool, gpus: Sequence[int], address: str | None
) -> Generator[Result, None, None]:
    if not inputs:
        return
    resource = "GPU" if on_gpu else "CPU"
    most_images = _GPU_TASK_IMAGES if on_gpu else _CPU_TASK_IMAGES
    with connected(address, gpus) as ray:
        workers, needs = _room_for_workers(ray, resource)
        even_share = math.ceil(len(inputs) / (_TASKS_PER_WORKER * workers))
        tasks = _tasks(inputs, min(most_images, even_share))
        workers = min(workers, len(tasks))
        log.info("Running on Ray with %d %s %s", workers, resource, "worker" if workers == 1 else "workers")

        dataset = _dataset(ray, tasks, settings, workers, needs)
        try:
            yield from _results(dataset)
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[-500:]
            raise PipelineError(
                f"a Ray worker failed: {cause} Check that every machine has this package, in this version, and "
                "enough memory."
            ) from error


def _room_for_workers(ray: Any, resource: str) -> tuple[int, dict[str, float]]:
    """How many workers there is room for, and what each needs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    amounts = [int(node[resource]) for node in nodes if node.get(resource, 0) >= 1]
    if not amounts:
        raise PipelineError(
            f"the Ray cluster has no {resource}. Add a machine with one (engines need GPUs, ONNX CPUs)."
        )
    if resource == "GPU":
        return sum(amounts), {"num_gpus": 1}
    return len(amounts), {"num_cpus": min(amounts)}  # one Detector uses all the cores of its machine


def _tasks(inputs: list[Input], images_per_task: int) -> list[list[Input]]:
    """Cut the inputs into runs of images. A video is a task of its own."""
    tasks = []
    for are_videos, group in groupby(inputs, _is_video):
        run = list(group)
        size = 1 if are_videos else images_per_task
        tasks += [run[start : start + size] for start in range(0, len(run), size)]
    return tasks


def _is_video(entry: Input) -> bool:
    return isinstance(entry, File) and entry.is_video


def _dataset(
    ray: Any, tasks: list[list[Input]], settings: WorkerSettings, workers: int, needs: dict[str, float]
) -> Any:
    """The lazy Ray dataset of the workers' results."""
    dataset = ray.data.from_items([{"task": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a video, or large pictures in tiles, can make a task take hours
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # no other way bounds the retries
        return dataset.map_batches(
            Worker,
            fn_constructor_args=(ray.put(settings),),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
            max_task_retries=_RETRIES,
            **needs,
        )


def _results(dataset: Any) -> Iterator[Result]:
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        for row in block["results"]:
            results = pickle.loads(row.as_buffer())
            if isinstance(results, PipelineError):
                raise results
            yield from results
