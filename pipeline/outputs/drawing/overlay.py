"""What tracking adds to a frame's drawing. Each result carries its own, so frames can be drawn in any order."""

from typing import NamedTuple

import numpy as np

TRAIL_SECONDS = 1.0


class Sighting(NamedTuple):
    """The boxes of an earlier frame."""

    time: float
    track_id: np.ndarray
    xyxy: np.ndarray


class Marker(NamedTuple):
    """A line or a zone, with its totals in words."""

    points: np.ndarray  # [N,2]; two make a line, and more a polygon
    text: str


class Overlay(NamedTuple):
    time: float
    trail: tuple[Sighting, ...]  # the oldest first
    markers: list[Marker]
