import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from pipeline import Detections, Failure, rle
from pipeline.outputs.drawing.annotate import annotate
from pipeline.outputs.drawing.files import Drawings
from pipeline.outputs.drawing.labels import Labels
from pipeline.video import CameraLost
from tests.tracking import scenes

BLANK = np.zeros((100, 200, 3), np.uint8)
MASK = np.zeros((100, 200), np.uint8)
MASK[40:60, 20:40] = MASK[45:70, 50:70] = MASK[72:79, 22:30] = 1


def found(source="a.jpg", count=1, **more):
    boxes = np.tile(np.float32([20.1, 40, 70.333, 80]), (count, 1))
    names = ("cat", "собака")
    return Detections(boxes, np.float32([0.9] * count), np.ones(count, np.int32), names, 200, 100, source, **more)


def marked(result):
    return annotate(BLANK, result).any(axis=2)


def run_lengths(mask):
    return coco_mask.encode(np.asfortranarray(mask))["counts"].decode()


def test_drawings_show_each_kind_of_result_where_it_is():
    assert not marked(found(count=0)).any()
    assert marked(found())[60, 20] and marked(found())[30, 30] and not marked(found())[45:75, 25:65].any()
    assert np.array_equal(marked(found(rle=[run_lengths(MASK)]))[43:77, 24:67], MASK[43:77, 24:67])
    assert np.array_equal(marked(found(rle=[run_lengths(MASK * 0)])), marked(found()))
    posed = marked(found(keypoints=np.float32([[[40, 60, 0.9], [55, 60, 0.1]]])))
    assert posed[60, 40] and not posed[60, 55]
    turned = marked(found(corners=np.float32([[[20, 60], [45, 40], [70, 60], [45, 80]]])))
    assert turned[70, 32] and turned[30, 50] and not turned[80, 20]
    assert not BLANK.any()


def test_labels_in_any_script_are_drawn_even_on_a_tiny_image():
    for name in ("собака", "猫", "قطة", "", "a\nb", "x" * 999):
        assert annotate(np.zeros((3, 2, 3), np.uint8), replace(found(), names=(name, name))).any()


def test_a_name_that_no_font_has_gives_way_to_the_number_of_its_class():
    unknown = annotate(BLANK, replace(found(), names=("", "\U00014400")))
    assert np.array_equal(unknown, annotate(BLANK, replace(found(), names=("", "class 1"))))


@pytest.mark.parametrize(("columns", "bytes_per_pixel"), [(100, 0.1), (6000, 1.5)])
def test_a_mask_on_a_large_photo_takes_no_more_memory_than_its_own_pixels(columns, bytes_per_pixel):
    height, width = 4000, 6000
    tops = np.arange(columns) * height
    edges = np.stack([tops + 1, tops + min(columns, height - 1)], axis=1).ravel()
    masks = rle.encode(edges, np.array([len(edges)]), np.array([height * width]))
    photo = np.zeros((height, width, 3), np.uint8)
    result = replace(found(rle=masks), width=width, height=height)
    annotate(photo, replace(result, rle=None), copy=False)  # loads the fonts

    tracemalloc.start()
    try:
        annotate(photo, result, copy=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < bytes_per_pixel * height * width
    assert photo[min(columns, height - 1) - 1, columns - 1].any() and not photo[-1].any()


def test_whatever_precedes_a_result_has_been_drawn(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    pictures = [f"{number}.png" for number in range(30)]
    for name in pictures:
        cv2.imwrite(name, BLANK)
    videos = [[found(name, frame=n, time=n / 10, image=BLANK) for n in range(3)] for name in ("a.mp4", "b.mp4")]
    results = [*map(found, pictures[:20]), *videos[0], *videos[1], Failure("bad.png", "why"), found("gone.png")]
    results += map(found, pictures[20:])
    names = {result.source: result.source for result in results}

    passed = []
    for result in Drawings(tmp_path / "drawn", names, None, 1).draw(results):
        earlier = {before.source for before in passed if not before.error} - {result.source}
        assert earlier <= {path.name for path in (tmp_path / "drawn").iterdir()}
        passed.append(result)
    assert [result.source for result in passed] == [result.source for result in results]
    assert [result.source for result in passed if result.error] == ["bad.png", "gone.png"]
    assert np.array_equal(cv2.imread("drawn/29.png"), annotate(BLANK, found()))


def test_the_cpu_draws_what_another_drawer_leaves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = [f"{number}.{'jpg' if number % 5 else 'png'}" for number in range(100)]
    for source in sources:
        cv2.imwrite(source, BLANK)
    results = [*map(found, sources[:40]), Failure("bad.jpg", "why"), *map(found, sources[40:])]

    def draw_sevens(offered):
        return {index: one.source.encode() for index, one in enumerate(offered) if "7" in one.source}

    saved = {}
    names = {source: f"below/{source}" for source in sources}
    assert list(Drawings(tmp_path / "drawn", names, None, 1, saved.__setitem__, draw_sevens).draw(results)) == results
    assert {path.name: path.read_bytes() for path in (tmp_path / "drawn/below").iterdir()} == saved
    for source in sources:
        if "7" in source and source.endswith("jpg"):
            assert saved[source] == source.encode()
        else:
            assert cv2.imread(f"drawn/below/{source}")[60, 20].max() > 150


def test_masks_that_touch_have_an_outline_between_them():
    halves = np.zeros((2, 100, 200), np.uint8)
    halves[0, 45:95, 100:140] = halves[1, 45:95, 140:180] = 1
    row = annotate(BLANK, found(count=2, rle=list(map(run_lengths, halves))))[90].sum(axis=1)
    assert row[120] == row[160] > 0
    assert row[139] == row[140] > row[120] + 200


def test_a_mask_that_is_drawn_in_strips_has_no_seams(monkeypatch):
    result = found(rle=[run_lengths(MASK)])
    whole = annotate(BLANK, result)
    monkeypatch.setattr("pipeline.outputs.drawing.annotate._TINTED_AT_ONCE", 150)
    assert np.array_equal(annotate(BLANK, result), whole)


def test_no_label_covers_another():
    random = np.random.default_rng(0)
    image = np.zeros((300, 400, 3), np.uint8)
    labels = Labels(400, 300, 14)
    for left, top in random.integers(-20, 400, (100, 2)).tolist():
        labels.add_object((left, top, left + 50, top + 50), (40, 40, 200), "cat", 0, random.random(), None)
    for label in labels.placed:
        before = image.copy()
        label.paint(image)
        changed = (image != before).any(axis=2)
        assert changed.any() and not before[changed].any()
    assert 30 < len(labels.placed) < 100


def test_two_objects_in_one_place_both_get_a_label():
    assert marked(found(count=2))[50, 45] and not marked(found())[50, 45]


def test_a_track_keeps_its_colour_and_leaves_a_short_trail():
    frames = [[scenes.box(50 + 8 * n, 100, class_id=n % 2), scenes.box(300, 300, 0.5)] for n in range(60)]
    results = scenes.track(scenes.video(frames))
    early, late = (annotate(np.zeros((480, 640, 3), np.uint8), results[n]) for n in (10, 59))
    assert early[120, 130].tolist() == late[120, 522].tolist() != late[320, 300].tolist()
    assert late[100, 400:500].any(axis=1).all()
    assert not late[100, :310].any()


def test_lines_and_zones_are_drawn_with_the_totals_of_their_frame():
    regions = {"lines": [(100, 200, 500, 200)], "zones": [(200, 100, 400, 100, 400, 240, 200, 240)]}
    results = scenes.track(scenes.video([scenes.box(300, y)] for y in range(150, 300, 5)), **regions)
    texts = [[marker.text for marker in results[n].overlay.markers] for n in (3, -1)]
    assert texts[0] == ["line 1: 0 down, 0 up", "zone 1: 1 entered, 1 inside"]
    assert texts[1] == ["line 1: 1 down, 0 up", "zone 1: 1 entered, 0 inside"]
    before, after = (annotate(np.zeros((480, 640, 3), np.uint8), results[n][:0]) for n in (3, -1))
    assert after[200, 450].all() and after[150, 400].all() and after[150, 200].all()
    assert not np.array_equal(before, after)


def test_the_record_of_an_outage_does_not_wait_for_the_next_frame(tmp_path):
    pytest.importorskip("av")
    lost = CameraLost("rtsp://one/", "lost")
    later = found("rtsp://one/", frame=0, time=0.0, image=BLANK)
    results = iter([lost, later])
    assert next(Drawings(tmp_path, {}, None, 1).draw(results)) is lost
    assert next(results) is later
