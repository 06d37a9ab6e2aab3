"""What a detection job is asked to do."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pipeline.classes import Conf
from pipeline.errors import PipelineError, option

FormatName = Literal["jsonl", "csv", "coco", "coco-dataset", "yolo", "mot"]
FORMAT_NAMES = get_args(FormatName)

_PLACES = ("out", "draw", "files_from", "crops", "counts")
_URL_START = re.compile(r"\s*([a-z][a-z0-9+]+:)/", re.IGNORECASE)  # `pathlib` leaves one slash, and C: is a drive


@dataclass(frozen=True)
class JobOptions:
    """The options of `run_job`, named as the flags of `detect`. Paths may also be given as strings.

    Attributes:
        sources: images, videos, folders, globs, URLs of streams, and webcams.
        model: a checkpoint, an ONNX file or an engine; by default the newest that fits in ./weights.
        out: the file for the results, or the folder for YOLO labels.
        format: by default "csv" for an `out` that ends in .csv, and else "jsonl".
        draw: a folder for the inputs with their detections drawn on.
        resume: continue the job that was writing `out`.
        overwrite: also replace files that we did not write, that have been changed, or whose job is unfinished.
        conf, iou, max_det, agnostic, classes, batch, bit_depth, decoder, tile, tile_overlap: as for `Detector`.
        stride: use every Nth frame of a video.
        device: "auto", "cpu", a GPU's number, a list of them, or "all".
        ray: the address of a Ray cluster to run on.
        files_from: a text file with one more input on each line, or "-" for stdin.
        crops: a folder for a JPEG of each object.
        labels_only: write a dataset's labels without its images or frames.
        track: give each object a `track_id`. Lines, zones and the format "mot" imply it.
        line, zone: where to count, as `Detector.stream` takes its `lines` and `zones`.
        counts: a JSON file for the totals at those.
        fps: the rate at which the images of a tracked folder were taken.
        jobs: how many processes watch the cameras. By default, on a GPU, as many as they need and memory allows.
    """

    sources: Sequence[str] = ()
    model: Path | None = None
    out: Path | None = None
    format: FormatName | None = None
    draw: Path | None = None
    resume: bool = False
    overwrite: bool = False
    conf: Conf = None
    iou: float | None = None
    max_det: int | None = None
    agnostic: bool | None = None
    classes: Sequence[str | int] | None = None
    stride: int = 1
    bit_depth: int | None = None
    device: str | int | list[int] = "auto"
    batch: int | None = None
    decoder: str = "auto"
    ray: str | None = None
    files_from: Path | None = None
    crops: Path | None = None
    labels_only: bool = False
    tile: bool | int | None = None
    tile_overlap: float | None = None
    track: bool = False
    line: Sequence[Any] = ()
    zone: Sequence[Any] = ()
    counts: Path | None = None
    fps: float | None = None
    jobs: int | None = None

    def __post_init__(self) -> None:
        sources: Any = self.sources
        if isinstance(sources, str | os.PathLike):
            sources = [sources]
        object.__setattr__(self, "sources", tuple(map(os.fspath, sources)))
        self._check_places()
        for name in ("model", *_PLACES):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, Path(getattr(self, name)))
        if not (self.sources or self.files_from):
            raise PipelineError("there is nothing to detect in. Name an image, a video or a folder.")
        if self.format not in (None, *FORMAT_NAMES):
            raise PipelineError(f"{option('format')} must be one of {', '.join(FORMAT_NAMES)}, not {self.format!r}.")
        for name, value in (("stride", self.stride), ("jobs", self.jobs)):
            if value is not None and value < 1:
                raise PipelineError(f"{option(name)} must be at least 1, not {value}.")
        if self.counts and not self.has_regions:
            fix = f"Add {option('line')} or {option('zone')}"
            raise PipelineError(f"{option('counts')} holds what was counted at lines and in zones. {fix}.")
        if self.fps is not None and not self.tracks:
            raise PipelineError(f"{option('fps')} is for tracking. Add {option('track', True)}, or leave it out.")
        if self.labels_only and self.format not in ("yolo", "coco-dataset"):
            datasets = f"{option('format', 'yolo')} and {option('format', 'coco-dataset')}"
            raise PipelineError(f"{option('labels_only', True)} is for {datasets}. Leave it out.")

    def _check_places(self) -> None:
        """Refuse what `Path` would silently turn into something else: a URL, or a folder's name for a file."""
        for name in _PLACES:
            text = os.fspath(getattr(self, name) or "")
            url = _URL_START.match(text)
            if url and not Path(url[1]).is_dir():
                raise PipelineError(f"{option(name)} takes a path on this machine, not a URL. Name one.")
            takes_file = name == "counts" or (name == "out" and self.format != "yolo")
            if takes_file and text.endswith(("/", os.sep)) and not Path(text).is_dir():
                raise PipelineError(f"{option(name)} takes a file, and {text} is a folder's name. Add the file's.")

    @property
    def has_regions(self) -> bool:
        """Whether there is a line or a zone to count at."""
        return len(self.line) + len(self.zone) > 0

    @property
    def tracks(self) -> bool:
        """Whether objects are tracked."""
        return self.track or self.has_regions or self.format == "mot"

    @property
    def format_name(self) -> FormatName:
        """The format that is written."""
        if self.format:
            return self.format
        return "csv" if self.out and self.out.suffix.lower() == ".csv" else "jsonl"

    @property
    def uses_ray(self) -> bool:
        """Whether the job is spread over several devices or machines."""
        return self.ray is not None or self.device == "all" or isinstance(self.device, list)

    def detector_options(self) -> dict[str, Any]:
        """All keywords of `Detector` but the device."""
        names = (
            "conf",
            "iou",
            "max_det",
            "agnostic",
            "classes",
            "batch",
            "bit_depth",
            "decoder",
            "tile",
            "tile_overlap",
        )
        return {name: getattr(self, name) for name in names}

    def tracking_options(self) -> dict[str, Any]:
        """The keywords of `Detector.stream` for tracking, but for `fps`."""
        return {"track": self.tracks, "lines": self.line, "zones": self.zone}
