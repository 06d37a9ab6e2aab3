"""Merging, with a made-up model that reports exactly what each view shows of known objects."""

import cv2
import numpy as np
import pytest
from faster_coco_eval import mask as coco_mask

from pipeline.results import BatchResult, ImageRows
from pipeline.spec import Canvas
from pipeline.tiling import pairs
from pipeline.tiling.grid import Tiling, lay_grid
from pipeline.tiling.masks import join_masks
from pipeline.tiling.merge import merge_views
from pipeline.tiling.rotated import iou_within
from tests.support import corner_gap, iou

WIDTH = 1000
HEIGHT = 700


def grid_of(overlap=0.2, width=WIDTH, height=HEIGHT):
    return lay_grid(Tiling(Canvas(256, 256), 256, overlap), width, height)


def merged(grid, seen, agnostic=False, truncated=()):
    """`seen` has a list for each view, of dicts with a `Detections`' fields for one object, in that view's pixels."""
    rows = []
    start = 0
    for index, (view, objects) in enumerate(zip(grid.views, seen, strict=True)):
        rows.append(ImageRows(start, start + len(objects), *(view[2:] - view[:2]), index in truncated))
        start += len(objects)
    flat = [found for objects in seen for found in objects]
    batch = BatchResult(
        ("a", "b"),
        rows,
        np.array([found["xyxy"] for found in flat], np.float32).reshape(-1, 4),
        np.array([found.get("confidence", 0.9) for found in flat], np.float32),
        np.array([found.get("class_id", 0) for found in flat], np.int32),
    )
    for name in flat[0] if flat else ():
        if name in ("keypoints", "corners"):
            setattr(batch, name, np.array([found[name] for found in flat], np.float32))
        elif name == "rle":
            batch.rle = [found["rle"] for found in flat]
    return merge_views(batch, rows, grid, agnostic).image(0)


def sightings(grid, boxes, rng, whole=False, noise=0.0, describe=lambda index, view: {}):
    """What each view shows of the boxes. Slivers under 3 pixels go unseen."""
    seen = []
    for number, view in enumerate(grid.views):
        parts = np.clip(boxes, view[[0, 1, 0, 1]], view[[2, 3, 2, 3]]) - view[[0, 1, 0, 1]]
        shown = np.flatnonzero((parts[:, 2:] - parts[:, :2] >= 3).all(axis=1) & (whole or number > 0))
        parts = np.clip(parts + rng.uniform(-noise, noise, parts.shape), 0, np.tile(view[2:] - view[:2], 2))
        seen.append([{"xyxy": parts[i], "confidence": rng.uniform(0.4, 1), **describe(i, view)} for i in shown])
    return seen


def packed(rng, side, width=WIDTH, height=HEIGHT):
    """Boxes of about `side` pixels all over the picture, at most 4 pixels from their neighbours."""
    left, top = rng.uniform(0, side / 2, 2)
    corners = np.stack(np.meshgrid(np.arange(left, width - side, side), np.arange(top, height - side, side)), -1)
    corners = corners.reshape(-1, 2)
    return np.hstack([corners, corners + side - rng.uniform(0, 4, corners.shape)])


def pair_up(found, boxes, least=0.9):
    """For each true box, the index of the one that was found for it."""
    overlaps = iou(boxes, found.xyxy)
    assert len(found) == len(boxes) == len(set(overlaps.argmax(axis=1)))
    assert overlaps.max(axis=1).min() > least
    return overlaps.argmax(axis=1)


def encoded(mask):
    counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"]
    return counts.decode() if isinstance(counts, bytes) else counts


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("side", [24, 45, 90, 200, 450])
@pytest.mark.parametrize("overlap", [0.1, 0.2, 0.5])
def test_close_neighbours_come_out_once_and_whole(overlap, side, whole):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        grid = grid_of(overlap)
        boxes = packed(rng, side)
        found = merged(grid, sightings(grid, boxes, rng, whole, noise=0.5))
        pair_up(found, boxes, 0.88)
        assert (np.diff(found.confidence) <= 0).all()
        assert (found.width, found.height, found.xyxy.dtype) == (WIDTH, HEIGHT, np.float32)


def test_tiles_without_overlap_are_joined_along_their_seams():
    grid = grid_of(0, 512, 512)
    boxes = np.array([[200, 20, 300, 60], [230, 62, 280, 100], [220, 220, 300, 290], [20, 240, 60, 400.0]])
    pair_up(merged(grid, sightings(grid, boxes, np.random.default_rng(0))), boxes, 0.999)


def test_overlapping_objects_stay_apart_if_the_tiles_tell_them_apart():
    grid = grid_of()
    boxes = np.array([[150, 50, 290, 150], [160, 70, 300, 170.0]])
    pair_up(merged(grid, sightings(grid, boxes, np.random.default_rng(0))), boxes, 0.999)


def test_neighbours_that_the_whole_picture_shows_as_one_stay_apart():
    grid = grid_of(0.05, 490, 256)
    boxes = np.array([[100, 50, 230, 150], [260, 50, 390, 150.0]])
    seen = sightings(grid, boxes, np.random.default_rng(0))
    seen[0] = [{"xyxy": [100, 50, 390, 150], "confidence": 0.3}]
    pair_up(merged(grid, seen), boxes, 0.999)


def test_the_whole_picture_gives_large_objects_that_the_tiles_miss_or_see_in_part():
    grid = grid_of()
    boxes = np.array([[100, 100, 500, 600], [600, 100, 950, 650.0]])
    seen = sightings(grid, boxes, np.random.default_rng(0), whole=True)
    pair_up(merged(grid, seen[:2] + [[]] * (len(seen) - 2)), boxes, 0.999)


def test_a_large_object_keeps_the_box_of_the_view_that_is_surest():
    grid = grid_of(0.2, 450, 256)
    in_whole = {"xyxy": [20, 20, 140, 140], "confidence": 0.8}
    for confidence, expected in ((0.7, [20, 20, 140, 140]), (0.9, [30, 30, 130, 130])):
        in_tile = {"xyxy": [30, 30, 130, 130], "confidence": confidence}
        assert merged(grid, [[in_whole], [in_tile], []]).xyxy.tolist() == [expected]


def test_what_a_tile_with_a_better_view_does_not_see_is_left_out():
    grid = grid_of(0.2, 450, 256)  # the second tile starts at 194
    blur = {"xyxy": [20, 20, 40, 40]}
    sliver = {"xyxy": [240, 100, 256, 140], "class_id": 1}
    its_object = {"xyxy": [46, 100, 90, 140]}
    long_piece = {"xyxy": [100, 200, 256, 240]}
    found = merged(grid, [[blur], [sliver, long_piece], [its_object]])
    pair_up(found, np.array([[240, 100, 284, 140], long_piece["xyxy"]]), 0.999)


def test_an_object_that_the_whole_picture_takes_for_another_class_comes_out_once():
    grid = grid_of(0.2, 450, 256)
    in_whole = {"xyxy": [20, 20, 100, 100], "confidence": 0.6, "class_id": 1}
    assert merged(grid, [[in_whole], [{"xyxy": [22, 22, 98, 98]}], []]).class_id.tolist() == [0]
    assert merged(grid, [[in_whole], [{"xyxy": [22, 22, 60, 60]}], []]).class_id.tolist() == [0, 1]


def test_classes_stay_apart_unless_agnostic():
    grid = grid_of(0.2, 450, 256)
    seen = [[], [{"xyxy": [210, 50, 240, 80], "confidence": 0.5}], [{"xyxy": [16, 50, 46, 80], "class_id": 1}]]
    assert merged(grid, seen).class_id.tolist() == [1, 0]
    assert merged(grid, seen, agnostic=True).class_id.tolist() == [1]


def test_a_picture_is_truncated_if_any_view_is():
    grid = grid_of()
    nothing = [[]] * len(grid.views)
    assert len(merged(grid, nothing)) == 0
    assert not merged(grid, nothing).truncated
    assert merged(grid, nothing, truncated=[7]).truncated


@pytest.mark.parametrize(("side", "whole"), [(90, False), (90, True), (300, False), (300, True)])
def test_masks_come_out_whole(side, whole):
    rng = np.random.default_rng(side)
    grid = grid_of()
    boxes = packed(rng, side).round()
    masks = np.zeros((len(boxes), HEIGHT, WIDTH), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int), strict=True):
        mask[top:bottom, left:right] = True
        mask[top + 20 : top + 40, left + 10 : right - 30] = False

    def describe(index, view):
        return {"rle": encoded(masks[index, view[1] : view[3], view[0] : view[2]])}

    found = merged(grid, sightings(grid, boxes, rng, whole, describe=describe))
    assert [found.rle[index] for index in pair_up(found, boxes)] == [encoded(mask) for mask in masks]


@pytest.mark.parametrize("seed", range(30))
def test_joined_masks_are_the_unions_of_their_pieces(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(1, 9, 2).tolist()
    owners = np.repeat(np.arange(4), rng.integers(1, 4, 4))
    starts = rng.integers(0, [width, height], (len(owners), 2))
    views = np.hstack([starts, rng.integers(starts + 1, [width + 1, height + 1])])
    expected = np.zeros((4, height, width), bool)
    pieces = []
    for owner, (left, top, right, bottom) in zip(owners, views, strict=True):
        piece = rng.random((bottom - top, right - left)) < rng.choice([0, 0.5, 1]) * (seed > 0)
        expected[owner, top:bottom, left:right] |= piece
        pieces.append(encoded(piece))
    assert join_masks(pieces, views, owners, width, height) == [encoded(mask) for mask in expected]


@pytest.mark.parametrize("side", [45, 200, 330])
def test_each_keypoint_comes_from_a_tile_that_shows_it(side):
    rng = np.random.default_rng(side)
    grid = grid_of()
    boxes = packed(rng, side)
    points = rng.uniform(boxes[:, None, :2] + 4, boxes[:, None, 2:] - 4, (len(boxes), 17, 2))

    def describe(index, view):
        clipped = np.clip(points[index], view[:2], view[2:]) - view[:2]
        return {"keypoints": np.column_stack([clipped, rng.uniform(0.5, 1, 17)])}

    found = merged(grid, sightings(grid, boxes, rng, describe=describe))
    assert found.keypoints[pair_up(found, boxes), :, :2] == pytest.approx(points, abs=0.01)
    assert found.keypoints[..., 2].min() >= 0.5


@pytest.mark.parametrize("angle", [0, 20, 45, 90, 130])
@pytest.mark.parametrize("length", [60, 400])
def test_rotated_boxes_side_by_side_come_out_once_and_whole(angle, length):
    grid = grid_of()
    along = np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
    across = np.array([-along[1], along[0]])
    centres = [np.array([450, 350]) + 14 * step * across for step in range(-8, 9)]
    seen = [[] for _ in grid.views]
    for centre in centres:
        axis = centre + np.linspace(-length / 2, length / 2, 201)[:, None] * along
        for view, objects in zip(grid.views[1:], seen[1:], strict=True):
            shown = axis[((axis >= view[:2]) & (axis <= view[2:])).all(axis=1)] - view[:2]
            if len(shown) > 20:
                corners = shown[[-1, -1, 0, 0]] + np.outer([6, -6, -6, 6], across)
                box = np.clip([*corners.min(axis=0), *corners.max(axis=0)], 0, 256)
                objects.append({"xyxy": box, "corners": corners})

    found = merged(grid, seen)
    assert len(found) == len(centres)
    for centre in centres:
        corners = centre + np.outer([1, 1, -1, -1], along * length / 2) + np.outer([6, -6, -6, 6], across)
        nearest = found.corners[corner_gap(found.corners, corners).argmin()]
        assert nearest == pytest.approx(corners, abs=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_the_iou_of_rotated_boxes_is_that_of_their_pixels(seed):
    rng = np.random.default_rng(seed)
    boxes = [cv2.boxPoints((rng.uniform(400, 600, 2), rng.uniform(200, 600, 2), rng.uniform(0, 180))) for _ in range(2)]
    boxes[1] = boxes[seed % 5 > 0][:: rng.choice([1, -1])]
    left, top, right, bottom = region = rng.integers([0, 0, 550, 550], [450, 450, 1000, 1000])
    one, other = (
        cv2.fillConvexPoly(np.zeros((1000, 1000), np.uint8), box.round().astype(np.int32), 1)[top:bottom, left:right]
        for box in boxes
    )
    (iou,) = iou_within(boxes[0][None], boxes[1][None], region[None])
    assert iou == pytest.approx((one & other).sum() / (one | other).sum(), abs=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_the_sweep_finds_each_intersecting_pair_once(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 300)
    corners = rng.integers(-10, 500, (count, 2))
    boxes = np.hstack([corners, corners + rng.exponential(30, (count, 2)).round()])
    groups = rng.integers(0, 3, count)
    meet = (boxes[:, None, :2] <= boxes[:, 2:]).all(axis=2)
    expected = np.argwhere(np.triu(meet & meet.T & (groups[:, None] == groups), 1))
    assert sorted(np.column_stack(pairs.intersecting_pairs(boxes, groups)).tolist()) == expected.tolist()


@pytest.mark.parametrize(("width", "height"), [(6800, 6800), (650_000, 90), (90, 650_000)])
def test_the_sweep_looks_at_few_pairs_for_each_of_50_000_boxes(width, height, monkeypatch):
    boxes = packed(np.random.default_rng(0), 25, width, height)
    lengths = []
    expand_ranges = pairs.expand_ranges

    def counted(starts, stops):
        lengths.append((stops - starts).sum())
        return expand_ranges(starts, stops)

    monkeypatch.setattr(pairs, "expand_ranges", counted)
    pairs.intersecting_pairs(boxes, np.zeros(len(boxes), int))
    assert len(boxes) > 50_000
    assert sum(lengths) < 5 * len(boxes)
