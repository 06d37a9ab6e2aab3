"""What runs on each GPU: one `Detector`, fed task after task."""

import io
import pickle
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.cluster.stores import File, Input, fetch, unreadable
from pipeline.concurrency import look_ahead
from pipeline.detector import Detector
from pipeline.errors import PipelineError, options_spelled, require
from pipeline.images.pages import holds_pages
from pipeline.results import Detections, Failure, Result

_READERS = 64  # requests in flight to an object store, each of which takes tens of milliseconds
_RESULTS_PER_ROW = 1024
_COPY_BYTES = 1 << 24


@dataclass(frozen=True)
class WorkerSettings:
    model: str  # one of `files`
    files: dict[str, bytes]  # the model and its sidecar, so that machines need not have them
    detector_options: dict[str, Any]
    stream_options: dict[str, Any]  # for videos
    spelling: Callable[[str, object], str]  # how the caller writes options, for messages


class _Fetched(NamedTuple):
    entry: Input
    content: str | bytes | Failure


class Worker:
    """A Ray Data actor. Tasks and results cross Ray pickled, so that it has nothing to convert."""

    def __init__(self, settings_reference: Any) -> None:
        self._settings: WorkerSettings = require("ray", "ray").get(settings_reference)
        self._loaded: Detector | None = None

    def __call__(self, batch: Any) -> Iterator[Any]:
        """From a table of tasks to tables whose rows each hold a list of results, or the error that ends the job."""
        table = require("pyarrow", "ray").table
        try:
            with options_spelled(self._settings.spelling):
                for task in batch["task"]:
                    results = self._detect(pickle.loads(task.as_buffer()))
                    while row := list(islice(results, _RESULTS_PER_ROW)):
                        yield table({"results": [pickle.dumps(row, pickle.HIGHEST_PROTOCOL)]})
        except PipelineError as error:  # as a value, it reaches the user as one message
            yield table({"results": [pickle.dumps(error)]})

    def _detect(self, task: list[Input]) -> Iterator[Result]:
        """The results of one video, or of a run of images."""
        first = task[0]
        if isinstance(first, File) and first.is_video:
            return self._detect_in_video(first)
        if any(isinstance(entry, File) and entry.store is not None for entry in task):
            return self._detect_in_objects(task)
        return self._detect_in_files(task)

    def _detect_in_files(self, task: list[Input]) -> Iterator[Result]:
        results = self._detector().stream([fetch(entry) for entry in task])
        for entry, result in zip(task, results, strict=True):
            result.source = entry.source
            yield result

    def _detect_in_objects(self, task: list[Input]) -> Iterator[Result]:
        with ThreadPoolExecutor(_READERS) as readers:
            contents = look_ahead((readers.submit(fetch, entry) for entry in task), depth=2 * _READERS)
            # Only its content shows that an object is an animation, or has pages.
            for have_pages, run in groupby(map(_Fetched, task, contents), _has_pages):
                if have_pages:
                    for fetched in run:
                        yield from self._detect_in_pages(fetched)
                else:
                    yield from self._detect_in_stills(run)

    def _detect_in_stills(self, stills: Iterable[_Fetched]) -> Iterator[Result]:
        sources: deque[str | None] = deque()

        def contents() -> Iterator[str | bytes | Failure]:
            for still in stills:
                sources.append(still.entry.source)
                yield still.content

        for result in self._detector().stream(contents()):
            result.source = sources.popleft()
            yield result

    def _detect_in_video(self, video: File) -> Iterator[Result]:
        if video.store is None:
            yield from self._detect_in_frames(Path(video.path), video.source)
            return
        with tempfile.TemporaryDirectory() as folder:  # decoders need to seek
            copy = Path(folder, f"video{Path(video.path).suffix}")
            try:
                with video.store.open_input_stream(video.path) as remote, copy.open("wb") as local:
                    shutil.copyfileobj(remote, local, _COPY_BYTES)
            except OSError as error:
                yield unreadable(video, error)
                return
            yield from self._detect_in_frames(copy, video.source)

    def _detect_in_pages(self, fetched: _Fetched) -> Iterator[Result]:
        assert isinstance(fetched.content, bytes)
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "pages")
            copy.write_bytes(fetched.content)
            yield from self._detect_in_frames(copy, fetched.entry.source)

    def _detect_in_frames(self, path: Path, source: str | None) -> Iterator[Result]:
        for result in self._detector().stream([path], **self._settings.stream_options):
            if isinstance(result, Detections):
                result.overlay = None  # only for drawing, and larger than the rest
            result.source = source
            yield result

    def _detector(self) -> Detector:
        """Load the model on first use, where an error can be sent back as a result."""
        if self._loaded is None:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in self._settings.files.items():
                    Path(folder, name).write_bytes(content)
                try:
                    self._loaded = Detector(Path(folder, self._settings.model), **self._settings.detector_options)
                except PipelineError as error:
                    cause = str(error).replace(folder + "/", "")
                    raise PipelineError(f"on a worker: {cause}") from error
            self._loaded.warm_up()
        return self._loaded


def _has_pages(fetched: _Fetched) -> bool:
    return isinstance(fetched.content, bytes) and holds_pages(io.BytesIO(fetched.content))
