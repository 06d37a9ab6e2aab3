"""What a job tells its caller, while it runs and when it ends."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import command, option
from pipeline.job.options import JobOptions
from pipeline.models.files import export_again, is_checkpoint
from pipeline.results import Result
from pipeline.spec import MAX_CANDIDATES, Spec, Thresholds

if TYPE_CHECKING:
    from pipeline.tracking import Counts

MOST_SHRINKING = 4  # beyond which a picture counts as `shrunk`


@dataclass(slots=True)
class JobSummary:
    """A job in numbers. Those of a resumed job cover this run only, but for `failed`, `truncated` and `counts`."""

    backend: str | None = None  # None on Ray
    inputs: int | None = None  # images and frames to do in this run; None where that is not known beforehand
    has_video: bool = False  # or may have, if inputs are still to be read from a list
    is_live: bool = False
    records_errors: bool = False  # whether the output has a place for failures
    errors_path: Path | None = None  # that place, if it is a file
    passed_over: Counter[str] = field(default_factory=Counter)  # files that are no input, by kind

    images: int = 0
    frames: int = 0
    objects: int = 0
    failed: int = 0  # inputs with an error
    truncated: int = 0  # results that a limit which the caller did not set may have cut short
    truncation_fix: str | None = None  # what to do about those
    outages: int = 0  # how often a camera went away
    shrunk: int = 0  # images and frames that the model saw at less than a quarter of their size
    counts: "Counts | None" = None  # the totals at lines and in zones
    seconds: float = 0.0  # from the first input to the last result

    @property
    def is_complete(self) -> bool:
        """Whether every input has its whole result."""
        return not self.failed and not self.truncated


class JobObserver:
    """Follows a job, for example to show its progress. Both methods do nothing unless they are overridden."""

    shows_progress = False  # makes the job look up the lengths of videos, for `JobSummary.inputs`

    def started(self, summary: JobSummary) -> None:
        """The checks have passed and the model is loaded. The job keeps `summary` up to date from now on."""

    def add(self, result: Result) -> None:
        """One more image, frame or failure has been counted. It may yet be written, so do not change it."""


def truncation_fix(options: JobOptions, model: Path, spec: Spec, max_det: int, reached_max_det: bool) -> str:
    """How to get the objects that a limit has cut off. That is `max_det`, or else the model's list of candidates."""
    roomier = min(MAX_CANDIDATES, max(4 * max_det, Thresholds().max_det))
    raise_conf = f"Raise {option('conf')}"
    if reached_max_det and spec.tail == "runtime" and max_det < min(spec.candidates, MAX_CANDIDATES):
        return f"{raise_conf}, or make room with {option('max_det', roomier)}."
    crowded_out = spec.tail != "runtime" and options.classes  # other classes may have filled a baked list
    more_objects = reached_max_det and max_det < MAX_CANDIDATES
    more_candidates = spec.candidates < min(spec.anchors, MAX_CANDIDATES)
    if not (crowded_out or more_objects or more_candidates):
        return f"{raise_conf}, or use smaller tiles ({option('tile', 'SIZE')})."
    flags = ("--nms", "runtime", "--max-det", roomier)
    if is_checkpoint(model):
        return f"{raise_conf}, or make room and use the file that this writes: {command('export', model, *flags)}"
    then = "" if model.suffix.lower() == ".onnx" else " and build again"
    return f"{raise_conf}, or make room{then}: {export_again(model, *flags)}"
