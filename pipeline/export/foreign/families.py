"""The families of detectors that can be adopted, and how their publishers prepare images and write boxes."""

from dataclasses import dataclass, replace

from pipeline.export.foreign.options import FamilyName, ForeignOptions


@dataclass(frozen=True)
class Family:
    title: str
    defaults: ForeignOptions
    leading_columns: int = 0  # in a YOLO's one table, those before the class scores: 4, or 5 with objectness
    margin: int = 0  # as in `Canvas`

    @property
    def has_one_table(self) -> bool:
        """Whether boxes and scores come in one table, as a YOLO's do."""
        return self.leading_columns > 0


_LETTERBOXED = ForeignOptions(channels="rgb", input_range=1, resize="center")
_STRETCHED = replace(_LETTERBOXED, resize="stretch")
_IMAGENET = replace(_STRETCHED, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_YOLOX = ForeignOptions(channels="bgr", input_range=255, resize="top-left")
_SSD = ForeignOptions(channels="rgb", resize="stretch", boxes="xyxy", activation="softmax", background=0)

FAMILIES: dict[FamilyName, Family] = {
    "yolov8": Family("YOLOv8-style", _LETTERBOXED, leading_columns=4),
    "yolov5": Family("YOLOv5", _LETTERBOXED, leading_columns=5),
    "yolov6": Family("YOLOv6", _LETTERBOXED, leading_columns=5),
    "yolov7": Family("YOLOv7", _LETTERBOXED, leading_columns=5),
    "yolox": Family("YOLOX", _YOLOX, leading_columns=5),
    "rtdetr": Family("RT-DETR", replace(_STRETCHED, boxes="cxcywh")),
    "yolo-nas": Family("YOLO-NAS", replace(_LETTERBOXED, boxes="xyxy"), margin=4),
    "ppyoloe": Family("PP-YOLOE", replace(_IMAGENET, boxes="xyxy")),
    "ppyoloe+": Family("PP-YOLOE+", replace(_STRETCHED, boxes="xyxy")),
    "ssd": Family("SSD", _SSD),
    "efficientdet": Family("EfficientDet", replace(_IMAGENET, resize="top-left", boxes="yxyx", activation="sigmoid")),
    "generic": Family("generic detector", ForeignOptions()),
}
