"""The lines and zones at which objects are counted, in pixels of the upright frame."""

import math
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import PipelineError

_MAX_COORDINATE = 1_000_000


class Line:
    """A segment that objects cross.

    Attributes:
        points: FP64 [2,2], its ends.
        normal: the unit vector across it that points down or right.
        directions: the names for crossing along `normal` and against it. They do not depend on the order of the ends.
    """

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        self._x, self._y = points[0].tolist()
        self._width, self._height = (points[1] - points[0]).tolist()
        self._length = math.hypot(self._width, self._height)
        if abs(self._width) >= abs(self._height):
            self.directions = ("down", "up")
            scale = math.copysign(self._length, self._width)
        else:
            self.directions = ("right", "left")
            scale = math.copysign(self._length, -self._height)
        self.normal = (-self._height / scale, self._width / scale)

    def distance(self, x: float, y: float) -> float:
        """How far a point is from the endless line, along `normal`."""
        return (x - self._x) * self.normal[0] + (y - self._y) * self.normal[1]

    def spans(self, x: float, y: float) -> bool:
        """Whether a point on the endless line lies between the ends."""
        return 0 <= (x - self._x) * self._width + (y - self._y) * self._height <= self._length**2


class Zone:
    """A polygon that objects stay in.

    Attributes:
        points: FP64 [corners,2].
    """

    def __init__(self, points: np.ndarray) -> None:
        from cv2 import pointPolygonTest

        self.points = points
        self._contour = points.astype(np.float32)
        self._test = pointPolygonTest

    def depth(self, x: float, y: float) -> float:
        """How far a point is inside, which is negative outside."""
        return self._test(self._contour, (x, y), True)


class Regions(NamedTuple):
    lines: list[Line]
    zones: list[Zone]

    def points(self) -> dict[str, list[np.ndarray]]:
        """The points of each, under "line" and "zone"."""
        return {"line": [line.points for line in self.lines], "zone": [zone.points for zone in self.zones]}


def parse_regions(lines: Iterable[Any] = (), zones: Iterable[Any] = ()) -> Regions:
    """Check lines and zones as users give them: each as x1, y1, x2, y2, ... or as a list of (x, y) points.

    Raises:
        PipelineError: one of them is no line or no polygon.
    """
    regions = Regions([], [])
    for given in _each(lines, "lines"):
        points = _points(given)
        if points is None or len(points) != 2:
            raise PipelineError(f"a line is four numbers of pixels, X1,Y1,X2,Y2, not {_shown(given)}")
        if (points[0] == points[1]).all():
            raise PipelineError(f"the line {_shown(given)} has no length. Give two different points")
        regions.lines.append(Line(points))
    for given in _each(zones, "zones"):
        points = _points(given)
        if points is None or len(points) < 3:
            raise PipelineError(
                f"a zone is three or more corners in pixels, X1,Y1,X2,Y2,X3,Y3,..., not {_shown(given)}"
            )
        if np.linalg.matrix_rank(points - points[0]) < 2:
            raise PipelineError(f"the zone {_shown(given)} has no area. Give corners that are not all on one line")
        if _crosses_itself(points):
            raise PipelineError(f"the sides of the zone {_shown(given)} cross. Give its corners in order around it")
        regions.zones.append(Zone(points))
    return regions


def out_of_view(regions: Regions, width: int, height: int) -> Iterator[str]:
    """The lines and zones, by name, that lie beside frames of this size, or that are given as fractions of them."""
    for kind, group in regions.points().items():
        for number, points in enumerate(group, 1):
            low = points.min(axis=0)
            high = points.max(axis=0)
            if (high <= 1).all() or (high < 0).any() or (low > (width, height)).any():
                yield f"{kind} {number}"


def _each(regions: Iterable[Any], kind: str) -> Iterator[Any]:
    for given in regions:
        if isinstance(given, Real):
            raise PipelineError(f"give a list of {kind}, also for one: put [ and ] around its numbers")
        yield given


def _points(given: Any) -> np.ndarray | None:
    """FP64 [N,2], or None if these are not points."""
    try:
        numbers = np.array(given, np.float64)
    except (TypeError, ValueError):
        return None
    is_flat = numbers.ndim == 1 and len(numbers) % 2 == 0
    is_paired = numbers.ndim == 2 and numbers.shape[1] == 2
    if not (is_flat or is_paired) or not (np.abs(numbers) <= _MAX_COORDINATE).all():
        return None
    return numbers.reshape(-1, 2)


def _crosses_itself(corners: np.ndarray) -> bool:
    sides = np.roll(corners, -1, axis=0) - corners
    offsets = corners - corners[:, None]
    turns = sides[:, None, 0] * offsets[..., 1] - sides[:, None, 1] * offsets[..., 0]  # of each corner, from each side
    separates = turns * np.roll(turns, -1, axis=1) < 0  # side i has the ends of side j to its left and right
    return bool((separates & separates.T).any())


def _shown(given: Any) -> str:
    try:
        return ",".join(f"{number:g}" for number in np.ravel(given).tolist()) or "nothing"
    except (TypeError, ValueError):
        return repr(given)
