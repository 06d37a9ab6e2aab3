"""Rotated boxes, against Shapely's polygons."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools.cocoeval import COCOeval

from pipeline import Detector
from pipeline.evaluation.dataset import Label, Sample
from pipeline.evaluation.predictions import Prediction
from pipeline.polygons import in_turning_order, intersection_area
from tests.evaluation.datasets import save
from tests.evaluation.generated import detections, pycocotools_on, scored
from tests.support import SCENES

shapely = pytest.importorskip("shapely")
SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2


def corners_of(boxes):
    """[N,5]: centre, sides and angle."""
    cos = np.cos(boxes[:, 4:])
    sin = np.sin(boxes[:, 4:])
    x, y = (SQUARE * boxes[:, None, 2:4]).transpose(2, 0, 1)
    return boxes[:, None, :2] + np.stack([x * cos - y * sin, x * sin + y * cos], axis=2)


def upright(corners):
    return np.hstack([corners.min(axis=1), np.ptp(corners, axis=1)])


def prediction(image, labelled, found, scores):
    labels = []
    for points in labelled:
        (box,) = upright(points[None]).tolist()
        area = shapely.MultiPoint(points).convex_hull.area
        labels.append(Label(0, box, area, mask=[points.ravel().tolist()], keypoints=[]))
    result = detections(upright(found), scores, np.zeros(len(found), int), "boxes")
    result.corners = found[np.argsort(-scores, kind="stable")].astype("f4")
    return Prediction(Sample(Path(), image, labels), result, {0: 0})


def test_intersections_are_those_of_shapely():
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 1, 1, 0], [40, 40, 60, 60, np.pi], (2, 600, 5))
    boxes[:, :300] = boxes[:, :300].round(-1)  # upright, with shared edges, and some without area
    boxes[1, -50:] = boxes[0, -50:]
    boxes[1, -25:, 2] /= 2  # turned alike, with two edges in common
    first, second = (corners_of(own) + 20_000 for own in boxes)
    expected = shapely.area(shapely.intersection(*map(shapely.convex_hull, shapely.multipoints([first, second]))))
    expected[-50:] = boxes[1, -50:, 2] * boxes[1, -50:, 3]
    shuffled = rng.permuted(np.tile(np.arange(4), (600, 1)), axis=1)[..., None]
    ours = intersection_area(in_turning_order(np.take_along_axis(first, shuffled, axis=1)), second)
    assert ours == pytest.approx(expected, abs=1e-4)
    assert 100 < np.count_nonzero(expected) < 600


@pytest.mark.parametrize("seed", range(5))
def test_rotated_map_is_coco_s_with_shapely_s_overlaps(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    predictions = []
    for image, count in enumerate([6, 0, 12, 3]):
        boxes = rng.uniform([60, 60, 40, 10, 0], [200, 200, 110, 40, np.pi], (count, 5))
        found = np.repeat(boxes, 3, axis=0) + rng.normal(0, [2, 2, 3, 2, 0.12], (3 * count, 5))
        labelled = corners_of(boxes)[:, rng.permutation(4)]
        predictions.append(prediction(image, labelled, corners_of(found), rng.random(3 * count).round(1)))

    def overlaps(reference, image, category):
        entries = sorted((entry for _, entry in predictions[image].entries()), key=lambda entry: -entry["score"])
        if not entries:
            return []
        found = shapely.polygons([entry["corners"] for entry in entries])[:, None]
        points = [np.reshape(label["segmentation"], (4, 2)) for label in reference._gts[image, category]]
        labelled = shapely.convex_hull(shapely.multipoints(points))
        return shapely.area(shapely.intersection(found, labelled)) / shapely.area(shapely.union(found, labelled))

    monkeypatch.setattr(COCOeval, "computeIoU", overlaps)
    reference, _ = pycocotools_on(predictions, "boxes")
    ours = scored(predictions, "rotated")
    assert [ours.map50_95, ours.map50, ours.map75] == pytest.approx(reference.stats[:3], abs=1e-12)
    assert 0 < ours.map50_95 < scored(predictions, "boxes").map50_95


def test_a_box_that_lies_across_its_label_is_false():
    labelled, found = corners_of(np.array([[99, 99, 100, 10, np.pi / 4], [99, 99, 100, 10, -np.pi / 4]]))[:, None]
    crossed = [prediction(0, labelled, found, np.ones(1))]
    assert (scored(crossed, "boxes").map50, scored(crossed, "rotated").map50) == (pytest.approx(1), 0)


def test_an_outline_stands_for_the_smallest_box_around_it():
    box = corners_of(np.array([[99, 99, 100, 30, 0.5]]))
    outline = np.insert(box, 1, 0.9 * box[0, :2].mean(axis=0) + 0.1 * 99, axis=1)  # with a dent in one side
    assert scored([prediction(0, outline, box, np.ones(1))], "rotated").map50_95 == pytest.approx(1)


def test_a_model_finds_the_rotated_labels_that_it_made(exported, run, tmp_path):
    model = exported("yolov8n-obb")
    with Detector(model, conf=0.001) as detector:
        found = detector(shutil.copy(SCENES[0], tmp_path))
    annotations = [
        {"image_id": 0, "category_id": int(class_id), "bbox": box.tolist(), "segmentation": [points.ravel().tolist()]}
        for class_id, box, points in zip(found.class_id, upright(found.corners), found.corners, strict=True)
    ]
    content = {
        "images": [{"id": 0, "file_name": SCENES[0].name}],
        "annotations": annotations,
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(found.names)],
    }
    words = ("--model", model, "--json", "--data")
    got = run(*words, save(tmp_path / "a.json", content), "--draw", tmp_path / "report")
    assert (got["rotated"]["map50_95"], got["rotated"]["best_f1"]) == pytest.approx((1, 1))
    assert got["best_conf_by_class"].startswith(str(got["rotated"]["best_conf"]))

    shares = found.corners / [found.width, found.height]
    index = abs(shares - 0.5).max(axis=(1, 2)).argmin()  # the seeded model's other boxes reach far outside
    labels = tmp_path / f"{SCENES[0].stem}.txt"
    labels.write_text(" ".join(map(str, [found.class_id[index], *shares[index].ravel()])))
    words += (save(tmp_path / "data.yaml", {"val": ".", "names": found.names}),)
    rotated = run(*words)["rotated"]
    assert (rotated["map50_95"], rotated["best_recall"]) == pytest.approx((rotated["map50"], 1))

    labels.write_text("0 0.5 0.5 0.2 0.2")
    assert "rotated" not in run(*words)
    assert "has no rotated boxes" in run.err
