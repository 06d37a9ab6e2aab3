"""What both back ends do to run pictures in tiles: load them whole, cut them, and merge what the model finds."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from pipeline.backends.base import Launch, launches
from pipeline.backends.inputs import load_pixels
from pipeline.concurrency import Budget
from pipeline.errors import ImageError
from pipeline.images import decode
from pipeline.images.formats import identify
from pipeline.images.jpeg import MAX_PIXELS
from pipeline.images.pictures import DeviceImage, Frame
from pipeline.results import BatchResult, Detections, ImageRows
from pipeline.tiling.grid import Tiling, lay_grid
from pipeline.tiling.merge import merge_views
from pipeline.tiling.views import cut

Picture = tuple[int, np.ndarray | DeviceImage]  # at its full size, after its index among the items of a `run`
Part = tuple[list[int], BatchResult]  # as `BatchResult.merge` takes it
# Takes a launch, its rows of `min_scores`, and whether it is the only launch for its pictures.
Infer = Callable[[Launch, np.ndarray, bool], BatchResult]

HOST_BYTES = 2 * 3 * MAX_PIXELS  # the decoded pictures that all calls to one back end's `run` hold together
GROUP_BYTES = 256 << 20  # those that one call holds, unless a single picture is larger


class TiledRun(NamedTuple):
    """One call to a back end's `run`, and its results so far."""

    items: list[Any]
    min_scores: np.ndarray
    parts: list[Part]
    errors: dict[int, str]


class Tiler:
    """Runs a back end's pictures in tiles. Thread-safe.

    Args:
        batch: the most views in a launch.
        agnostic: detections of different classes may be one object.
        threads: on which pictures are decoded, and launches run, side by side.
        has_limit: the user set `max_det`, which classes that are not wanted must not use up.
    """

    def __init__(
        self, tiling: Tiling, batch: int, agnostic: bool, bit_depth: int | None, threads: Executor, has_limit: bool
    ) -> None:
        self._has_limit = has_limit
        self._tiling = tiling
        self._batch = batch
        self._agnostic = agnostic
        self._bit_depth = bit_depth
        self._threads = threads
        self._memory = Budget(HOST_BYTES)

    def load(self, run: TiledRun, indices: Iterable[int]) -> Generator[list[tuple[int, np.ndarray]], None, None]:
        """Decode these items on the host, in groups. Each list is emptied when the next is asked for.

        Close the generator, since it holds a share of the memory budget while it waits.
        """
        for group, size in self._in_groups(run.items, indices):
            with self._memory.hold(size):
                pictures = self._decode(run, group)
                try:
                    if pictures:
                        yield pictures
                finally:
                    pictures.clear()

    def detect(self, run: TiledRun, pictures: Sequence[Picture], infer: Infer, side_by_side: bool = False) -> None:
        """Add the pictures' results to `run`. Their views share launches, which may run `side_by_side`."""
        grids = {}
        views: list[tuple[int, Any, Any]] = []
        for index, pixels in pictures:
            item = run.items[index]
            pixel_aspect = item.pixel_aspect if isinstance(item, Frame) else 1.0
            try:
                grid = lay_grid(self._tiling, *_upright_size(pixels), pixel_aspect)
            except ImageError as error:
                run.errors[index] = str(error)
                continue
            grids[index] = grid
            views += zip(count(len(views)), cut(pixels, grid.views), grid.placements)
        if not views:
            return

        min_scores = run.min_scores
        if len(min_scores) > 1:
            min_scores = min_scores[list(grids)].repeat([len(grid.views) for grid in grids.values()], axis=0)
        wanted = np.isfinite(min_scores)
        if not (self._has_limit or self._agnostic):
            # A tile can overrule the shrunken picture with any class, so all are sought.
            min_scores = np.where(wanted, min_scores, min_scores.min(axis=1, keepdims=True))

        planned = list(launches(views, self._batch))

        def run_launch(launch: Launch) -> Part:
            return launch.indices, infer(launch, launch.own_rows(min_scores), len(planned) == 1)

        apply = self._threads.map if side_by_side else map
        found = BatchResult.merge(list(apply(run_launch, planned)), {})
        rows = cast(list[ImageRows], found.images)
        start = 0
        for index, grid in grids.items():
            stop = start + len(grid.views)
            own = wanted[start if len(wanted) > 1 else 0]
            run.parts.append(([index], _of_classes(merge_views(found, rows[start:stop], grid, self._agnostic), own)))
            start = stop

    def _in_groups(self, items: list[Any], indices: Iterable[int]) -> Iterable[tuple[list[int], int]]:
        """The indices in groups of up to `GROUP_BYTES`, each with its bytes."""
        group: list[int] = []
        total = 0
        for index in indices:
            size = self._decoded_size(items[index])
            if group and total + size > GROUP_BYTES:
                yield group, total
                group = []
                total = 0
            group.append(index)
            total += size
        if group:
            yield group, total

    def _decoded_size(self, item: Any) -> int:
        """The bytes of an item's pixels, or 0 if it cannot be used. Decoding will then say why."""
        if isinstance(item, Frame):
            item = item.pixels
        with suppress(ImageError), decode.damage_reported():
            if isinstance(item, str):
                # The file is read again later: an uncompressed one must not wait in memory for its turn.
                with self._memory.hold(Path(item).stat().st_size):
                    return self._decoded_size(decode.read(item))
            header: Any = identify(item) if isinstance(item, bytes) else item
            height, width = header.shape[:2] if hasattr(header, "shape") else (header.height, header.width)
            if width * height <= MAX_PIXELS:
                return 3 * width * height
        return 0

    def _decode(self, run: TiledRun, group: list[int]) -> list[tuple[int, np.ndarray]]:
        def decode_one(index: int) -> np.ndarray | None:
            item = run.items[index]
            try:
                return load_pixels(item.pixels if isinstance(item, Frame) else item, self._bit_depth)
            except ImageError as error:
                run.errors[index] = str(error)
                return None

        apply = self._threads.map if len(group) > 1 else map
        decoded = zip(group, apply(decode_one, group), strict=True)
        return [(index, pixels) for index, pixels in decoded if pixels is not None]


def _of_classes(picture: BatchResult, wanted: np.ndarray) -> BatchResult:
    """One picture's result without the classes that are not `wanted`."""
    if wanted.all():
        return picture
    kept = cast(Detections, picture.image(0))[wanted[picture.class_id]]
    rows = ImageRows(0, len(kept), kept.width, kept.height, kept.truncated)
    arrays = (kept.xyxy, kept.confidence, kept.class_id, kept.keypoints, kept.corners)
    return BatchResult(picture.names, [rows], *arrays, kept.rle)


def _upright_size(pixels: np.ndarray | DeviceImage) -> tuple[int, int]:
    if isinstance(pixels, DeviceImage):
        return pixels.upright_size
    return pixels.shape[1], pixels.shape[0]
