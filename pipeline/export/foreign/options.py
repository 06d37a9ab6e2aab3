"""What a user may say about an ONNX file made elsewhere, and what each family implies. Imports nothing heavy."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from pipeline.spec import Resize

Colour = tuple[float, float, float]
BOX_ORDERS = ("xyxy", "yxyx", "cxcywh", "cycxhw")


@dataclass(frozen=True)
class Options:
    """Each field has a flag of its name, `size` being --imgsz. None leaves it to the file and its family."""

    head: str | None = None
    outputs: tuple[str, ...] | None = None
    layout: str | None = None
    # The source's input is (level / 255 * input_range - mean) / std, for each channel in its own order.
    channels: str | None = None
    input_range: int | None = None
    mean: Colour | None = None
    std: Colour | None = None
    resize: Resize | None = None
    pad: int | None = None
    boxes: str | None = None
    activation: str | None = None
    background: int | None = None  # -1: there is none
    anchors: Path | None = None
    anchor_scale: float | None = None
    variances: tuple[float, ...] | None = None
    size: tuple[int, int] | None = None
    names: tuple[str, ...] | None = None

    def over(self, defaults: "Options") -> "Options":
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def given(self, *names: str) -> list[str]:
        """The flags of those of these fields that are set."""
        return [flag(name) for name in names if getattr(self, name) is not None]


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Family:
    title: str
    defaults: Options
    columns: int = 0  # how many come before the class scores where one tensor holds all: 4, or 5 with objectness
    margin: int = 0


_YOLO = Options(channels="rgb", input_range=1, resize="center")
_STRETCHED = replace(_YOLO, resize="stretch")
_IMAGENET = replace(_STRETCHED, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

FAMILIES = {
    "yolov8": Family("YOLOv8-style", _YOLO, 4),
    "yolov5": Family("YOLOv5", _YOLO, 5),
    "yolov6": Family("YOLOv6", _YOLO, 5),
    "yolov7": Family("YOLOv7", _YOLO, 5),
    "yolox": Family("YOLOX", Options(channels="bgr", input_range=255, resize="top-left"), 5),
    "rtdetr": Family("RT-DETR", replace(_STRETCHED, boxes="cxcywh")),
    "yolo-nas": Family("YOLO-NAS", replace(_YOLO, boxes="xyxy"), margin=4),
    "ppyoloe": Family("PP-YOLOE", replace(_IMAGENET, boxes="xyxy")),
    "ppyoloe+": Family("PP-YOLOE+", replace(_STRETCHED, boxes="xyxy")),
    "ssd": Family(
        "SSD",
        Options(channels="rgb", resize="stretch", boxes="xyxy", activation="softmax", background=0),
    ),
    "efficientdet": Family("EfficientDet", replace(_IMAGENET, resize="top-left", boxes="yxyx", activation="sigmoid")),
    "generic": Family("generic detector", Options()),
}
