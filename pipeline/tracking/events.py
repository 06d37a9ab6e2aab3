"""From the tracks of one sequence to events: crossing a line, and entering and leaving a zone."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.outputs.drawing.overlay import Marker
from pipeline.results import Detections
from pipeline.tracking.regions import Line, Regions

Event = dict[str, Any]

# How far a box's centre must get from a line before it can count there, as a share of the box's size across the line.
_FIRST_CLEARANCE = 0.1  # so that an object that stands on the line from the start never counts
_CLEARANCE = 0.5  # after it has counted: the whole box
_EXIT_CLEARANCE = 0.25  # how far outside a zone it must get to have left, as a share of its shorter side


@dataclass(slots=True)
class _Passage:
    """Where one track is, for one line."""

    distance: float  # of its centre, signed
    side: int = 0  # 1 or -1: where it counts as being; 0 until it has been clear of the line
    is_armed: bool = False  # it has been clear of the line on that side
    clearance: float = _FIRST_CLEARANCE
    went_through: bool = False  # when its centre last changed sides, that was between the line's ends


@dataclass(slots=True)
class _Visit:
    """One track's stay in one zone. It counts once the track has two frames: a single box is often a mistake."""

    start: float
    end: float
    class_id: int | None = None  # as which it has entered


@dataclass(slots=True)
class _Track:
    number: int
    x: float
    y: float
    passages: list[_Passage]
    visits: dict[int, _Visit] = field(default_factory=dict)  # by the zone's number
    votes: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # the sum of scores for each class

    @property
    def class_id(self) -> int:
        return max(self.votes, key=self.votes.__getitem__)


class EventFinder:
    """Watches the centres of the boxes of one sequence.

    Attributes:
        markers: the lines and zones with their totals so far, for drawing.
    """

    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self._names: tuple[str, ...] = ()
        self._tracks: dict[int, _Track] = {}
        self._events: list[Event] = []
        self._time = 0.0
        self._totals: Counter[tuple[int, str]] = Counter()  # by a line's number and direction, or a zone's and event
        self.markers = self._markers()

    def update(self, found: Detections, track_ids: np.ndarray, alive: np.ndarray, time: float) -> list[Event]:
        """The events of the next frame. `track_ids` is 0 for a box to pass over, and `alive` lists all tracks."""
        self._time = time
        self._names = found.names
        lines = self._regions.lines
        columns = (track_ids.tolist(), found.xyxy.tolist(), found.class_id.tolist(), found.confidence.tolist())
        for number, (left, top, right, bottom), class_id, score in zip(*columns, strict=True):
            if not number:
                continue
            x = (left + right) / 2
            y = (top + bottom) / 2
            track = self._tracks.get(number)
            if track is None:
                track = _Track(number, x, y, [_Passage(line.distance(x, y)) for line in lines])
                self._tracks[number] = track
            track.votes[class_id] += score
            if lines:
                self._watch_lines(track, x, y, right - left, bottom - top)
            if self._regions.zones:
                self._watch_zones(track, x, y, min(right - left, bottom - top))
            track.x = x
            track.y = y
        if len(self._tracks) > len(alive):
            self._end_tracks(self._tracks.keys() - alive.tolist())
        return self._take_events()

    def forget(self, time: float) -> list[Event]:
        """End all tracks, and return their exits."""
        self._time = time
        self._end_tracks(set(self._tracks))
        return self._take_events()

    def _watch_lines(self, track: _Track, x: float, y: float, width: float, height: float) -> None:
        for index, line in enumerate(self._regions.lines):
            passage = track.passages[index]
            distance = line.distance(x, y)
            side = 1 if distance > 0 else -1
            if (distance > 0) != (passage.distance > 0):
                share = passage.distance / (passage.distance - distance)
                passage.went_through = line.spans(track.x + share * (x - track.x), track.y + share * (y - track.y))
            passage.distance = distance
            if side == passage.side and passage.is_armed:
                continue

            size = abs(line.normal[0]) * width + abs(line.normal[1]) * height
            is_clear = abs(distance) > passage.clearance * size
            if side == -passage.side and passage.went_through and (passage.is_armed or is_clear):
                self._cross(track, index + 1, line, side)
                passage.side = side
                passage.clearance = _CLEARANCE
                passage.is_armed = abs(distance) > _CLEARANCE * size
            elif is_clear:
                passage.side = side
                passage.is_armed = True

    def _cross(self, track: _Track, number: int, line: Line, side: int) -> None:
        direction = line.directions[side < 0]
        self._totals[number, direction] += 1
        self._emit({"event": "cross", "line": number, "direction": direction}, track, track.class_id)

    def _watch_zones(self, track: _Track, x: float, y: float, size: float) -> None:
        for number, zone in enumerate(self._regions.zones, 1):
            depth = zone.depth(x, y)
            visit = track.visits.get(number)
            if visit is None:
                if depth < 0:
                    continue
                is_known = track.x != x or track.y != y  # from an earlier frame
                visit = _Visit(self._time, self._time)
                track.visits[number] = visit
                if not is_known:
                    continue
            if depth >= 0:
                visit.end = self._time
            if visit.class_id is None:
                visit.class_id = track.class_id
                self._totals[number, "enter"] += 1
                self._emit({"event": "enter", "zone": number}, track, visit.class_id, visit.start)
            if depth < -_EXIT_CLEARANCE * size:
                self._leave(track, number)

    def _leave(self, track: _Track, zone: int) -> None:
        visit = track.visits.pop(zone)
        if visit.class_id is not None:
            self._totals[zone, "exit"] += 1
            event = {"event": "exit", "zone": zone, "seconds": round(visit.end - visit.start, 6)}
            self._emit(event, track, visit.class_id, visit.end)

    def _end_tracks(self, numbers: set[int]) -> None:
        for number in sorted(numbers):
            track = self._tracks.pop(number)
            for zone in list(track.visits):
                self._leave(track, zone)

    def _emit(self, event: Event, track: _Track, class_id: int, time: float | None = None) -> None:
        event["track_id"] = track.number
        event["class_id"] = class_id
        event["name"] = self._names[class_id]
        event["time"] = self._time if time is None else time
        self._events.append(event)

    def _take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        if events:
            self.markers = self._markers()
        return events

    def _markers(self) -> list[Marker]:
        markers = []
        for number, line in enumerate(self._regions.lines, 1):
            totals = ", ".join(f"{self._totals[number, direction]} {direction}" for direction in line.directions)
            markers.append(Marker(line.points, f"line {number}: {totals}"))
        for number, zone in enumerate(self._regions.zones, 1):
            entries = self._totals[number, "enter"]
            inside = entries - self._totals[number, "exit"]
            markers.append(Marker(zone.points, f"zone {number}: {entries} entered, {inside} inside"))
        return markers
