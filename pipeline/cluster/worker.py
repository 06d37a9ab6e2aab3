"""What runs on each GPU: one `Detector`, fed task after task."""

import pickle
import shutil
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.cluster.stores import File, Input, fetch, unreadable
from pipeline.detector import Detector
from pipeline.errors import PipelineError, require
from pipeline.results import Failure, Result
from pipeline.video import is_video

READERS = 64  # requests in flight to an object store, each of which takes tens of milliseconds
PIECE = 1024  # results that travel together


@dataclass(frozen=True)
class Job:
    model: str  # one of `files`
    files: dict[str, bytes]  # the model and its sidecar, so that machines need not have them
    options: dict[str, Any]
    stride: int


class Worker:
    """Tasks and results cross Ray Data pickled, so that it has nothing to convert."""

    def __init__(self, job: Any) -> None:
        self._job: Job = require("ray", "ray").get(job)
        self._detector: Detector | None = None

    def __call__(self, batch: Any) -> Iterator[Any]:
        table = require("pyarrow", "ray").table
        try:
            for task in batch["task"]:
                results = self._detect(pickle.loads(task.as_buffer()))
                while piece := list(islice(results, PIECE)):
                    yield table({"results": [pickle.dumps(piece, pickle.HIGHEST_PROTOCOL)]})
        except PipelineError as error:  # as a value, it reaches the user as one message
            yield table({"results": [pickle.dumps(error)]})

    def _open(self) -> Detector:
        if self._detector is None:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in self._job.files.items():
                    Path(folder, name).write_bytes(content)
                try:
                    self._detector = Detector(Path(folder, self._job.model), **self._job.options)
                except PipelineError as error:
                    raise PipelineError(f"on a worker: {str(error).replace(folder + '/', '')}") from error
            self._detector.warm_up()
        return self._detector

    def _detect(self, task: list[Input]) -> Iterator[Result]:
        if isinstance(first := task[0], File) and is_moving(first):
            yield from self._video(first)
            return
        remote = any(isinstance(entry, File) and entry.store is not None for entry in task)
        for entry, result in zip(task, self._open().stream(_ahead(task) if remote else map(fetch, task)), strict=True):
            result.source = entry.source
            yield result

    def _video(self, video: File) -> Iterator[Result]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(video.path)
            if video.store is not None:  # decoders need to seek
                path = Path(folder, f"video{path.suffix}")
                try:
                    with video.store.open_input_stream(video.path) as remote, path.open("wb") as local:
                        shutil.copyfileobj(remote, local, 1 << 24)
                except OSError as error:
                    yield unreadable(video, error)
                    return
            for result in self._open().stream([path], stride=self._job.stride):
                result.source = video.source
                yield result


def is_moving(entry: Input) -> bool:
    return isinstance(entry, File) and is_video(entry.path)


def _ahead(task: Iterable[Input]) -> Iterator[str | bytes | Failure]:
    """Fetch in order, with a bounded number of objects on their way."""
    with ThreadPoolExecutor(READERS) as readers:
        pending: deque[Future[str | bytes | Failure]] = deque()
        for entry in task:
            pending.append(readers.submit(fetch, entry))
            if len(pending) > 2 * READERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
