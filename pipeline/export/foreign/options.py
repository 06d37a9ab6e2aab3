"""What a user may say about an ONNX file that another tool made."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, get_args

from pipeline.errors import PipelineError, option
from pipeline.spec import Resize

FamilyName = Literal[
    "yolov8",
    "yolov5",
    "yolov6",
    "yolov7",
    "yolox",
    "detr",
    "rtdetr",
    "dfine",
    "rfdetr",
    "yolo-nas",
    "ppyoloe",
    "ppyoloe+",
    "ssd",
    "efficientdet",
    "generic",
]
InputLayout = Literal["nchw", "nhwc"]
ChannelOrder = Literal["rgb", "bgr"]
InputRange = Literal[1, 255]
BoxOrder = Literal["xyxy", "yxyx", "cxcywh", "cycxhw"]
Activation = Literal["sigmoid", "softmax"]

# The values that each option with a fixed set of them can take.
CHOICES = {
    "head": get_args(FamilyName),
    "layout": get_args(InputLayout),
    "channels": get_args(ChannelOrder),
    "input_range": get_args(InputRange),
    "resize": get_args(Resize),
    "boxes": get_args(BoxOrder),
    "activation": get_args(Activation),
}
NO_BACKGROUND = -1


@dataclass(frozen=True)
class ForeignOptions:
    """How to read an ONNX file that another tool made. Whatever is None is left to the file and its family.

    The file's input is `(level / 255 * input_range - mean) / std`, for each channel in the file's own order.
    A tuple may also be given as a list or as text with commas, and one number stands for all of its places.

    Attributes:
        head: the model's family.
        outputs: the names of the tensors that hold the predictions, boxes before scores.
        layout: the axes of the input.
        channels: the channel order of the input.
        input_range: the value of white, before `mean` and `std`.
        mean: three numbers that are subtracted from the channels.
        std: three numbers that then divide them.
        resize: how an image is placed on the input.
        pad: the grey level around it, from 0 to 255.
        boxes: the four numbers of a box, or of an anchor if there are anchors.
        activation: what turns the graph's logits into scores.
        background: the class that means no object, or "none".
        anchors: a .npy file of [A,4] anchors, for a graph that yields offsets from them.
        anchor_scale: the size of EfficientDet's anchors, in strides.
        variances: four numbers that multiply the offsets.

    Raises:
        PipelineError: if a value is none that its option can take.
    """

    head: FamilyName | None = None
    outputs: tuple[str, ...] | None = None
    layout: InputLayout | None = None
    channels: ChannelOrder | None = None
    input_range: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: Resize | None = None
    pad: int | None = None
    boxes: BoxOrder | None = None
    activation: Activation | None = None
    background: int | None = None
    anchors: Path | None = None
    anchor_scale: float | None = None
    variances: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name, value in self._set_values().items():
            object.__setattr__(self, name, _checked(name, value))

    def over(self, defaults: "ForeignOptions") -> "ForeignOptions":
        """These options, with those of `defaults` where they are not set."""
        return replace(defaults, **self._set_values())

    def given(self, *names: str) -> list[str]:
        """The options that are set, spelled for a message. With `names`, only those among them."""
        return [option(name) for name in self._set_values() if name in names or not names]

    def _set_values(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def _checked(name: str, value: Any) -> Any:
    """An option's value in the type that its field has."""
    match name:
        case "outputs":
            return tuple(_items(value))
        case "mean":
            return _numbers(name, value, count=3, positive=False)
        case "std":
            return _numbers(name, value, count=3, positive=True)
        case "variances":
            return _numbers(name, value, count=4, positive=True)
        case "background":
            return _class_number(value)
        case "anchors":
            return Path(value)
        case "pad":
            if value not in range(256):
                raise PipelineError(f"{option(name)} is a grey level from 0 to 255, not {value}")
            return int(value)
        case "anchor_scale":
            if not 0 < value < math.inf:
                raise PipelineError(f"{option(name)} must be above 0, not {value}")
            return value
    if value not in CHOICES[name]:
        raise PipelineError(f"{option(name)} is one of {', '.join(map(str, CHOICES[name]))}, not {value!r}")
    return value


def _items(value: Any) -> list[Any]:
    """The items of a text with commas, of a sequence, or of a single number."""
    if isinstance(value, str):
        return value.split(",")
    if hasattr(value, "__len__"):
        return list(value)
    return [value]


def _numbers(name: str, value: Any, count: int, positive: bool) -> tuple[float, ...]:
    try:
        numbers = tuple(float(item) for item in _items(value))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) == 1:
        numbers *= count
    floor = 0 if positive else -math.inf
    if len(numbers) != count or not all(floor < number < math.inf for number in numbers):
        kind = "positive numbers" if positive else "numbers"
        raise PipelineError(
            f"{option(name)} takes {count} {kind} with commas between them, or one for all, not {value}"
        )
    return numbers


def _class_number(value: Any) -> int:
    if value in ("none", NO_BACKGROUND):
        return NO_BACKGROUND
    if not (isinstance(value, str | Integral) and str(value).isdecimal()):
        raise PipelineError(f"{option('background')} takes a class number or none, not {value}")
    return int(value)
