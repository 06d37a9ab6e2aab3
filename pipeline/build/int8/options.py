"""What a user can choose about quantisation. This module is light, so that `build --help` can give the defaults."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pipeline import demo
from pipeline.errors import PipelineError, option
from pipeline.spec import Spec

Method = Literal["mse", "percentile", "max", "entropy"]
METHODS: tuple[Method, ...] = get_args(Method)
Progress = Callable[[str, int, int], None]  # a stage's name, its steps done, and their total

LEAST_IMAGES = 4  # some to calibrate on, and some to check with
ADVISED_IMAGES = 100


def no_progress(stage: str, done: int, total: int) -> None:
    """A `Progress` that shows nothing."""


@dataclass(frozen=True)
class Int8Options:
    """The INT8 options of `build_engine`, under its names, and where the result is kept."""

    calib: Path  # a folder, a data.yaml or a video
    calib_method: Method = "mse"
    calib_images: int = 512
    max_float: float = 0.25  # the share of the quantisable work that may stay in float for accuracy's sake
    no_guard: bool = False
    calibration_file: Path | None = None  # keeps the calibration for the next build
    overwrite: bool = False
    progress: Progress = no_progress

    def __post_init__(self) -> None:
        if not self.calib.exists():
            given = option("calib", str(self.calib))
            raise PipelineError(f"{given} does not exist. Name a folder of images, a data.yaml or a video.")
        if self.calib_method not in METHODS:
            choices = ", ".join(METHODS)
            raise PipelineError(f"{option('calib_method')} must be one of {choices}, not {self.calib_method!r}")
        if self.calib_images < LEAST_IMAGES:
            raise PipelineError(f"{option('calib_images')} must be at least {LEAST_IMAGES}, not {self.calib_images}")
        if not 0 <= self.max_float < 1:
            raise PipelineError(f"{option('max_float')} must be at least 0 and under 1, not {self.max_float}")


def int8_options(model_path: Path, spec: Spec, calib: str | os.PathLike[str] | None, **given: Any) -> Int8Options:
    """The options for calibrating an ONNX file, with defaults for those that are None."""
    source = usual_folder(model_path, spec) if calib is None else Path(calib)
    if source is None:
        raise PipelineError(
            f"INT8 needs calibration images, and there is no ./calib or ./images. Give {option('calib', 'DIR')}, "
            f"a folder of {ADVISED_IMAGES} or more images like those that the model will see, a data.yaml or a video."
        )
    chosen = {name: value for name, value in given.items() if value is not None}
    return Int8Options(source, calibration_file=model_path.with_suffix(".calib.json"), **chosen)


def usual_folder(model_path: Path, spec: Spec) -> Path | None:
    """The folder in which a user keeps images for this model, if there is one."""
    usual = [Path("calib"), Path("images")]
    if spec.origin.sha256 == demo.SHA256:  # other models fire on the generated scenes too, and would be misled
        usual += [place / demo.SAMPLES / "images" for place in (Path(), *model_path.absolute().parents)]
    return next((folder for folder in usual if folder.is_dir()), None)
