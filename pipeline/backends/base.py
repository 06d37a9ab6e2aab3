"""What a back end is: a batch of inputs goes in, and arrays for the whole batch come out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from pipeline.errors import PipelineError
from pipeline.geometry import Placement
from pipeline.results import BatchResult
from pipeline.spec import BIT_DEPTHS, Spec, Thresholds
from pipeline.tiling.grid import check_options

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu
    from pipeline.outputs.drawing.files import GpuDrawer

# Called with the name of each stage as it ends: "decode", "preprocess" or "inference".
StageEnded = Callable[[str], None]
Pixels = TypeVar("Pixels")


@dataclass(frozen=True)
class BackendOptions:
    """`Detector`'s arguments of the same names. None leaves a value to the model."""

    device: str | int = "auto"
    conf: float | None = None
    iou: float | None = None
    max_det: int | None = None
    agnostic: bool | None = None
    batch: int | None = None
    bit_depth: int | None = None
    decoder: str = "auto"
    tile: bool | int | None = None  # True for tiles of the model's size
    tile_overlap: float | None = None

    def __post_init__(self) -> None:
        check_options(self.tile, self.tile_overlap)
        if self.decoder not in ("auto", "gpu", "cpu"):
            raise PipelineError(f"the decoder must be auto, gpu or cpu, not {self.decoder!r}")
        if self.bit_depth not in (None, *BIT_DEPTHS):
            raise PipelineError(f"the bit depth must be between 8 and 16, not {self.bit_depth}")
        if self.batch is not None and self.batch < 1:
            raise PipelineError(f"the batch size must be at least 1, not {self.batch}")


class Backend(Protocol):
    """A loaded model. All methods are thread-safe."""

    name: str
    spec: Spec
    thresholds: Thresholds  # the model's, with the options applied
    batch: int  # images that make a full batch: those that the model takes at once, unless they are cut into tiles
    group: int  # images worth giving to one `run`, if so many are waiting; at least `batch`
    workers: int  # calls to `run` that keep the hardware busy when they are made side by side

    @property
    def gpu(self) -> "Gpu | None": ...

    def run(
        self, items: list[Any], min_scores: np.ndarray, alone: bool, stage_ended: StageEnded | None = None
    ) -> BatchResult:
        """Detect in each item.

        Args:
            items: whatever `inputs.load_image` takes, or `DeviceImage`s.
            min_scores: FP32 [1 or items, classes], the score to exceed; infinity for a class that is not wanted.
            alone: no other call is expected meanwhile, so this one may use all cores to end sooner.
            stage_ended: for timing. With it, each stage is finished before the next begins.
        """

    def take_gpu_array(self, array: Any, copy: bool) -> Any:
        """A GPU array as an item for `run`. Must be called on the thread that produced it."""

    def copy_image(self, image: Any) -> Any:
        """An array on the host, or a PIL image, as an item for `run` that later changes to it do not reach."""

    def gpu_drawer(self, threads: int) -> "GpuDrawer | None":
        """What draws results on their JPEG files, from so many threads at once. None leaves that to the CPU."""

    def warm_up(self, all_sizes: bool = False) -> None:
        """Do now what the first calls to `run` side by side would: with full batches, or with those of any size."""

    def interrupt(self) -> None:
        """Let the calls to `run` that would take long fail soon. Only `close` may follow."""

    def close(self) -> None: ...


@dataclass
class Launch:
    """Images that go through the model together."""

    indices: list[int]  # among the items of a `run`
    pixels: list[Any]
    placements: list[Placement]

    def own_rows(self, min_scores: np.ndarray) -> np.ndarray:
        """The rows of a `run`'s `min_scores` that concern these images."""
        return min_scores if len(min_scores) == 1 else min_scores[self.indices]


def launches(images: Iterable[tuple[int, Pixels, Placement]], batch: int) -> Iterator[Launch]:
    """Sort images, each with its index and placement, into launches of up to `batch` that share a canvas."""
    by_canvas: dict[tuple[int, int], Launch] = defaultdict(lambda: Launch([], [], []))
    for index, pixels, placement in images:
        canvas = (placement.canvas_width, placement.canvas_height)
        launch = by_canvas[canvas]
        launch.indices.append(index)
        launch.pixels.append(pixels)
        launch.placements.append(placement)
        if len(launch.indices) == batch:
            yield by_canvas.pop(canvas)
    yield from by_canvas.values()
