"""Frames that no model gave."""

import numpy as np

from pipeline import Detections
from pipeline.tracking import Tracking

NAMES = ("car", "truck", "phone")
MIN_SCORES = np.full((1, 3), 0.25, np.float32)


def box(x, y, score=0.9, class_id=0, size=40):
    """A square around a centre."""
    return (x - size / 2, y - size / 2, x + size / 2, y + size / 2, score, class_id)


def frame(rows, number=None, time=None, source="a.mp4"):
    rows = np.array(sorted(rows, key=lambda row: -row[4]), np.float32).reshape(-1, 6)
    classes = rows[:, 5].astype(np.int32)
    return Detections(rows[:, :4], rows[:, 4], classes, NAMES, 640, 480, source, frame=number, time=time)


def video(frames, source="a.mp4", fps=25):
    return [frame(rows, number, number / fps, source) for number, rows in enumerate(frames)]


def track(results, **options):
    return list(Tracking(MIN_SCORES, **options).follow(results))


def ids(results):
    return [found.track_id.tolist() for found in results]


def events(results):
    return [event for found in results for event in found.events or ()]
