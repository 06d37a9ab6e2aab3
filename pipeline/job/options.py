"""What a detection job is asked to do."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pipeline.errors import PipelineError, option

FormatName = Literal["jsonl", "csv", "coco", "yolo"]
FORMAT_NAMES = get_args(FormatName)


@dataclass(frozen=True)
class JobOptions:
    """The options of `run_job`, named as the flags of `detect`. Paths may also be given as strings.

    Attributes:
        sources: images, videos, folders, globs, URLs of streams, and webcams.
        model: an engine or an ONNX file; by default the newest that fits in ./weights.
        out: the file for the results, or the folder for YOLO labels.
        format: by default "csv" for an `out` that ends in .csv, and else "jsonl".
        draw: a folder for the inputs with their detections drawn on.
        resume: continue the job that was writing `out`.
        overwrite: also replace files that we did not write, that have been changed, or whose job is unfinished.
        conf, iou, max_det, agnostic, classes, batch, bit_depth, decoder: as for `Detector`.
        stride: use every Nth frame of a video.
        device: "auto", "cpu", a GPU's number, a list of them, or "all".
        ray: the address of a Ray cluster to run on.
    """

    sources: Sequence[str]
    model: Path | None = None
    out: Path | None = None
    format: FormatName | None = None
    draw: Path | None = None
    resume: bool = False
    overwrite: bool = False
    conf: float | None = None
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

    def __post_init__(self) -> None:
        sources: Any = self.sources
        if isinstance(sources, str | os.PathLike):
            sources = [sources]
        object.__setattr__(self, "sources", tuple(map(os.fspath, sources)))
        for name in ("model", "out", "draw"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, Path(getattr(self, name)))
        if not self.sources:
            raise PipelineError("there is nothing to detect in. Name an image, a video or a folder.")
        if self.format not in (None, *FORMAT_NAMES):
            raise PipelineError(f"{option('format')} must be one of {', '.join(FORMAT_NAMES)}, not {self.format!r}.")
        if self.stride < 1:
            raise PipelineError(f"{option('stride')} must be at least 1, not {self.stride}.")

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

    def thresholds(self) -> dict[str, Any]:
        """The keywords of `Detector` that override the model's thresholds."""
        return {"conf": self.conf, "iou": self.iou, "max_det": self.max_det, "agnostic": self.agnostic}

    def detector_options(self) -> dict[str, Any]:
        """All keywords of `Detector` but the device."""
        others = {"classes": self.classes, "batch": self.batch, "bit_depth": self.bit_depth, "decoder": self.decoder}
        return self.thresholds() | others
