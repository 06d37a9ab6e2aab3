"""What a user can choose about quantisation."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    folder: Path  # of calibration images
    method: str = "mse"  # a key of `ranges.METHODS`
    max_images: int = 512
    max_float: float = 0.25  # the share of the quantisable work that may stay in float for accuracy's sake
    guard: bool = True
    store: Path | None = None  # where the calibration is kept for the next build
