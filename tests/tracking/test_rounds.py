"""Sequences that are tracked together get what each would get alone."""

import copy
import random
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from pipeline import Failure
from pipeline.errors import ImageError
from pipeline.images.pictures import Frame
from pipeline.tracking import Tracking, bytetrack
from pipeline.tracking.pairs import Pairs
from pipeline.video import recorded
from tests.support import iou
from tests.tracking.scenes import MIN_SCORES, box, frame, ids, track


def crowd(seed, source, length):
    """Objects of any speed that come and go, some weak or under two classes, at an uneven frame rate."""
    rng = np.random.default_rng(seed)
    count = rng.integers(0, 12)
    starts = rng.uniform(0, 300, (count, 2))
    speeds = rng.normal(0, 150, (count, 2))
    frames = []
    for number, time in enumerate(rng.uniform(0.02, 0.2, length).cumsum()):
        rows = []
        for x, y in (starts + time * speeds)[rng.random(count) < 0.8]:
            rows += [box(x, y, rng.uniform(0.1, 0.9), class_id) for class_id in range(rng.choice([1, 1, 2]))]
        frames.append(frame(rows, number, time, source))
    return frames


def outcome(results):
    return [(found.source, found.frame, found.xyxy.tolist(), found.track_id.tolist()) for found in results]


@pytest.mark.parametrize("seed", range(6))
def test_pairs_are_the_overlapping_boxes_of_one_sequence(seed):
    rng = np.random.default_rng(seed)
    row_sequences, column_sequences = (np.sort(rng.integers(0, 5, rng.integers(1, 30))) for _ in range(2))
    corners = [rng.uniform(-50, 50, (len(sequences), 2)) for sequences in (row_sequences, column_sequences)]
    row_boxes, column_boxes = (np.hstack([corner, corner + rng.uniform(5, 80, corner.shape)]) for corner in corners)
    expected = iou(row_boxes, column_boxes) * (row_sequences[:, None] == column_sequences)

    rows, columns, ious = Pairs(row_sequences, column_sequences, 6).overlapping(row_boxes.T, column_boxes.T)
    found = np.zeros_like(expected)
    found[rows, columns] = ious
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("pairs_at_once", [100, bytetrack._PAIRS_AT_ONCE])
@pytest.mark.parametrize("seed", range(4))
def test_a_sequence_does_not_depend_on_its_company(seed, pairs_at_once, monkeypatch):
    monkeypatch.setattr(bytetrack, "_PAIRS_AT_ONCE", pairs_at_once)
    cameras = [crowd(10 * seed + number, f"rtsp://camera/{number}", 40) for number in range(6)]
    alone = {frames[0].source: outcome(track(copy.deepcopy(frames))) for frames in cameras}

    chance = random.Random(seed)
    tracking = Tracking(MIN_SCORES)
    together = []
    while cameras := [frames for frames in cameras if frames]:
        together += tracking.track(
            [frames.pop(0) for frames in chance.sample(cameras, chance.randint(0, len(cameras)))]
        )
    assert sum(map(len, ids(together))) > 300
    for source, expected in alone.items():
        assert outcome(found for found in together if found.source == source) == expected


def test_one_crowded_camera_does_not_take_memory_for_all():
    dense = [box(50 * (number % 30), 50 * (number // 30)) for number in range(600)]
    tracking = Tracking(MIN_SCORES)

    def round_at(time):
        quiet = [frame(dense[:30], 1, time, f"rtsp://camera/{number}") for number in range(200)]
        return [frame(dense, 1, time, "rtsp://crowded/"), *quiet]

    tracking.track(round_at(0.0))
    frames = round_at(0.04)
    tracemalloc.start()
    try:
        tracked = tracking.track(frames)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ids(tracked) == [list(range(1, 601))] + [list(range(1, 31))] * 200
    assert peak < 30e6


@pytest.mark.parametrize("seed", range(4))
def test_files_come_out_in_order_however_their_frames_arrive(seed, monkeypatch):
    monkeypatch.setattr(recorded, "MAX_UNTRACKED", 5)
    chance = random.Random(seed)
    files = {f"{number}.mp4": crowd(number, f"{number}.mp4", chance.randint(0, 50)) for number in range(7)}
    expected = [outcome(track(copy.deepcopy(frames))) for frames in files.values()]
    pixels = np.zeros((1, 1, 3), np.uint8)

    def read(path, stop):
        for found in files[path]:
            yield [Frame(path, found.frame, found.time, pixels)]
        raise ImageError("the end is missing")

    with closing(recorded.Recordings(files, read, 3, Tracking(MIN_SCORES))) as feed:
        items = (item for batch in feed.batches(4) for item in batch)
        detected = (item if isinstance(item, Failure) else files[item.source][item.number] for item in items)
        results = list(feed.in_order(detected))
    for path, frames in zip(files, expected, strict=True):
        assert outcome(results[: len(frames)]) == frames
        assert results[len(frames)] == Failure(path, "the end is missing")
        del results[: len(frames) + 1]
    assert not results
