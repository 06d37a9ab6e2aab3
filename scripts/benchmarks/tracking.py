"""What tracking and counting cost for each frame, on generated boxes: python -m scripts.benchmarks.tracking"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from pipeline import Detections
from pipeline.tracking import Tracking

OBJECTS = 30
FRAMES = 300
REPEATS = 7
SEQUENCES = (1, 8, 32)  # that are tracked together
LINES = [(0, 500, 1920, 500)]
ZONES = [(0, 0, 900, 0, 900, 600, 0, 600)]


def generated_frames(weak_boxes: int, miss_rate: float) -> list[Detections]:
    """Objects that drift over a 1080p frame, among stray boxes with low scores."""
    random = np.random.default_rng(0)
    starts = random.uniform((100, 50), (1700, 950), (OBJECTS, 2))
    velocities = random.uniform(-2, 2, (OBJECTS, 2))
    sizes = random.uniform(50, 130, (OBJECTS, 2))
    frames = []
    for number in range(FRAMES):
        corners = starts + velocities * number
        objects = np.hstack([corners, corners + sizes]) + random.normal(0, 1, (OBJECTS, 4))
        objects = objects[random.random(OBJECTS) >= miss_rate]
        strays = random.uniform(0, 1000, (weak_boxes, 2))
        boxes = np.vstack([objects, np.hstack([strays, strays + 40])]).astype(np.float32)
        scores = np.concatenate([np.linspace(0.9, 0.4, len(objects)), np.full(weak_boxes, 0.15)]).astype(np.float32)
        classes = np.zeros(len(boxes), np.int32)
        found = Detections(boxes, scores, classes, ("thing",), 1920, 1080, "clip.mp4", frame=number, time=number / 30)
        frames.append(found)
    return frames


def microseconds(start: Callable[[], Callable[[Any], object]], frames: list[Any]) -> float:
    """For one frame, in the quickest run. `start` gives a new tracker's function."""
    runs = []
    for _ in range(REPEATS):
        step = start()
        before = time.thread_time()
        deque(map(step, frames), maxlen=0)
        runs.append(time.thread_time() - before)
    return min(runs) / len(frames) * 1e6


def start_rounds(tracking: Tracking, count: int) -> Callable[[Detections], object]:
    """A function that gives a frame to each of `count` new sequences."""
    sequences = [tracking.start_file() for _ in range(count)]
    return lambda found: tracking.track([found] * count, sequences)


def report(title: str, frames: list[Detections]) -> None:
    print(f"{title}, microseconds a frame")
    min_scores = np.full((1, 1), 0.25, np.float32)
    for name, tracking in (
        ("tracking", Tracking(min_scores)),
        ("with a line", Tracking(min_scores, lines=LINES)),
        ("with a line and a zone", Tracking(min_scores, lines=LINES, zones=ZONES)),
    ):
        for count in SEQUENCES:
            cost = microseconds(partial(start_rounds, tracking, count), frames) / count
            print(f"  {name}, in rounds of {count}: {cost:.0f}")
    if find_spec("trackers"):
        from trackers import ByteTrackTracker

        converted = [found.to_supervision() for found in frames]
        print(f"  the trackers library: {microseconds(lambda: ByteTrackTracker().update, converted):.0f}")


if __name__ == "__main__":
    report(f"{OBJECTS} objects", generated_frames(weak_boxes=0, miss_rate=0))
    report(f"{OBJECTS} objects, 5% of them missed, and 10 stray boxes", generated_frames(weak_boxes=10, miss_rate=0.05))
