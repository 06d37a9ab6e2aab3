"""ByteTrack (Zhang et al., 2022) on arrays: each frame takes a fixed number of NumPy calls, however many objects."""

import numpy as np

from pipeline.geometry import box_iou
from pipeline.tracking import motion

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


class ByteTracker:
    """Gives the objects of one sequence of frames their numbers, from 1.

    Confident boxes continue tracks or start them. Weak boxes only continue a track that was seen in the frame before.
    It differs from the paper in three ways: it goes by time and not by frames, a track has its number from its first
    frame, and a track that overlaps no box is looked for as far away as its position is uncertain.

    Attributes:
        ids: INT64 [tracks], the tracks that are alive, seen or not.
    """

    def __init__(self) -> None:
        from scipy.optimize import linear_sum_assignment  # takes half a second, which only tracking should cost

        self._assign = linear_sum_assignment
        self._next_id = 1
        self._time = 0.0
        self.forget()

    def forget(self) -> None:
        """End all tracks. Their numbers are not used again."""
        self.ids = np.empty(0, np.int64)
        self._state = motion.start(np.empty((4, 0)))
        self._deadlines = np.empty(0)  # until when each is kept
        self._was_seen = np.empty(0, bool)  # in the frame before
        self._newcomers = 0  # the last so many tracks were started in the frame before

    def update(
        self, xyxy: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, confident: np.ndarray, time: float
    ) -> np.ndarray:
        """Take the next frame.

        Args:
            xyxy, scores, class_ids: its N boxes, best score first.
            confident: bool [N], which of them may start a track.
            time: in seconds, not before that of the last frame.

        Returns:
            INT64 [N]: each box's track, or 0 for a weak box that continues none and for a second box on one object.
        """
        track_ids = np.zeros(len(scores), np.int64)
        boxes = np.ascontiguousarray(xyxy.T, np.float64)
        if len(self.ids):
            self._state = motion.predict(self._state, time - self._time)
            self._continue_tracks(boxes, scores, confident, track_ids, time)
        self._time = time
        self._newcomers = 0
        unclaimed = (confident > track_ids).nonzero()[0]
        if len(unclaimed):
            self._start_tracks(boxes, _without_duplicates(boxes, class_ids, unclaimed, track_ids), track_ids, time)
        return track_ids

    def _continue_tracks(
        self, boxes: np.ndarray, scores: np.ndarray, confident: np.ndarray, track_ids: np.ndarray, time: float
    ) -> None:
        seen = np.zeros(len(self.ids), bool)
        if len(scores):
            box_of_track = np.zeros(len(self.ids), np.intp)

            def join(tracks: np.ndarray, chosen: np.ndarray) -> None:
                seen[tracks] = True
                box_of_track[tracks] = chosen
                track_ids[chosen] = self.ids[tracks]

            tracks, chosen = self._best_pairs(self._affinity(boxes, scores, confident))
            join(tracks, chosen)
            if len(tracks) < len(self.ids):
                unclaimed = (confident > track_ids).nonzero()[0]
                if len(unclaimed):
                    join(*self._search(boxes, (~seen).nonzero()[0], unclaimed))
            motion.correct(self._state, boxes.take(box_of_track, axis=1), seen)
            self._deadlines[seen] = time + LOST_SECONDS
        self._was_seen = seen
        if np.count_nonzero(seen) < len(seen):
            self._end_tracks(time)

    def _affinity(self, boxes: np.ndarray, scores: np.ndarray, confident: np.ndarray) -> np.ndarray:
        """[tracks,N]: how well each box continues each track, or 0 if it cannot."""
        affinity = _all_ious(self._state[motion.BOX], boxes)
        if np.count_nonzero(confident) == len(confident):
            allowed = affinity >= _MIN_IOU
        else:
            allowed = affinity >= np.where(confident, _MIN_IOU, _MIN_WEAK_IOU)
            allowed &= self._was_seen[:, None] | confident
            scores = np.where(confident, scores, scores * _WEAK_WEIGHT)
        affinity *= allowed * scores
        if self._newcomers:
            affinity[-self._newcomers :] *= _NEWCOMER_WEIGHT
        return affinity

    def _search(self, boxes: np.ndarray, tracks: np.ndarray, unclaimed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pair left-over tracks and boxes after widening both, as fast objects and low frame rates need."""
        tracks = tracks[self._was_seen[tracks]]
        if not len(tracks):
            return tracks, tracks
        state = self._state[:, tracks]
        margins = np.minimum(_SEARCH_DEVIATIONS * motion.uncertainty(state), _MAX_SEARCH_MARGIN)[:, None, None]
        expected = _widened(state[motion.BOX].T[:, None], margins)
        affinity = box_iou(expected, _widened(boxes.T[unclaimed], margins))
        rows, columns = self._best_pairs(affinity * (affinity >= _MIN_IOU))
        return tracks[rows], unclaimed[columns]

    def _best_pairs(self, affinity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of the pairs that have the most affinity together."""
        rows, columns = self._assign(affinity, maximize=True)
        possible = affinity[rows, columns].nonzero()[0]
        return rows[possible], columns[possible]

    def _end_tracks(self, time: float) -> None:
        alive = self._deadlines >= time
        if np.count_nonzero(alive) < len(alive):
            self.ids = self.ids[alive]
            self._state = self._state.compress(alive, axis=1)
            self._deadlines = self._deadlines[alive]
            self._was_seen = self._was_seen[alive]

    def _start_tracks(self, boxes: np.ndarray, chosen: np.ndarray, track_ids: np.ndarray, time: float) -> None:
        count = len(chosen)
        if not count:
            return
        ids = np.arange(self._next_id, self._next_id + count, dtype=np.int64)
        track_ids[chosen] = ids
        self._next_id += count
        self._newcomers = count
        self.ids = np.concatenate([self.ids, ids])
        self._state = np.concatenate([self._state, motion.start(boxes[:, chosen])], axis=1)
        self._deadlines = np.concatenate([self._deadlines, np.full(count, time + NEWCOMER_SECONDS)])
        self._was_seen = np.concatenate([self._was_seen, np.ones(count, bool)])


def _all_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N,M] for boxes [4,N] and [4,M]. With each coordinate contiguous, NumPy's inner loops are long and quick."""
    return box_iou(first.T[:, None], second.T)


def _widened(xyxy: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Boxes [...,4], grown on every side by `margins` times their size."""
    growth = (xyxy[..., 2:] - xyxy[..., :2]) * margins
    return xyxy + np.concatenate([-growth, growth], axis=-1)


def _without_duplicates(
    boxes: np.ndarray, class_ids: np.ndarray, unclaimed: np.ndarray, track_ids: np.ndarray
) -> np.ndarray:
    """Those of the `unclaimed` boxes that do not repeat a tracked or better box under another class.

    NMS works within each class, so an object whose class is in doubt comes as several boxes.
    """
    repeats = _all_ious(boxes[:, unclaimed], boxes) >= _DUPLICATE_IOU
    repeats &= class_ids[unclaimed, None] != class_ids
    kept = track_ids > 0
    kept[unclaimed] = True
    for row in np.flatnonzero(repeats.any(axis=1)).tolist():
        box = unclaimed[row]
        has_priority = track_ids > 0
        has_priority[:box] = kept[:box]
        kept[box] = not (repeats[row] & has_priority).any()
    return unclaimed[kept[unclaimed]]
