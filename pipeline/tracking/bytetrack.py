"""ByteTrack (Zhang et al., 2022) on arrays.

Confident boxes continue tracks or start them. Weak boxes only continue a track that was seen in the frame before. It
differs from the paper in three ways: it goes by time and not by frames, a track has its number from its first frame,
and a track that overlaps no box is looked for as far away as its position is uncertain.

A round takes one frame from each of several sequences through the same NumPy calls. Each call may hand over the GIL,
which costs more than its arithmetic while decoders are busy. A sequence's tracks do not depend on its company.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.geometry import box_iou
from pipeline.results import Detections
from pipeline.tracking import motion
from pipeline.tracking.pairs import Pairs, spans

LOST_SECONDS = 1.0  # for which a track that is not seen is kept
NEWCOMER_SECONDS = 0.35  # and one that was seen only once, which may have been a mistake

_MIN_IOU = 0.2  # between a track and a confident box
_MIN_WEAK_IOU = 0.5
_DUPLICATE_IOU = 0.7  # from which boxes of two classes show one object
# An assignment with these weights serves confident boxes first, as the paper's two rounds do.
_WEAK_WEIGHT = 1e-3
_NEWCOMER_WEIGHT = 0.5  # of a track that was started in the frame before
_SEARCH_DEVIATIONS = 1.5
_MAX_SEARCH_MARGIN = 1.0  # in box sizes
_PAIRS_AT_ONCE = 1 << 17  # bounds the memory for a round of crowded frames


class Tracks(NamedTuple):
    """The tracks that are alive, seen or not, along the last axis of each array."""

    ids: np.ndarray  # INT64
    state: np.ndarray  # as `motion` describes it
    deadlines: np.ndarray  # until when each is kept
    was_seen: np.ndarray  # in the frame before
    is_new: np.ndarray  # started in the frame before

    @classmethod
    def started(cls, ids: np.ndarray, boxes: np.ndarray, times: np.ndarray) -> "Tracks":
        """New tracks at `boxes` [4,N]."""
        everyone = np.ones(len(ids), bool)
        return cls(ids, motion.start(boxes), times + NEWCOMER_SECONDS, everyone, everyone)

    @classmethod
    def joined(cls, parts: Sequence["Tracks"]) -> "Tracks":
        """A copy of all, one after the other."""
        return cls(*[np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)])

    def select(self, index: slice | np.ndarray) -> "Tracks":
        return Tracks(*[array[..., index] for array in self])


_NO_TRACKS = Tracks.started(np.empty(0, np.int64), np.empty((4, 0)), np.empty(0))


class Tracker:
    """What is remembered of one sequence, whose objects are numbered from 1."""

    def __init__(self) -> None:
        self.tracks = _NO_TRACKS
        self.time = 0.0  # of its latest frame, in seconds
        self.last_id = 0

    def forget(self) -> None:
        """End all tracks. Their numbers are not used again."""
        self.tracks = _NO_TRACKS


class Step(NamedTuple):
    """The next frame of one sequence."""

    tracker: Tracker
    found: Detections
    time: float  # not before the tracker's


def advance(steps: Sequence[Step], start_scores: np.ndarray) -> Iterator[np.ndarray]:
    """Take a step in each of several different sequences.

    Args:
        start_scores: [classes], the score above which a box is confident.

    Yields:
        For each step, INT64 [boxes]: each box's track, or 0 for a weak box that continues none and for a second box on
        one object.
    """
    first = 0
    while first < len(steps):
        count = _fitting(steps[first:])
        yield from _Round(steps[first : first + count], start_scores).run()
        first += count


def _fitting(steps: Sequence[Step]) -> int:
    """How many of the first steps stay within `_PAIRS_AT_ONCE` together, but at least one."""
    rows = 0
    width = 0
    for count, step in enumerate(steps):
        rows += max(len(step.tracker.tracks.ids), len(step.found))
        width = max(width, len(step.found))
        if count and rows * width > _PAIRS_AT_ONCE:
            return count
    return len(steps)


class _Round:
    """The tracks and boxes of some steps, each in one set of arrays."""

    def __init__(self, steps: Sequence[Step], start_scores: np.ndarray) -> None:
        self._steps = steps
        self._times = np.array([step.time for step in steps])
        sequences = np.arange(len(steps))
        self._tracks = Tracks.joined([step.tracker.tracks for step in steps])
        self._track_sequences = sequences.repeat([len(step.tracker.tracks.ids) for step in steps])
        self._seen = np.zeros(len(self._track_sequences), bool)

        frames = [step.found for step in steps]
        self._box_sequences = sequences.repeat([len(found) for found in frames])
        self._boxes = np.concatenate([found.xyxy for found in frames]).T.astype(np.float64, order="C")
        self._scores = np.concatenate([found.confidence for found in frames])
        self._class_ids = np.concatenate([found.class_id for found in frames], dtype=np.intp)
        self._confident = self._scores > start_scores[self._class_ids]
        self._track_ids = np.zeros(len(self._scores), np.int64)  # of each box

    def run(self) -> list[np.ndarray]:
        """Update the trackers, and return each step's track ids."""
        self._continue_tracks()
        self._hand_back(self._without_duplicates(self._unclaimed()))
        return [self._track_ids[own] for own in spans(self._box_sequences, len(self._steps))]

    def _unclaimed(self) -> np.ndarray:
        """The confident boxes that have no track."""
        return (self._confident > self._track_ids).nonzero()[0]

    def _continue_tracks(self) -> None:
        state = self._tracks.state
        elapsed = np.array([step.time - step.tracker.time for step in self._steps])
        motion.predict(state, elapsed[self._track_sequences])
        if not len(self._scores):
            return
        box_of_track = np.zeros(len(self._seen), np.intp)

        def join(tracks: np.ndarray, boxes: np.ndarray) -> None:
            self._seen[tracks] = True
            self._track_ids[boxes] = self._tracks.ids[tracks]
            box_of_track[tracks] = boxes

        join(*self._match())
        missed = (self._tracks.was_seen > self._seen).nonzero()[0]
        if len(missed) and len(unclaimed := self._unclaimed()):
            join(*self._search(missed, unclaimed))
        motion.correct(state, self._boxes.take(box_of_track, axis=1), self._seen)

    def _match(self) -> tuple[np.ndarray, np.ndarray]:
        """Tracks, and the boxes that continue them where they were expected."""
        pairs = Pairs(self._track_sequences, self._box_sequences, len(self._steps))
        tracks, boxes, ious = pairs.overlapping(self._tracks.state[motion.BOX], self._boxes)
        confident = self._confident[boxes]
        allowed = np.where(confident, ious >= _MIN_IOU, (ious >= _MIN_WEAK_IOU) & self._tracks.was_seen[tracks])
        weights = self._scores[boxes] * allowed
        weights[~confident] *= _WEAK_WEIGHT
        weights[self._tracks.is_new[tracks]] *= _NEWCOMER_WEIGHT
        return pairs.best(tracks, boxes, ious * weights)

    def _search(self, tracks: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pair left-over tracks and boxes after widening both, as fast objects and low frame rates need."""
        pairs = Pairs(self._track_sequences[tracks], self._box_sequences[boxes], len(self._steps))
        rows, columns = pairs.all()
        state = self._tracks.state[:, tracks[rows]]
        margins = np.minimum(_SEARCH_DEVIATIONS * motion.uncertainty(state), _MAX_SEARCH_MARGIN)[:, None]
        ious = box_iou(_widened(state[motion.BOX].T, margins), _widened(self._boxes.T[boxes[columns]], margins))
        rows, columns = pairs.best(rows, columns, ious * (ious >= _MIN_IOU))
        return tracks[rows], boxes[columns]

    def _without_duplicates(self, unclaimed: np.ndarray) -> np.ndarray:
        """Those of the `unclaimed` boxes that do not repeat a tracked or better box under another class.

        NMS works within each class, so an object whose class is in doubt comes as several boxes.
        """
        if not len(unclaimed):
            return unclaimed
        pairs = Pairs(self._box_sequences[unclaimed], self._box_sequences, len(self._steps))
        rows, others, ious = pairs.overlapping(self._boxes[:, unclaimed], self._boxes)
        boxes = unclaimed[rows]
        repeats = (ious >= _DUPLICATE_IOU) & (self._class_ids[boxes] != self._class_ids[others])
        kept = np.zeros(len(self._scores), bool)
        kept[unclaimed] = True
        for box, other in zip(boxes[repeats].tolist(), others[repeats].tolist(), strict=True):
            if self._track_ids[other] or (other < box and kept[other]):
                kept[box] = False
        return kept.nonzero()[0]

    def _hand_back(self, starting: np.ndarray) -> None:
        """Give each tracker the tracks that live on, and new ones for the `starting` boxes."""
        sequences = self._track_sequences
        times = self._times[sequences]
        deadlines = np.where(self._seen, times + LOST_SECONDS, self._tracks.deadlines)
        tracks = Tracks(self._tracks.ids, self._tracks.state, deadlines, self._seen, np.zeros(len(times), bool))
        alive = (deadlines >= times).nonzero()[0]
        if len(alive) < len(times):
            tracks = tracks.select(alive)
            sequences = sequences[alive]
        if len(starting):
            sequences = np.concatenate([sequences, self._box_sequences[starting]])
            order = sequences.argsort(kind="stable")
            tracks = Tracks.joined([tracks, self._start_tracks(starting)]).select(order)
            sequences = sequences[order]

        for step, own in zip(self._steps, spans(sequences, len(self._steps)), strict=True):
            step.tracker.tracks = tracks.select(own)
            step.tracker.time = step.time

    def _start_tracks(self, boxes: np.ndarray) -> Tracks:
        sequences = self._box_sequences[boxes]
        for box, sequence in zip(boxes.tolist(), sequences.tolist(), strict=True):
            tracker = self._steps[sequence].tracker
            tracker.last_id += 1
            self._track_ids[box] = tracker.last_id
        return Tracks.started(self._track_ids[boxes], self._boxes[:, boxes], self._times[sequences])


def _widened(xyxy: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Boxes [N,4], grown on every side by `margins` [N,1] times their size."""
    growth = (xyxy[:, 2:] - xyxy[:, :2]) * margins
    return xyxy + np.concatenate([-growth, growth], axis=1)
