"""The totals of the events that tracking found, for each sequence and overall."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from pipeline.results import Detections, Result
from pipeline.text import printable
from pipeline.tracking.events import Event
from pipeline.tracking.regions import Regions, parse_regions
from pipeline.tracking.sequences import StillClock, sequence_of
from pipeline.video import CameraLost

Totals = dict[str, list[dict[str, Any]]]  # "lines" and "zones", as docs/tracking.md describes them


class Counts:
    """Adds up the events of `Detector.stream`.

    Args:
        lines, zones, fps: as `stream` was given them.

    Raises:
        PipelineError: one of them is not valid.
    """

    def __init__(self, lines: Iterable[Any] = (), zones: Iterable[Any] = (), fps: float | None = None) -> None:
        self._regions = parse_regions(lines, zones)
        self._clock = StillClock(fps)
        self._tallies: dict[str, _Tally] = {}

    def add(self, result: Result) -> None:
        """Take the next result. Give it all of them, in order."""
        if isinstance(result, Detections):
            name = sequence_of(result)
            tally = self._tallies.get(name)
            if tally is None:
                tally = _Tally(_zero_totals(self._regions))
                self._tallies[name] = tally
            if result.frame == 0:  # the same video may be given twice
                tally.end_visits()
            tally.time = self._clock.tick(name) if result.time is None else result.time
            if result.events:
                tally.add(result.events)
        elif isinstance(result, CameraLost):
            if result.source in self._tallies:
                self._tallies[result.source].add(result.events)
        else:
            self._clock.tick(sequence_of(result))

    def of(self, sequence: str) -> Totals:
        """The totals of one sequence so far, as plain data. `sequence_of` gives its name."""
        tally = self._tallies.get(sequence)
        if tally is None:
            return _zero_totals(self._regions)
        tally = deepcopy(tally)
        tally.end_visits()
        return tally.totals

    def restore(self, sequence: str, totals: Totals) -> None:
        """Take over what `of` gave for a sequence that an earlier run finished."""
        self._tallies[sequence] = _Tally(deepcopy(totals))

    def to_dict(self) -> dict[str, Any]:
        """The totals of all sequences together, and under "sources" those of each."""
        sources = {name: self.of(name) for name in sorted(self._tallies)}
        overall = _zero_totals(self._regions)
        for kind, group in self._regions.points().items():
            key = f"{kind}s"
            for index, points in enumerate(group):
                for totals in sources.values():
                    _add_up(overall[key][index], totals[key][index])
                overall[key][index]["points"] = points.tolist()
        return {**overall, "sources": sources}

    def describe(self) -> list[str]:
        """A sentence for each line and zone, over all sequences."""
        overall = self.to_dict()
        sentences = []
        for line, totals in zip(self._regions.lines, overall["lines"], strict=True):
            parts = []
            for direction in line.directions:
                by_class = {name: counts[direction] for name, counts in totals["classes"].items()}
                parts.append(f"{totals[direction]:,} {direction}{_listed(by_class)}")
            sentences.append(f"Line {totals['line']}: {', '.join(parts)}")
        for totals in overall["zones"]:
            by_class = {name: counts["entries"] for name, counts in totals["classes"].items()}
            sentence = f"Zone {totals['zone']}: {totals['entries']:,} entered{_listed(by_class)}"
            if totals["entries"]:
                mean = totals["seconds"] / totals["entries"]
                sentence += f", at most {totals['max_occupancy']:,} at once, {mean:.1f} s each on average"
            sentences.append(sentence)
        return sentences


class _Tally:
    """The totals of one sequence, and the visits whose time is not in them yet."""

    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self.time = 0.0  # of the latest frame
        self._entries: dict[tuple[int, int], Event] = {}  # by zone and track

    def add(self, events: list[Event]) -> None:
        for event in events:
            if event["event"] == "cross":
                line = self.totals["lines"][event["line"] - 1]
                crossings = {key: int(key == event["direction"]) for key in line if key not in ("line", "classes")}
                _add_for_class(line, event["name"], crossings)
            elif event["event"] == "enter":
                self._entries[event["zone"], event["track_id"]] = event
                self._add_to_zone(event, entries=1, seconds=0.0)
            elif event["event"] == "exit":
                del self._entries[event["zone"], event["track_id"]]
                self._add_to_zone(event, entries=0, seconds=event["seconds"])
        inside = Counter(zone for zone, _ in self._entries)
        for zone in self.totals["zones"]:
            zone["occupancy"] = inside[zone["zone"]]
            zone["max_occupancy"] = max(zone["max_occupancy"], zone["occupancy"])

    def end_visits(self) -> None:
        """Add the time of those that are still inside, up to the latest frame."""
        for entry in self._entries.values():
            self._add_to_zone(entry, entries=0, seconds=self.time - entry["time"])
        self._entries.clear()

    def _add_to_zone(self, event: Event, entries: int, seconds: float) -> None:
        _add_for_class(self.totals["zones"][event["zone"] - 1], event["name"], {"entries": entries, "seconds": seconds})


def _zero_totals(regions: Regions) -> Totals:
    lines = [
        {"line": number, **dict.fromkeys(line.directions, 0), "classes": {}}
        for number, line in enumerate(regions.lines, 1)
    ]
    zones = [
        {"zone": number, "entries": 0, "occupancy": 0, "max_occupancy": 0, "seconds": 0.0, "classes": {}}
        for number in range(1, len(regions.zones) + 1)
    ]
    return {"lines": lines, "zones": zones}


def _add_for_class(totals: dict[str, Any], name: str, amounts: dict[str, Any]) -> None:
    _add_up(totals, {**amounts, "classes": {name: amounts}})


def _add_up(totals: dict[str, Any], more: dict[str, Any]) -> None:
    """Add one line's or zone's figures to `totals`."""
    for key, value in more.items():
        if key == "classes":
            for name, amounts in value.items():
                _add_up(totals[key].setdefault(name, {}), amounts)
        elif key == "max_occupancy":
            totals[key] = max(totals[key], value)
        elif key not in ("line", "zone"):
            totals[key] = round(totals.get(key, 0) + value, 6)


def _listed(by_class: dict[str, int]) -> str:
    """Such as " (car 3, bus 1)"."""
    parts = [f"{printable(name)} {count:,}" for name, count in Counter(by_class).most_common() if count]
    return f" ({', '.join(parts)})" if parts else ""
