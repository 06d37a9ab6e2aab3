"""What an output format is given, and what it has to do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.outputs.folders import InputNames
from pipeline.outputs.pictures import PictureFolder
from pipeline.outputs.resume import Progress
from pipeline.results import Result
from pipeline.spec import Task


@dataclass(frozen=True)
class FormatContext:
    """The job that a format writes for."""

    class_names: tuple[str, ...]
    task: Task
    inputs: InputNames
    out: Path | None = None  # None for a stream, such as stdout
    overwrite: bool = False
    keeps_frames: bool = False  # the results of a video come with their pixels
    has_video: bool = False
    tracks: bool = False  # objects have a `track_id`
    labels_only: bool = False  # a dataset gets no images
    keypoints: int = 0  # of each object
    draw: Path | None = None  # the folder for drawings
    bit_depth: int | None = None


class Format(ABC):
    """Turns results into the bytes of a results file: a head, a piece for each result, and a tail.

    `ResultsFile` does the writing and the resuming. Only a format with further files needs more than `encode`.
    """

    head = b""
    separator = b""  # between pieces that are not empty
    tail = b""
    piece_ending = b"\n"  # the last bytes of every piece; resuming tells by them whether the file was edited
    lists_every_result = False  # each result is one JSON line with its source, so the journal need not list them
    group = 1  # results that `encode_group` should get at once

    def __init__(self, context: FormatContext) -> None:
        """May refuse the job, but changes no file."""
        self.path = context.out  # of the results file
        self.errors_path = context.out  # where failures and truncated results are recorded
        self.records_errors = True
        self.note: Any = None  # plain data about the latest result, for its `Step` on resuming; needs group 1
        self.pictures: PictureFolder | None = None  # the images of a dataset; known after `prepare`

    @abstractmethod
    def encode(self, result: Result) -> bytes:
        """The piece for one image, frame or failure, which may be empty."""

    def encode_group(self, results: Sequence[Result]) -> list[bytes]:
        """The pieces for several results."""
        return list(map(self.encode, results))

    def prepare(self, progress: Progress) -> None:  # noqa: B027
        """Learn what the job has done and has yet to do. May refuse the job, but changes no file."""

    def begin(self) -> None:  # noqa: B027
        """Called before the first `encode`. From now on, earlier results may be replaced."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last result of a job that was not cut off."""

    def close(self) -> None:  # noqa: B027
        """Called however the job ends."""
