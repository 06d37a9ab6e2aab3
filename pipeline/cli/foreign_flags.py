"""The flags of `export` that describe an ONNX file made by another tool."""

import argparse
import math
from dataclasses import fields
from pathlib import Path
from typing import get_args

from pipeline.errors import PipelineError
from pipeline.export.foreign.options import BOX_ORDERS, FAMILIES, Options, flag
from pipeline.spec import Resize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "ONNX files made by other tools",
        "Needed only where the file does not tell; export then names the flags. See docs/models.md.",
    ).add_argument
    add("--head", choices=FAMILIES, metavar="FAMILY", help=f"the model's family: {', '.join(FAMILIES)}")
    add("--outputs", metavar="NAME,...", help="the tensors that hold the predictions; boxes before scores")
    add("--layout", type=str.lower, choices=("nchw", "nhwc"), help="the input's axes")
    add("--channels", type=str.lower, choices=("rgb", "bgr"), help="the input's channel order")
    add("--input-range", type=int, choices=(1, 255), help="the value of white, before --mean and --std")
    add("--mean", metavar="A,B,C", help="subtracted from each channel, in the model's channel order")
    add("--std", metavar="A,B,C", help="divides each channel after --mean")
    add("--resize", choices=get_args(Resize), help="how an image is laid on the input")
    add("--pad", type=int, metavar="0..255", help="the grey level around it (default: 114)")
    add("--boxes", choices=BOX_ORDERS, help="the four numbers of a box, or of an anchor if there are anchors")
    add("--activation", choices=("sigmoid", "softmax"), help="turns the graph's logits into scores")
    add("--background", metavar="N|none", help="the class that means no object")
    add("--anchors", type=Path, metavar="FILE.npy", help="[A,4] anchors, for a graph that yields offsets from them")
    add("--variances", metavar="A,B,C,D", help="multiply those offsets: 0.1,0.1,0.2,0.2 for SSD")
    add("--anchor-scale", type=float, metavar="S", help="EfficientDet's anchor size in strides (default: 4)")


def options(args: argparse.Namespace) -> Options:
    """Expects `args.imgsz` as (height, width) or None."""
    if args.pad is not None and not 0 <= args.pad <= 255:
        raise PipelineError(f"--pad is a grey level from 0 to 255, not {args.pad}")
    if args.anchor_scale is not None and not 0 < args.anchor_scale < math.inf:
        raise PipelineError(f"--anchor-scale must be above 0, not {args.anchor_scale}")
    if args.background not in (None, "none") and not args.background.isdecimal():
        raise PipelineError(f"--background takes a class number or none, not {args.background}")
    values = {field.name: getattr(args, field.name, None) for field in fields(Options)}
    values.update(
        outputs=None if args.outputs is None else tuple(args.outputs.split(",")),
        mean=_numbers(args, "mean", 3, above=-math.inf),
        std=_numbers(args, "std", 3),
        variances=_numbers(args, "variances", 4),
        background=-1 if args.background == "none" else args.background and int(args.background),
        size=args.imgsz,
    )
    return Options(**values)


def _numbers(args: argparse.Namespace, name: str, count: int, above: float = 0) -> tuple[float, ...] | None:
    """`count` numbers with commas between them, or one for all."""
    if (text := getattr(args, name)) is None:
        return None
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, count) or not all(above < number < math.inf for number in numbers):
        kind = "positive numbers" if above == 0 else "numbers"
        raise PipelineError(f"{flag(name)} takes {count} {kind} with commas between them, or one for all, not {text}")
    return numbers * (count // len(numbers))
