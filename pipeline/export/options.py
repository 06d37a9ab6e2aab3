"""What a caller can ask of an export."""

import operator
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from pipeline.errors import PipelineError, option
from pipeline.export.foreign import ForeignOptions
from pipeline.export.sizes import Size
from pipeline.spec import Thresholds

# A tail, or "none" for the head that needs no NMS.
Nms = Literal["efficient", "onnx", "runtime", "none"]


@dataclass(frozen=True)
class ExportOptions:
    """The options of `export_model`, parsed and checked. Whatever is None follows from the model."""

    imgsz: Size | None = None
    aspect: bool = False
    conf: float | None = None
    iou: float | None = None
    max_det: int | None = None
    agnostic: bool | None = None
    nms: Nms | None = None
    names: tuple[str, ...] | None = None
    foreign: ForeignOptions = field(default_factory=ForeignOptions)

    def __post_init__(self) -> None:
        if self.nms not in (None, *get_args(Nms)):
            raise PipelineError(f"{option('nms')} takes one of {', '.join(get_args(Nms))}, not {self.nms!r}")
        self.thresholds_over(Thresholds())  # refuses bad values before the slow part

    def thresholds_over(self, defaults: Thresholds) -> Thresholds:
        """`defaults`, with the thresholds that are given in their place."""
        thresholds = defaults
        # The conversions keep NumPy's numbers, and 1 for True, out of the JSON description.
        if self.conf is not None:
            thresholds = replace(thresholds, conf=float(self.conf))
        if self.iou is not None:
            thresholds = replace(thresholds, iou=float(self.iou))
        if self.max_det is not None:
            thresholds = replace(thresholds, max_det=operator.index(self.max_det))
        if self.agnostic is not None:
            thresholds = replace(thresholds, agnostic=bool(self.agnostic))
        return thresholds
