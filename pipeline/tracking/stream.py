"""Tracking as a filter over a stream of results, with a tracker for each sequence."""

import logging
from collections import deque
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.models.files import export_again
from pipeline.outputs.drawing.overlay import TRAIL_SECONDS, Overlay, Sighting
from pipeline.results import Detections, Result
from pipeline.text import printable
from pipeline.tracking.bytetrack import Step, Tracker, advance
from pipeline.tracking.events import EventFinder
from pipeline.tracking.regions import Regions, out_of_view, parse_regions
from pipeline.tracking.sequences import StillClock, sequence_of
from pipeline.video import CameraLost, is_live

log = logging.getLogger("pipeline")

WEAK_SCORE = 0.1  # down to which a box can continue a track
_TRAIL_POINTS = 12


def weak_scores(min_scores: np.ndarray, baked_conf: float | None, model: Path) -> np.ndarray:
    """The scores to ask of a model when tracking, with a warning if it cannot go as low as tracking wants.

    Args:
        min_scores: FP32 [1,classes], as without tracking. A class at infinity stays unwanted.
        baked_conf: the lowest score that the model gives, or None if it takes any threshold.
        model: its file, for the warning.
    """
    lowest = WEAK_SCORE
    if baked_conf is not None and baked_conf > WEAK_SCORE:
        lowest = baked_conf
        log.warning(
            "warning: %s gives no scores below %g, so tracks will break more often where objects are partly hidden. "
            "For scores down to %g: %s, then build again",
            *(model.name, baked_conf, WEAK_SCORE, export_again(model, "--conf", WEAK_SCORE)),
        )
    return np.where(np.isinf(min_scores), min_scores, np.minimum(min_scores, lowest)).astype(np.float32)


class Tracking:
    """Gives results their `track_id`, `events` and `overlay`.

    Args:
        min_scores: [1,classes], the score to exceed for starting a track. The results go lower: see `weak_scores`.
        lines, zones: where to count, as `parse_regions` takes them.
        fps: the rate at which still images were taken.
        report_weak: keep the boxes below `min_scores` that continue a track. Otherwise they work unseen.

    Raises:
        PipelineError: a line, a zone or the rate is not valid.
    """

    def __init__(
        self,
        min_scores: np.ndarray,
        *,
        lines: Iterable[Any] = (),
        zones: Iterable[Any] = (),
        fps: float | None = None,
        report_weak: bool = True,
    ) -> None:
        self._start_scores = min_scores.ravel()
        self._regions = parse_regions(lines, zones)
        self._clock = StillClock(fps)
        self._report_weak = report_weak
        self._sequences: dict[str, _Sequence] = {}
        self._file: str | None = None  # the video file that is being tracked

    def follow(self, results: Iterable[Result]) -> Generator[Result, None, None]:
        """Yield a result for each of `results`, which is closed when this is. What is tracked already passes."""
        try:
            for result in results:
                if isinstance(result, Detections):
                    yield self.track([result])[0] if result.track_id is None else result
                    continue
                if not isinstance(result, CameraLost):
                    self._clock.tick(sequence_of(result))  # an image that cannot be read has taken its time
                elif result.source in self._sequences:
                    self._sequences[result.source].interrupt(result)
                yield result
        finally:
            if isinstance(results, Generator):
                results.close()

    def start_file(self) -> "_Sequence":
        """A sequence for one of several videos that are decoded at once, which may have the same name."""
        return _Sequence(self._regions)

    def track(self, frames: list[Detections], sequences: "list[_Sequence] | None" = None) -> list[Detections]:
        """Track the next frame of each of several different sequences: those given, or those that the frames name."""
        sequences = sequences or [self._sequence(found) for found in frames]
        steps = []
        for sequence, found in zip(sequences, frames, strict=True):
            time = self._clock.tick(sequence_of(found)) if found.time is None else found.time
            steps.append(Step(sequence.tracker, found, max(time, sequence.tracker.time)))
        all_track_ids = advance(steps, self._start_scores)
        return list(map(self._finish, sequences, frames, all_track_ids))

    def _sequence(self, found: Detections) -> "_Sequence":
        name = sequence_of(found)
        if name not in self._sequences or found.frame == 0:
            if found.frame is not None and not is_live(name):  # files come one after the other, so the last has ended
                if self._file is not None:
                    del self._sequences[self._file]
                self._file = name
            self._sequences[name] = _Sequence(self._regions)
        return self._sequences[name]

    def _finish(self, sequence: "_Sequence", found: Detections, track_ids: np.ndarray) -> Detections:
        """The frame with its tracks, and without the boxes that are not to be reported."""
        if found.truncated and len(found) and found.confidence[-1] <= self._start_scores.min():
            found.truncated = False  # only weak boxes can be missing
        sequence.annotate(found, track_ids)
        is_reported = track_ids > 0
        if not self._report_weak:
            is_reported &= found.confidence > self._start_scores[found.class_id]
        reported = is_reported.nonzero()[0]
        return found if len(reported) == len(track_ids) else found[reported]


class _Sequence:
    """All that is remembered of one video, camera or folder."""

    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self.tracker = Tracker()
        self._finder = EventFinder(regions)
        self._counts = bool(regions.lines or regions.zones)
        self._recent: deque[Sighting] = deque(maxlen=_TRAIL_POINTS)
        self._trail: tuple[Sighting, ...] = ()

    def annotate(self, found: Detections, track_ids: np.ndarray) -> None:
        """Give the frame that the tracker has just taken its `track_id`, `events` and `overlay`."""
        if not self._recent:
            for region in out_of_view(self._regions, found.width, found.height):
                where = f"the {found.width}x{found.height} frames of {printable(sequence_of(found))}"
                log.warning("warning: %s is not in %s. Give its points in pixels", region, where)
        time = self.tracker.time
        found.track_id = track_ids
        if self._counts:
            events = self._finder.update(found, track_ids, self.tracker.tracks.ids, time)
            if events:
                found.events = [*(found.events or ()), *events]
        found.overlay = Overlay(time, self._trail, self._finder.markers)
        if not self._recent or time - self._recent[-1].time >= TRAIL_SECONDS / _TRAIL_POINTS:
            self._recent.append(Sighting(time, track_ids.copy(), found.xyxy.copy()))  # callers may change theirs
            self._trail = tuple(self._recent)

    def interrupt(self, lost: CameraLost) -> None:
        """End the tracks of a camera that has gone. Its record gets their exits."""
        self.tracker.forget()
        lost.events.extend(self._finder.forget(self.tracker.time))
