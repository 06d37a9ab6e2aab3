"""Adopting ONNX detectors that other tools exported.

`file` opens one, `anatomy` finds its parts, `identification` works out what its outputs mean, and `adoption` cuts it
there and gives it our input. Importing this package loads none of them, so that `--help` can list the options.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.export.foreign.options import ForeignOptions

if TYPE_CHECKING:
    from pipeline.export.check import Reference
    from pipeline.export.foreign.adoption import AdoptedNetwork

__all__ = ["ForeignOptions", "adopt"]


def adopt(
    path: Path,
    options: ForeignOptions | None = None,
    *,
    size: tuple[int, int] | None = None,
    names: tuple[str, ...] | None = None,
) -> tuple["AdoptedNetwork", "Reference"]:
    """Read the network in an ONNX file that another tool made.

    Args:
        path: the file.
        options: what the user says about it.
        size: (height, width), for a file whose input size is free.
        names: class names in place of the file's own; `("coco",)` stands for COCO's.

    Returns:
        The network, and a function that gives the file's own predictions, to check the export against.

    Raises:
        PipelineError: if the file holds no detector, or if an option is missing or does not fit it.
    """
    from pipeline.export.foreign.adoption import adopt_file
    from pipeline.export.foreign.file import ForeignFile

    options = options or ForeignOptions()
    return adopt_file(ForeignFile(path, options.layout, size), options, names)
