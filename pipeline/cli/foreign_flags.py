"""The flags of `export` that describe an ONNX file made by another tool."""

import argparse
from dataclasses import fields
from pathlib import Path

from pipeline.export.foreign.options import CHOICES, ForeignOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `ForeignOptions`."""
    add = parser.add_argument_group(
        "ONNX files made by other tools",
        "Needed only where the file does not tell; export then names the flags. See docs/models.md.",
    ).add_argument
    add("--head", choices=CHOICES["head"], metavar="FAMILY", help=f"the model's family: {', '.join(CHOICES['head'])}")
    add("--outputs", metavar="NAME,...", help="the tensors that hold the predictions; boxes before scores")
    add("--layout", type=str.lower, choices=CHOICES["layout"], help="the input's axes")
    add("--channels", type=str.lower, choices=CHOICES["channels"], help="the input's channel order")
    add("--input-range", type=int, choices=CHOICES["input_range"], help="the value of white, before --mean and --std")
    add("--mean", metavar="A,B,C", help="subtracted from each channel, in the model's channel order")
    add("--std", metavar="A,B,C", help="divides each channel after --mean")
    add("--resize", choices=CHOICES["resize"], help="how an image is laid on the input")
    add("--pad", type=int, metavar="0..255", help="the grey level around it (default: 114)")
    add("--boxes", choices=CHOICES["boxes"], help="the four numbers of a box, or of an anchor if there are anchors")
    add("--activation", choices=CHOICES["activation"], help="turns the graph's logits into scores")
    add("--background", metavar="N|none", help="the class that means no object")
    add("--anchors", type=Path, metavar="FILE.npy", help="[A,4] anchors, for a graph that yields offsets from them")
    add("--variances", metavar="A,B,C,D", help="multiply those offsets: 0.1,0.1,0.2,0.2 for SSD")
    add("--anchor-scale", type=float, metavar="S", help="EfficientDet's anchor size in strides (default: 4)")


def options(args: argparse.Namespace) -> ForeignOptions:
    """The values of those flags."""
    return ForeignOptions(**{field.name: getattr(args, field.name) for field in fields(ForeignOptions)})
