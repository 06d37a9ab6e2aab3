"""Where a result came from: noted when its input is queued, and put on the result when that is handed out.

The note holds no more pixels than the result is to keep, so that the rest are freed as soon as the batch has run.
"""

from typing import Any, Literal, NamedTuple

from pipeline.images.pictures import DeviceImage, Frame
from pipeline.results import BatchResult, Detections, Failure, Result
from pipeline.viewing.originals import Original

# Which images in memory their results keep.
Keep = Literal["none", "latest", "all"]


class _Still(NamedTuple):
    source: str | None
    original: Original


Provenance = str | Failure | Frame | _Still | None


def provenance_of(item: Any, bit_depth: int | None, keep: Keep) -> Provenance:
    """What the result of an item is to know of it."""
    if isinstance(item, str):
        if bit_depth is None:
            return item
        return _Still(item, Original(item, bit_depth))
    if isinstance(item, Failure):
        return item
    if isinstance(item, Frame):
        return item._replace(pixels=None)  # type: ignore[arg-type]
    if keep == "none" or isinstance(item, DeviceImage):
        return None
    if keep == "all":
        return _Still(None, Original(item, bit_depth))
    return _Still(None, Original.while_there_is_room(item, bit_depth))


def result_of(batch: BatchResult, index: int, provenance: Provenance) -> Result:
    """One image's result."""
    if provenance is None or isinstance(provenance, str):
        return batch.image(index, provenance)
    if isinstance(provenance, Failure):
        return provenance
    result = batch.image(index, provenance.source)
    if not isinstance(result, Detections):
        return result
    if isinstance(provenance, _Still):
        result.original = provenance.original
    else:
        result.frame = provenance.number
        result.time = provenance.time
        result.image = provenance.image
        result.pixel_aspect = provenance.pixel_aspect
    return result
