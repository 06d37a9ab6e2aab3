import gc
import tracemalloc
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from pipeline import Failure, PipelineError
from pipeline.tracking import Counts, Tracking, motion, weak_scores
from pipeline.video import CameraLost
from tests.support import data, iou
from tests.tracking.scenes import MIN_SCORES, box, frame, ids, track, video


def test_the_filter_is_the_textbook_kalman_filter():
    random = np.random.default_rng(0)
    size = 50
    mean = np.r_[random.uniform(0, 100, 4), np.zeros(4)]
    covariance = np.diag(np.repeat([size / 10, size / 16], 4) ** 2)
    state = motion.start(mean[:4, None])
    observe = np.eye(4, 8)
    for steps in 3 * random.integers(1, 4, 30):
        move = np.eye(8) + steps * np.eye(8, k=4)
        mean = move @ mean
        covariance = move @ covariance @ move.T + steps * np.diag(np.repeat([size / 20, size / 160], 4) ** 2)
        measured = mean[:4] + random.normal(0, 5, 4)
        seen = random.random() < 0.7
        if seen:
            gain = covariance @ observe.T @ np.linalg.inv(covariance[:4, :4] + np.eye(4) * (size / 20) ** 2)
            mean = mean + gain @ (measured - mean[:4])
            covariance = (np.eye(8) - gain @ observe) @ covariance
        motion.predict(state, np.array([steps / 30]))
        motion.correct(state, measured[:, None], np.array([seen]))
        assert state[motion.BOX, 0] == pytest.approx(mean[:4])
        assert motion.uncertainty(state)[0] * size == pytest.approx(covariance[0, 0] ** 0.5)


def test_objects_that_pass_through_each_other_keep_their_numbers():
    results = track(video([box(100 + 8 * n, 100), box(420 - 8 * n, 104, 0.8)] for n in range(40)))
    assert ids(results) == [[1, 2]] * 40


@pytest.mark.parametrize(("hidden", "after"), [(20, 1), (30, 2)])
def test_a_hidden_object_is_kept_for_a_second(hidden, after):
    frames = [[] if 10 <= n < 10 + hidden else [box(50 + 6 * n, 100)] for n in range(45)]
    assert ids(track(video(frames)))[-1] == [after]


@pytest.mark.parametrize("stride", [1, 2, 5, 8])
def test_a_stride_does_not_split_tracks_even_where_boxes_no_longer_overlap(stride):
    results = video([box(30 + 6 * n, 100), box(600 - 6 * n, 300, 0.8)] for n in range(90))[::stride]
    assert ids(track(results)) == [[1, 2]] * len(results)


def test_dropped_frames_are_bridged_by_time_and_not_by_count():
    """After the gap, the second of a row of cars is where the first was."""
    results = video([box(100 + 6 * n, 100), box(40 + 6 * n, 100, 0.8)] for n in range(40))
    assert ids(track(results[:15] + results[24:])) == [[1, 2]] * 31


def test_weak_boxes_continue_a_track_and_never_start_one():
    frames = [[box(50 + 2 * n, 100, 0.15 if 5 <= n < 50 else 0.9), box(400, 400, 0.2)] for n in range(55)]
    assert ids(track(video(frames))) == [[1]] * 55
    assert ids(track(video(frames), report_weak=False)) == [[1]] * 5 + [[]] * 45 + [[1]] * 5


def test_a_confident_box_is_preferred_to_a_weak_one_that_fits_better():
    *_, last = track(video([[box(100, 100)]] * 5 + [[box(100, 100, 0.24), box(115, 100, 0.3)]]))
    assert last.track_id.tolist() == [1]
    assert last.confidence == pytest.approx([0.3])


def test_a_class_that_changes_or_comes_twice_does_not_split_a_track():
    frames = [
        [box(50 + 5 * n, 100, 0.8, n % 3), box(51 + 5 * n, 100, 0.5, (n + 1) % 3)][: 2 - n % 2] for n in range(20)
    ]
    assert ids(track(video(frames))) == [[1]] * 20


def test_every_confident_box_of_one_class_is_kept_with_a_number_of_its_own():
    random = np.random.default_rng(0)
    frames = [
        [box(*random.uniform(0, 200, 2), random.uniform(0.1, 1), size=random.choice([0, 5, 60])) for _ in range(count)]
        for count in random.integers(0, 20, 200)
    ]
    for before, found in zip(video(frames), track(video(frames), report_weak=False), strict=True):
        assert np.array_equal(found.xyxy, before.xyxy[before.confidence > 0.25])
        assert len(set(found.track_id.tolist()) - {0}) == len(found)


def test_masks_keypoints_and_corners_stay_with_their_boxes():
    results = video([[box(100, 100), box(101, 100, 0.8, 1), box(300, 300, 0.7), box(500, 100, 0.2)]])
    results[0].rle = list("abcd")
    results[0].keypoints = np.arange(4.0)[:, None, None] * np.ones((4, 17, 3))
    results[0].corners = np.arange(4.0)[:, None, None] * np.ones((4, 4, 2))
    (found,) = track(results)
    assert found.rle == ["a", "c"]
    assert found.keypoints[:, 0, 0].tolist() == found.corners[:, 0, 0].tolist() == [0, 2]


@pytest.mark.parametrize(("lowest", "truncated"), [(0.2, False), (0.3, True)])
def test_a_limit_that_cut_only_weak_boxes_is_no_truncation(lowest, truncated):
    results = video([[box(100, 100), box(300, 300, lowest)]])
    results[0].truncated = True
    assert track(results)[0].truncated == truncated


def test_each_camera_file_and_folder_has_its_own_tracks():
    one = video([[box(100, 100)]] * 3, "rtsp://one/")
    two = video([[box(300, 300), box(100, 100, 0.8)]] * 3, "rtsp://two/")
    assert ids(track(found for pair in zip(one, two, strict=True) for found in pair)) == [[1], [1, 2]] * 3
    assert ids(track(video([[box(100, 100)]] * 2) + video([[box(300, 300)]] * 2))) == [[1]] * 4
    stills = [frame([box(x, 100)], source=name) for name, x in (("a/1.jpg", 50), ("a/b/1.jpg", 400), ("a/2.jpg", 55))]
    assert ids(track(stills)) == [[1]] * 3


def test_a_camera_that_returns_does_not_reuse_a_number():
    results = video([[box(100, 100)]] * 4, "rtsp://one/")
    results.insert(2, CameraLost("rtsp://one/", "lost"))
    assert ids(found for found in track(results) if not found.error) == [[1], [1], [2], [2]]


def test_an_image_that_cannot_be_read_passes_and_takes_its_time():
    failure = Failure("a/2.jpg", "broken")
    results = track([frame([], source="a/1.jpg"), failure, frame([], source="a/3.jpg")], fps=10)
    assert results[1] is failure
    assert results[2].overlay.time == 0.2


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf")])
def test_an_impossible_rate_is_refused(fps):
    with pytest.raises(PipelineError, match="fps"):
        Tracking(MIN_SCORES, fps=fps)


def test_scores_go_as_low_as_the_model_allows(caplog):
    asked = np.float32([[0.5, 0.05, np.inf]])
    assert weak_scores(asked, None, Path("a.onnx"))[0] == pytest.approx([0.1, 0.05, np.inf])
    assert not caplog.text
    assert weak_scores(asked[:, ::2], 0.25, Path("a.engine"))[0] == pytest.approx([0.25, np.inf])
    assert "export a.onnx --conf 0.1" in caplog.text


def test_memory_stays_flat_on_an_endless_stream():
    regions = {"lines": [(100, 0, 100, 480)], "zones": [(50, 0, 150, 0, 150, 480, 50, 480)]}
    frames = (frame([box(20 * (n % 10), 100 * (n // 10 % 4))], n, n / 25, "rtsp://one/") for n in range(10_000))
    counts = Counts(**regions)
    steps = map(counts.add, Tracking(MIN_SCORES, **regions).follow(frames))

    def memory_after(count):
        deque(islice(steps, count), maxlen=0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(200)
    tracemalloc.start()
    try:
        early = memory_after(400)
        late = memory_after(2000)
    finally:
        tracemalloc.stop()
    assert counts.to_dict()["lines"][0]["right"] == 260
    assert late - early < 5000


def read_mot(path):
    """For each frame, rows of track, x1, y1, x2, y2 and score."""
    rows = np.loadtxt(path, delimiter=",")
    rows[:, 4:6] += rows[:, 2:4]
    return [rows[rows[:, 0] == number, 1:7] for number in range(1, int(rows[:, 0].max()) + 1)]


def hota_and_idf1(truth, tracked):
    """By TrackEval, from 0 to 100. `tracked` has the numbers and boxes of each frame."""
    metrics = pytest.importorskip("trackeval").metrics
    true_ids = np.concatenate(truth)[:, 0]
    our_ids = np.concatenate([numbers for numbers, _ in tracked])
    sequence = {
        "gt_ids": [np.searchsorted(np.unique(true_ids), rows[:, 0]) for rows in truth],
        "tracker_ids": [np.searchsorted(np.unique(our_ids), numbers) for numbers, _ in tracked],
        "similarity_scores": [iou(rows[:, 1:5], boxes) for rows, (_, boxes) in zip(truth, tracked, strict=True)],
        "num_gt_ids": len(set(true_ids)),
        "num_tracker_ids": len(set(our_ids)),
        "num_gt_dets": len(true_ids),
        "num_tracker_dets": len(our_ids),
    }
    hota = metrics.HOTA().eval_sequence(sequence)["HOTA"].mean()
    idf1 = metrics.Identity({"PRINT_CONFIG": False}).eval_sequence(sequence)["IDF1"]
    return 100 * np.array([hota, idf1])


@pytest.mark.parametrize("name", ["TUD-Campus", "TUD-Stadtmitte"])
def test_tracks_are_as_good_as_those_of_the_trackers_library(name):
    reference = pytest.importorskip("trackers").ByteTrackTracker(frame_rate=25)
    truth = read_mot(data("tracking", name, "gt.txt"))
    frames = [[(*row[1:], 0) for row in rows] for rows in read_mot(data("tracking", name, "det.txt"))]
    our_results = track(video(frames))
    their_results = [reference.update(found.to_supervision()) for found in video(frames)]
    their_results = [found[found.tracker_id >= 0] for found in their_results]
    ours = hota_and_idf1(truth, [(found.track_id, found.xyxy) for found in our_results])
    theirs = hota_and_idf1(truth, [(found.tracker_id, found.xyxy) for found in their_results])
    print(f"{name}: HOTA and IDF1 {ours.round(1)}, the library's {theirs.round(1)}")
    assert (theirs > 40).all()
    assert (ours > theirs - 1).all()


def test_an_object_that_flickers_from_the_start_keeps_its_number():
    assert ids(track(video([[box(100, 100)], []] * 5))) == [[1], []] * 5
