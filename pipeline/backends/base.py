"""What `Detector` needs of a back end."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pipeline.errors import ImageError
from pipeline.geometry import Placement
from pipeline.results import Detections

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

Pixels = TypeVar("Pixels")


class Backend(Protocol):
    name: str
    batch: int  # images that the model takes at once
    group: int  # images worth reading and decoding together, however small the batch
    workers: int  # calls to `run` that keep the hardware busy when they are made side by side

    @property
    def gpu(self) -> "Gpu | None": ...

    def run(self, items: list[Any], alone: bool) -> list[Detections | ImageError]:
        """A result for each item. Thread-safe; `alone` says that no other call is expected meanwhile."""

    def warm_up(self) -> None:
        """Do now what the first calls to `run` side by side would."""

    def admit(self, array: Any, copy: bool) -> Any:
        """A GPU array as an item for `run`. Called on the thread that produced it."""

    def close(self) -> None: ...


def run_by_canvas(
    images: Iterable[tuple[int, Pixels, Placement]],
    batch: int,
    infer: Callable[[tuple[Pixels, ...], tuple[Placement, ...]], list[Detections]],
) -> dict[int, Detections | ImageError]:
    """Run numbered images in batches that each have one canvas."""
    groups = defaultdict(list)
    for image in images:
        groups[image[2][-2:]].append(image)
    results: dict[int, Detections | ImageError] = {}
    for group in groups.values():
        for start in range(0, len(group), batch):
            numbers, pixels, placements = zip(*group[start : start + batch], strict=True)
            results.update(zip(numbers, infer(pixels, placements), strict=True))
    return results
