"""Adopting ONNX detectors that other tools exported."""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.export.foreign.options import Options

if TYPE_CHECKING:
    from pipeline.export.check import Reference
    from pipeline.export.heads.base import Network


def adopt(path: Path, options: Options | None = None) -> tuple["Network", "Reference"]:
    """The network in a foreign ONNX file, and the file's own predictions to check the export against."""
    from pipeline.export.foreign import adoption  # slow to import, and `--help` needs this package's options

    return adoption.adopt(path, options or Options())
