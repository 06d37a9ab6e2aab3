"""The families of detectors that can be adopted, and how their publishers prepare images and write boxes."""

from dataclasses import dataclass, replace

from pipeline.export.foreign.options import FamilyName, ForeignOptions
from pipeline.export.sizes import DEFAULT_SIZE, Size


@dataclass(frozen=True)
class Family:
    title: str
    defaults: ForeignOptions
    leading_columns: int = 0  # in a YOLO's one table, those before the class scores: 4, or 5 with objectness
    margin: int = 0  # as in `Canvas`
    needs_nms: bool = True
    has_no_object_class: bool = False  # its last class means "no object", and a box has only the best of the others
    size: Size = DEFAULT_SIZE  # for a file that takes any
    padded_size: Size | None = None  # for one that also takes a mask of the padding, if the family is trained so

    @property
    def has_one_table(self) -> bool:
        """Whether boxes and scores come in one table, as a YOLO's do."""
        return self.leading_columns > 0


_LETTERBOXED = ForeignOptions(channels="rgb", input_range=1, resize="center")
_STRETCHED = replace(_LETTERBOXED, resize="stretch")
_IMAGENET = replace(_STRETCHED, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_YOLOX = ForeignOptions(channels="bgr", input_range=255, resize="top-left")
_SSD = ForeignOptions(channels="rgb", resize="stretch", boxes="xyxy", activation="softmax", background=0)
_DETR = replace(_IMAGENET, boxes="cxcywh", activation="softmax")
_RTDETR = replace(_STRETCHED, boxes="cxcywh", activation="sigmoid")

FAMILIES: dict[FamilyName, Family] = {
    "yolov8": Family("YOLOv8-style", _LETTERBOXED, leading_columns=4),
    "yolov5": Family("YOLOv5", _LETTERBOXED, leading_columns=5),
    "yolov6": Family("YOLOv6", _LETTERBOXED, leading_columns=5),
    "yolov7": Family("YOLOv7", _LETTERBOXED, leading_columns=5),
    "yolox": Family("YOLOX", _YOLOX, leading_columns=5),
    "detr": Family("DETR", _DETR, needs_nms=False, has_no_object_class=True, size=(800, 800), padded_size=(1066, 1066)),
    "rtdetr": Family("RT-DETR", _RTDETR, needs_nms=False),
    "dfine": Family("D-FINE", _RTDETR, needs_nms=False),
    "rfdetr": Family("RF-DETR", replace(_DETR, activation="sigmoid"), needs_nms=False),
    "yolo-nas": Family("YOLO-NAS", replace(_LETTERBOXED, boxes="xyxy"), margin=4),
    "ppyoloe": Family("PP-YOLOE", replace(_IMAGENET, boxes="xyxy")),
    "ppyoloe+": Family("PP-YOLOE+", replace(_STRETCHED, boxes="xyxy")),
    "ssd": Family("SSD", _SSD),
    "efficientdet": Family("EfficientDet", replace(_IMAGENET, resize="top-left", boxes="yxyx", activation="sigmoid")),
    "generic": Family("generic detector", ForeignOptions()),
}
