"""What a detector returns: for one image or frame, and for a whole batch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from pipeline import rle
from pipeline.errors import ImageError

if TYPE_CHECKING:
    import supervision

_PARALLEL_ARRAYS = ("xyxy", "confidence", "class_id", "keypoints", "corners", "track_id")


def _views() -> Any:
    """The one seam to drawing and records. They belong to later layers, and are imported on first use."""
    return import_module("pipeline.viewing.views")


class ClassNames(list[str]):
    """A list of names. Compared with one name, it gives a bool for each, as an array would."""

    known: tuple[str, ...] = ()  # all classes of the model

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, str):
            return super().__eq__(other)
        if self.known and other not in self.known:
            _views().warn_once_of_unknown_class(other, tuple(self.known))
        return np.array([name == other for name in self], bool)

    def __ne__(self, other: object) -> Any:
        if isinstance(other, str):
            return ~(self == other)
        return super().__ne__(other)


@dataclass(slots=True, eq=False, repr=False)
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
        events: when counting, the crossings of lines and zones in this frame. A selection keeps them all.
        overlay: when tracking, the trails, lines, zones and totals that `plot` draws.
        pixel_aspect: a pixel's width over its height, which is not 1 in some videos.
        original: what `plot` and `crops` know of the input, where `source` and `image` do not tell.
    """

    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray
    names: tuple[str, ...]
    width: int
    height: int
    source: str | None = None
    keypoints: np.ndarray | None = None
    corners: np.ndarray | None = None
    rle: list[str] | None = None
    frame: int | None = None
    time: float | None = None
    image: np.ndarray | None = None
    truncated: bool = False
    pixel_aspect: float = 1.0
    track_id: np.ndarray | None = None
    events: list[dict[str, Any]] | None = None
    overlay: Any = None
    original: Any = None
    error = None  # so that `if result.error` tells this from a `Failure`

    def __post_init__(self) -> None:
        count = len(self.confidence)
        if self.xyxy.shape != (count, 4) or self.class_id.shape != (count,):
            raise ValueError(f"{count} scores do not fit boxes {self.xyxy.shape} and classes {self.class_id.shape}")

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: int | slice | Sequence[int] | Sequence[bool] | np.ndarray) -> "Detections":
        """Some of the objects, chosen by a number, a slice, numbers, or a bool for each object.

        The result is always a `Detections`, with arrays of its own and all that is known of the image.
        """
        if isinstance(index, bool | np.bool_ | str | tuple | None):
            raise TypeError(f"choose objects by a number, a slice, numbers or a bool for each, not by {index!r}")
        rows = np.atleast_1d(np.arange(len(self))[index])
        chosen: dict[str, Any] = {}
        for name in _PARALLEL_ARRAYS:
            values = getattr(self, name)
            if values is not None:
                chosen[name] = values[rows]
        if self.rle is not None:
            chosen["rle"] = [self.rle[row] for row in rows.tolist()]
        return replace(self, **chosen)

    def __iter__(self) -> Iterator["Detections"]:
        """Each object as a `Detections` of length 1."""
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        where = f"{self.width}x{self.height}"
        if self.source is not None:
            where = f"{self.source!r}, {where}"
        if self.frame is not None:
            where += f", frame {self.frame}"
        note = " (truncated)" if self.truncated else ""
        return f"<Detections in {where}: {self._summary()}{note}>"

    def _summary(self) -> str:
        """One object in full, or how many there are of each class."""
        if len(self) != 1:
            counts = Counter(self.class_name).most_common()
            return ", ".join(f"{count} {name}" for name, count in counts) or "nothing"
        track = "" if self.track_id is None else f" #{self.track_id[0]}"
        box = ", ".join(f"{value:.0f}" for value in self.xyxy[0])
        return f"{self.class_name[0]}{track} {self.confidence[0]:.2f} at [{box}]"

    def _repr_jpeg_(self) -> bytes | None:
        """The picture that a notebook shows."""
        return _views().notebook_jpeg(self)

    @property
    def class_name(self) -> ClassNames:
        """Each object's class by name. It is a list, and `class_name == "person"` is a mask to index with."""
        names = ClassNames([self.names[index] for index in self.class_id.tolist()])
        names.known = self.names
        return names

    @property
    def mask(self) -> np.ndarray | None:
        """The masks as bool [N,height,width], decoded on each access."""
        if self.rle is None:
            return None
        masks = [rle.decode(text, self.height, self.width) for text in self.rle]
        return np.array(masks, bool).reshape(len(self), self.height, self.width)

    def to_dict(self) -> dict[str, Any]:
        """The record that `detect` writes for this image, as plain data that `json.dumps` takes."""
        return _views().to_dict(self)

    def plot(self, image: Any = None) -> np.ndarray:
        """Draw the objects on a copy of the image, and return that as BGR uint8 [height,width,3].

        Args:
            image: a path, bytes, an array or a PIL image, where the result does not remember its own.

        Raises:
            ImageError: the pixels are not at hand, or `image` has another size.
        """
        return _views().plot(self, image)

    def crops(self, image: Any = None) -> list[np.ndarray]:
        """A copy of the pixels in each object's box, as BGR uint8. The argument and errors are those of `plot`."""
        return _views().crops(self, image)

    def to_supervision(self) -> "supervision.Detections":
        """The same objects for the supervision library, with names, corners and keypoints in its `data`."""
        import supervision

        data: dict[str, Any] = {"class_name": np.array(self.class_name, str)}
        if self.corners is not None:
            data["xyxyxyxy"] = self.corners
        if self.keypoints is not None:
            data["keypoints"] = self.keypoints
        return supervision.Detections(self.xyxy, self.mask, self.confidence, self.class_id, self.track_id, data=data)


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

    confidence = class_id = class_name = plot = crops = xyxy

    def to_dict(self) -> dict[str, Any]:
        """The record that `detect` writes for this input."""
        return _views().to_dict(self)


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
