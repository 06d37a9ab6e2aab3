import json

import numpy as np
import pytest

from pipeline import PipelineError
from pipeline.tracking import Counts
from pipeline.tracking.regions import parse_regions
from pipeline.video import CameraLost
from tests.tracking.scenes import box, events, frame, track, video

LINE = (100, 200, 500, 200)
ZONE = (100, 100, 300, 100, 300, 300, 100, 300)


def crossings(ys, x=300, line=LINE):
    return [event["direction"] for event in events(track(video([box(x, y)] for y in ys), lines=[line]))]


def counted(results, **regions):
    counts = Counts(**regions)
    for result in track(results, **regions):
        counts.add(result)
    return counts


DOWN = [*range(150, 200, 5)]
ON_THE_LINE = [203, 194, 208, 192, 206, 197] * 20


@pytest.mark.parametrize(
    ("ys", "expected"),
    [
        (range(150, 260, 5), ["down"]),
        (range(260, 150, -5), ["up"]),
        (DOWN + DOWN[::-1], []),
        (DOWN + ON_THE_LINE, ["down"]),
        (DOWN + ON_THE_LINE + [*range(200, 260, 5)], ["down"]),
        (DOWN + ON_THE_LINE + DOWN[::-1], ["down", "up"]),
        ([*range(150, 260, 5), *range(260, 150, -5), *range(150, 260, 5)], ["down", "up", "down"]),
        ([199, 202, 198, 201] * 20, []),
    ],
)
def test_a_crossing_counts_once_however_the_object_dithers(ys, expected):
    assert crossings(ys) == expected


def test_passing_beside_a_line_is_no_crossing():
    assert crossings(range(150, 260, 5), x=510) == []
    around = [(530, y) for y in range(150, 250, 5)] + [(x, 250) for x in range(530, 400, -5)]
    back_through = [(400, y) for y in range(250, 150, -5)]
    found = events(track(video([box(x, y)] for x, y in around + back_through), lines=[LINE]))
    assert [event["direction"] for event in found] == ["up"]


def test_straight_paths_cross_where_linear_algebra_says():
    random = np.random.default_rng(0)
    total = 0
    for _ in range(150):
        first, second, start, end = random.uniform(0, 480, (4, 2))
        along, when = np.linalg.solve(np.c_[second - first, start - end], start - first)
        if abs(when) < 0.2:  # it starts on the line
            continue
        path = np.linspace(start, end, 60)
        found = events(track(video([box(x, y, size=30)] for x, y in path), lines=[(first, second), (second, first)]))
        crosses = 0 < along < 1 and 0 < when < 1
        assert [event["line"] for event in found] == [1, 2] * int(crosses)
        if crosses:
            total += 1
            run, rise = second - first
            if abs(run) >= abs(rise):
                expected = "down" if end[1] > first[1] + (end[0] - first[0]) * rise / run else "up"
            else:
                expected = "right" if end[0] > first[0] + (end[1] - first[1]) * run / rise else "left"
            assert {event["direction"] for event in found} == {expected}
    assert total > 20


def test_an_event_has_the_class_that_its_track_has_had_most():
    frames = [[box(300, 152 + 5 * n, class_id=1 if n < 8 else 2)] for n in range(20)]
    assert events(track(video(frames), lines=[LINE])) == [
        {"event": "cross", "line": 1, "direction": "down", "track_id": 1, "class_id": 1, "name": "truck", "time": 0.4}
    ]


def test_a_zone_counts_entries_occupancy_and_time():
    """A car drives through in 2 s, a truck stays for all 4 s, and a phone is seen in one frame."""
    frames = [[box(50 + 4 * n, 150), box(200, 250, class_id=1)] for n in range(101)]
    frames[5].append(box(280, 200, class_id=2))
    counts = counted(video(frames), zones=[ZONE])
    classes = {"car": {"entries": 1, "seconds": 1.96}, "truck": {"entries": 1, "seconds": 4.0}}
    assert counts.of("a.mp4")["zones"] == [
        {"zone": 1, "entries": 2, "occupancy": 1, "max_occupancy": 2, "seconds": 5.96, "classes": classes}
    ]
    assert counts.describe() == ["Zone 1: 2 entered (truck 1, car 1), at most 2 at once, 3.0 s each on average"]


def test_dithering_on_the_edge_of_a_zone_is_one_visit():
    xs = [*range(60, 100, 5), *[103, 95, 106, 94] * 20, *range(95, 50, -5)]
    found = events(track(video([box(x, 200)] for x in xs), zones=[ZONE]))
    assert [event["event"] for event in found] == ["enter", "exit"]


def test_the_notch_of_a_zone_is_outside():
    notched = (100, 100, 400, 100, 400, 300, 300, 300, 300, 150, 200, 150, 200, 300, 100, 300)
    found = events(track(video([box(x, 250)] for x in range(50, 450, 5)), zones=[notched]))
    assert [event["event"] for event in found] == ["enter", "exit"] * 2


def test_an_object_that_vanishes_has_left_when_it_was_last_seen():
    _, gone = events(track(video([[box(200, 200)]] * 11 + [[]] * 40), zones=[ZONE]))
    assert (gone["event"], gone["time"], gone["seconds"]) == ("exit", 0.4, 0.4)


def test_an_outage_empties_a_zone_and_is_no_time_spent():
    times = (0, 0.5, 100, 100.5)
    results = [frame([box(200, 200)], number, time, "rtsp://one/") for number, time in enumerate(times)]
    results.insert(2, CameraLost("rtsp://one/", "lost", [{"event": "lost", "time": 0.5}]))
    (zone,) = counted(results, zones=[ZONE]).to_dict()["zones"]
    assert (zone["entries"], zone["max_occupancy"], zone["seconds"]) == (2, 1, 1.0)


def test_still_images_are_timed_by_the_rate():
    stills = [frame([box(200, 200)], source=f"frames/{number}.jpg") for number in range(11)]
    assert counted(stills, zones=[ZONE], fps=5).of("frames")["zones"][0]["seconds"] == 2.0


def test_totals_add_up_and_survive_being_stored():
    regions = {"lines": [LINE], "zones": [ZONE]}

    def clip(source, class_id):
        return video(([box(200, y, class_id=class_id)] for y in range(50, 260, 5)), source)

    whole = counted(clip("a.mp4", 0) + clip("b.mp4", 1), **regions)
    resumed = counted(clip("b.mp4", 1), **regions)
    resumed.restore("a.mp4", json.loads(json.dumps(counted(clip("a.mp4", 0), **regions).of("a.mp4"))))
    assert json.dumps(resumed.to_dict()) == json.dumps(whole.to_dict())
    assert whole.to_dict()["lines"][0]["classes"] == {"car": {"down": 1, "up": 0}, "truck": {"down": 1, "up": 0}}
    assert whole.describe()[0] == "Line 1: 2 down (car 1, truck 1), 0 up"


@pytest.mark.parametrize(
    ("regions", "cause"),
    [
        ({"lines": [(1, 2, 3)]}, "four numbers"),
        ({"lines": (1, 2, 3, 4)}, "list of lines"),
        ({"zones": ZONE}, "list of zones"),
        ({"lines": ["a line"]}, "four numbers"),
        ({"lines": [(1, 2, 3, float("nan"))]}, "four numbers"),
        ({"lines": [(5, 5, 5, 5)]}, "no length"),
        ({"zones": [(0, 0, 9, 9)]}, "three or more"),
        ({"zones": [(0, 0, 5, 5, 9, 9)]}, "no area"),
        ({"zones": [(0, 0, 9, 0, 0, 9, 9, 9)]}, "in order"),
    ],
)
def test_what_is_no_line_or_polygon_is_refused(regions, cause):
    with pytest.raises(PipelineError, match=cause):
        parse_regions(**regions)


@pytest.mark.parametrize(("line", "warnings"), [((0, 0.5, 1, 0.5), 1), ((0, 540, 1920, 540), 1), (LINE, 0)])
def test_a_line_that_is_not_in_the_frame_gets_a_warning(line, warnings, caplog):
    crossings(DOWN, line=line)
    assert caplog.text.count("line 1 is not in the 640x480 frames") == warnings
