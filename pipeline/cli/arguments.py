"""Argument types that several commands share."""

import argparse
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.spec import BIT_DEPTHS


def as_flag(name: str, value: object) -> str:
    """The library's option `name`, with its value if there is one, as it is typed on the command line."""
    flag = "--" + name.replace("_", "-")
    if value is None or value is True:
        return flag
    return f"{flag} {value}"


def add_overwrite_argument(parser: "argparse._ActionsContainer") -> None:
    """Add the flag that every command that writes files has."""
    explanation = "also replace files that this program did not write, or that have been changed since"
    parser.add_argument("--overwrite", action="store_true", help=explanation)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """Add --model, for a command that runs one model."""
    explanation = "a .pt, .onnx or .engine file (default: the newest in ./weights)"
    parser.add_argument("--model", type=Path, metavar="FILE", help=explanation)


def add_threshold_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the group of flags that say which objects to keep."""
    group = parser.add_argument_group("what to keep (default: as exported)")
    add_conf_argument(group)
    add = group.add_argument
    add("--iou", type=float, metavar="T", help="the overlap above which the lesser of two boxes is dropped")
    add("--max-det", type=int, metavar="N", help="the most objects per image")
    add("--agnostic", action=argparse.BooleanOptionalAction, help="let boxes of different classes suppress each other")
    add("--classes", type=class_list, metavar="A,B", help="names or numbers, such as person,car")


def add_bit_depth_argument(parser: "argparse._ActionsContainer") -> None:
    explanation = "the bits in use in 16-bit images"
    parser.add_argument("--bit-depth", type=int, choices=BIT_DEPTHS, metavar="BITS", help=explanation)


def add_device_argument(parser: "argparse._ActionsContainer") -> None:
    """Add --device, for a command that runs on one."""
    parser.add_argument("--device", default="auto", help="auto, cpu or a GPU, such as 0 or cuda:0")


def add_batch_and_decoder_arguments(parser: "argparse._ActionsContainer", decoded: str = "JPEGs") -> None:
    """Add --batch and --decoder. `decoded` names the inputs that the command can decode on a GPU."""
    add = parser.add_argument
    add("--batch", type=positive, metavar="N", help="images per batch (default: as many as the engine takes)")
    add("--decoder", choices=("auto", "gpu", "cpu"), default="auto", help=f"where {decoded} are decoded")


def add_conf_argument(parser: "argparse._ActionsContainer", explanation: str = "keep scores above this") -> None:
    """Add --conf. Its value is None, or what `Detector` takes as `conf`."""
    parser.add_argument("--conf", type=_conf, metavar="C", help=f"{explanation}; by class: 0.3,person=0.5")


def _conf(text: str) -> object:
    from pipeline.classes import parse_conf

    try:
        return parse_conf(text)
    except PipelineError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def add_tile_arguments(parser: "argparse._ActionsContainer") -> None:
    """Add --tile, whose value is None, True or a size, and --tile-overlap, whose value is None or a fraction."""
    tile = "find small objects in large pictures: also run tiles of SIZE pixels (default: the model's input size)"
    parser.add_argument("--tile", nargs="?", const=True, type=_tile_size, metavar="SIZE", help=tile)
    overlap = "how much of a tile its neighbour covers too (default: 0.2)"
    parser.add_argument("--tile-overlap", type=float, metavar="F", help=overlap)


def _tile_size(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a size in pixels. If it is a source, name it before --tile")
    return positive(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def class_list(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not words:
        raise argparse.ArgumentTypeError("name at least one class")
    return words


def add_gpu_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of commands that take any engine or graph, detector or not."""
    shapes = "for a graph that is no detector: NAME:1x3x480x640 or NAME:MIN:OPT:MAX, once for each input"
    parser.add_argument("--shapes", action="append", default=[], metavar="SHAPE", help=shapes)
    plugin = "a TensorRT plugin library to load first"
    parser.add_argument("--plugin", action="append", default=[], type=Path, metavar="LIB", help=plugin)
