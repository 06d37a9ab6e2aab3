"""What a detector returns for one image or frame."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pipeline import rle
from pipeline.errors import ImageError

if TYPE_CHECKING:
    import supervision


@dataclass(slots=True, eq=False)
class Detections:
    """N objects as parallel arrays, best score first, in pixels of the upright source image."""

    xyxy: np.ndarray  # FP32 [N,4], clipped to the image
    confidence: np.ndarray  # FP32 [N]
    class_id: np.ndarray  # INT32 [N], an index into `names`
    names: tuple[str, ...] = field(repr=False)
    width: int
    height: int
    source: str | None = None  # the path or URL; None for an image given in memory
    keypoints: np.ndarray | None = None  # FP32 [N,P,3]: x, y, confidence
    corners: np.ndarray | None = None  # FP32 [N,4,2] of a rotated box, not clipped; `xyxy` encloses it
    rle: list[str] | None = field(default=None, repr=False)  # a mask per object, as COCO's compressed run lengths
    frame: int | None = None  # video: the frame's index from 0
    time: float | None = None  # video: seconds from the first frame
    image: np.ndarray | None = field(default=None, repr=False)  # video: the BGR frame, if it was asked for
    truncated: bool = False  # a full list inside the model may have pushed out objects that score low
    error = None  # so that `if result.error` tells this from a `Failure`

    def __post_init__(self) -> None:
        count = len(self.confidence)
        if self.xyxy.shape != (count, 4) or self.class_id.shape != (count,):
            raise ValueError(f"{count} scores do not fit boxes {self.xyxy.shape} and classes {self.class_id.shape}")

    def __len__(self) -> int:
        return len(self.confidence)

    @property
    def class_name(self) -> list[str]:
        return [self.names[index] for index in self.class_id.tolist()]

    @property
    def mask(self) -> np.ndarray | None:
        """The masks as bool [N,height,width], decoded on each access."""
        if self.rle is None:
            return None
        masks = [rle.decode(text, self.height, self.width) for text in self.rle]
        return np.array(masks, bool).reshape(len(self), self.height, self.width)

    def to_supervision(self) -> "supervision.Detections":
        import supervision

        data: dict[str, Any] = {"class_name": np.array(self.class_name, str)}
        if self.corners is not None:
            data["xyxyxyxy"] = self.corners
        if self.keypoints is not None:
            data["keypoints"] = self.keypoints
        return supervision.Detections(self.xyxy, self.mask, self.confidence, self.class_id, data=data)


@dataclass(slots=True)
class Failure:
    """An input that `Detector.stream` could not use. Asking it for boxes raises, so it never passes for "empty"."""

    source: str | None
    error: str

    def exception(self) -> ImageError:
        return ImageError(f"{self.source}: {self.error}" if self.source else self.error)

    @property
    def xyxy(self) -> NoReturn:
        raise self.exception()

    confidence = class_id = class_name = xyxy


Result = Detections | Failure
