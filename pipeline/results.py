"""What a detector returns: for one image or frame, and for a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from pipeline import rle
from pipeline.errors import ImageError

if TYPE_CHECKING:
    import supervision


@dataclass(slots=True, eq=False)
class Detections:
    """The N objects in one image, as parallel arrays: best score first, in pixels of the upright source image.

    Attributes:
        xyxy: FP32 [N,4], clipped to the image.
        confidence: FP32 [N].
        class_id: INT32 [N], indices into `names`.
        names: all classes of the model.
        width, height: of the image.
        source: the path or URL; None for an image given in memory.
        keypoints: for pose models, FP32 [N,P,3]: x, y and confidence.
        corners: for rotated boxes, FP32 [N,4,2], not clipped. `xyxy` encloses them.
        rle: for segmentation models, a mask for each object, as COCO's compressed run lengths.
        frame, time: for video, the frame's index from 0, and the seconds since the first frame.
        image: for video, the BGR frame, if it was asked for.
        truncated: a limit that the user did not set was reached, so objects with low scores may be missing.
        track_id: when tracking, INT64 [N]: the same number for one object in all frames.
        pixel_aspect: a pixel's width over its height, which is not 1 in some videos.
    """

    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray
    names: tuple[str, ...] = field(repr=False)
    width: int
    height: int
    source: str | None = None
    keypoints: np.ndarray | None = None
    corners: np.ndarray | None = None
    rle: list[str] | None = field(default=None, repr=False)
    frame: int | None = None
    time: float | None = None
    image: np.ndarray | None = field(default=None, repr=False)
    truncated: bool = False
    pixel_aspect: float = field(default=1.0, repr=False)
    track_id: np.ndarray | None = None
    error = None  # so that `if result.error` tells this from a `Failure`

    def __post_init__(self) -> None:
        count = len(self.confidence)
        if self.xyxy.shape != (count, 4) or self.class_id.shape != (count,):
            raise ValueError(f"{count} scores do not fit boxes {self.xyxy.shape} and classes {self.class_id.shape}")

    def __len__(self) -> int:
        return len(self.confidence)

    @property
    def class_name(self) -> list[str]:
        """Each object's class by name."""
        return [self.names[index] for index in self.class_id.tolist()]

    @property
    def mask(self) -> np.ndarray | None:
        """The masks as bool [N,height,width], decoded on each access."""
        if self.rle is None:
            return None
        masks = [rle.decode(text, self.height, self.width) for text in self.rle]
        return np.array(masks, bool).reshape(len(self), self.height, self.width)

    def to_supervision(self) -> "supervision.Detections":
        """The same objects for the supervision library, with names, corners and keypoints in its `data`."""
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
        """The error that a call raises for this input."""
        return ImageError(f"{self.source}: {self.error}" if self.source else self.error)

    @property
    def xyxy(self) -> NoReturn:
        raise self.exception()

    confidence = class_id = class_name = xyxy


Result = Detections | Failure


class ImageRows(NamedTuple):
    """One image's part of a `BatchResult`."""

    start: int
    stop: int
    width: int
    height: int
    truncated: bool


@dataclass(slots=True, eq=False)
class BatchResult:
    """The objects of all images of a batch, in one set of arrays like those of `Detections`."""

    names: tuple[str, ...]
    images: list[ImageRows | str]  # for each input: its rows, or why it could not be used
    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray
    keypoints: np.ndarray | None = None
    corners: np.ndarray | None = None
    rle: list[str] | None = None

    def image(self, index: int, source: str | None = None) -> Result:
        """The result of one input. Its arrays are views of the batch's."""
        rows = self.images[index]
        if isinstance(rows, str):
            return Failure(source, rows)
        own = slice(rows.start, rows.stop)
        found = Detections(
            self.xyxy[own], self.confidence[own], self.class_id[own], self.names, rows.width, rows.height, source
        )
        found.truncated = rows.truncated
        if self.keypoints is not None:
            found.keypoints = self.keypoints[own]
        if self.corners is not None:
            found.corners = self.corners[own]
        if self.rle is not None:
            found.rle = self.rle[own]
        return found

    @classmethod
    def merge(cls, parts: Sequence[tuple[Sequence[int], "BatchResult"]], errors: dict[int, str]) -> "BatchResult":
        """One result from those of several runs, each with its images' indices, and the errors of the other indices."""
        by_index: dict[int, ImageRows | str] = dict(errors)
        offset = 0
        for indices, part in parts:
            for index, rows in zip(indices, part.images, strict=True):
                if offset and isinstance(rows, ImageRows):
                    rows = rows._replace(start=rows.start + offset, stop=rows.stop + offset)
                by_index[index] = rows
            offset += len(part.confidence)
        images = [by_index[index] for index in range(len(by_index))]

        results = [part for _, part in parts]
        if not results:
            return cls((), images, np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32))
        first = results[0]
        if len(results) == 1:
            first.images = images
            return first

        def joined(name: str) -> Any:
            if getattr(first, name) is None:
                return None
            return np.concatenate([getattr(result, name) for result in results])

        arrays = map(joined, ("xyxy", "confidence", "class_id", "keypoints", "corners"))
        merged = cls(first.names, images, *arrays)
        if first.rle is not None:
            merged.rle = list(chain.from_iterable(result.rle or () for result in results))
        return merged
