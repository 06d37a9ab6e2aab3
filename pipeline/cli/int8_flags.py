"""The flags of `build` that concern INT8 alone."""

import argparse
from pathlib import Path

from pipeline import demo
from pipeline.build.int8 import Options
from pipeline.errors import PipelineError
from pipeline.spec import Spec

METHODS = ("mse", "percentile", "max", "entropy")
_FLAGS = ("--calib", "--calib-method", "--calib-images", "--max-float", "--no-guard")
_SAMPLES = Path(__file__).resolve().parents[2] / "samples" / "images"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("INT8").add_argument
    add("--calib", type=Path, metavar="DIR", help="calibration images (default: ./calib, else ./images)")
    add("--calib-method", choices=METHODS, help=f"how ranges are chosen (default: {Options.method})")
    add("--calib-images", type=int, metavar="N", help=f"use at most N of them (default: {Options.max_images})")
    add(
        "--max-float",
        type=float,
        metavar="SHARE",
        help=f"share of the work that may stay in float for accuracy; 0 for none (default: {Options.max_float})",
    )
    add("--no-guard", action="store_true", default=None, help="build even if INT8 fails the comparison with float")


def given(args: argparse.Namespace) -> list[str]:
    """Those of the flags that the user gave."""
    return [flag for flag in _FLAGS if getattr(args, flag[2:].replace("-", "_")) is not None]


def options(args: argparse.Namespace, model_path: Path, spec: Spec) -> Options:
    from pipeline.build.int8.images import LEAST

    if args.calib_images is not None and args.calib_images < LEAST:
        raise PipelineError(f"--calib-images must be at least {LEAST}, not {args.calib_images}")
    if args.max_float is not None and not 0 <= args.max_float < 1:
        raise PipelineError(f"--max-float must be at least 0 and under 1, not {args.max_float}")
    return Options(
        folder=_folder(args.calib, spec),
        method=args.calib_method or Options.method,
        max_images=args.calib_images or Options.max_images,
        max_float=Options.max_float if args.max_float is None else args.max_float,
        guard=not args.no_guard,
        store=model_path.with_suffix(".calib.json"),
    )


def _folder(named: Path | None, spec: Spec) -> Path:
    if named is not None:
        if not named.is_dir():
            raise PipelineError(f"--calib {named} is no folder. Name a folder of images.")
        return named
    usual = [Path("calib"), Path("images")]
    if spec.origin.sha256 == demo.SHA256:  # other models fire on the generated scenes too, and would be misled
        usual += [Path("samples", "images"), _SAMPLES]
    for folder in usual:
        if folder.is_dir():
            return folder
    raise PipelineError(
        "INT8 needs calibration images, and there is no ./calib or ./images. "
        "Give --calib DIR, a folder of 100 or more images like those that the model will see."
    )
