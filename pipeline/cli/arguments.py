"""Argument types that several commands share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_gpu_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of commands that take any engine or graph, detector or not."""
    shapes = "for a graph that is no detector: NAME:1x3x480x640 or NAME:MIN:OPT:MAX, once for each input"
    parser.add_argument("--shapes", action="append", default=[], metavar="SHAPE", help=shapes)
    plugin = "a TensorRT plugin library to load first"
    parser.add_argument("--plugin", action="append", default=[], type=Path, metavar="LIB", help=plugin)
