"""The scorer against pycocotools, on generated labels and detections."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline.evaluation.dataset import Dataset, Label, Sample
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.score import score
from pipeline.results import Detections

SIDE = 256
FIELDS = {"boxes": ("bbox", "bbox"), "masks": ("segm", "segmentation"), "keypoints": ("keypoints", "keypoints")}
SKELETON = np.random.default_rng(0).random((17, 2))


def outline(box):
    x, y, width, height = box
    return [[x, y, x + width, y, x + width / 2, y + height]]


def points(box):
    return np.column_stack([box[:2] + SKELETON * box[2:], np.full(17, 2)])


def label(category, box, crowd=False):
    return Label(category, box.tolist(), box[2:].prod(), crowd, outline(box.tolist()), points(box).ravel().tolist())


def detections(boxes, scores, classes, kind):
    order = np.argsort(-scores, kind="stable")
    boxes = boxes[order]
    xyxy = np.column_stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    names = tuple(map(str, range(classes.max(initial=0) + 1)))
    found = Detections(xyxy.astype("f4"), scores[order].astype("f4"), classes[order].astype("i4"), names, SIDE, SIDE)
    if kind == "masks":
        found.rle = [coco_masks.frPyObjects(outline(box.tolist()), SIDE, SIDE)[0]["counts"].decode() for box in boxes]
    if kind == "keypoints":
        found.keypoints = np.array([points(box) for box in boxes], "f4").reshape(-1, 17, 3)
    return found


def random_predictions(seed, kind):
    """Crowds, tied scores, empty images, more detections than COCO counts, and a class that is never found."""
    rng = np.random.default_rng(seed)
    predictions = []
    for image, count in enumerate([0, 8, 3, 0, 12, 6, 1]):
        boxes = rng.uniform([0, 0, 8, 8], [120, 120, 130, 130], (count, 4))
        classes = rng.integers(0, 3, count)
        labels = [label(10 * int(c), box, rng.random() < 0.15) for c, box in zip(classes, boxes, strict=True)]
        if image == 1:
            labels.append(label(90, boxes[0]))
            labels[0].keypoints = [0.0] * 51
        if image == 4:  # labels that tie, and masks as plain and as compressed run lengths
            labels.append(label(labels[0].category, boxes[0]))
            labels[1].mask = {"size": [SIDE, SIDE], "counts": [SIDE * 20, SIDE * 100, SIDE * (SIDE - 120)]}
            (compressed,) = coco_masks.frPyObjects(labels[2].mask, SIDE, SIDE)
            labels[2].mask = {"size": [SIDE, SIDE], "counts": compressed["counts"].decode()}
        for one in labels[1::2]:
            one.keypoints[2::3] = (2.0 * (rng.random(17) < rng.choice([0, 0.6]))).tolist()
        strays = [0, 4, 0, 5, 330, 9, 2][image]
        near = np.repeat(boxes, 2, axis=0)
        near += rng.normal(0, 0.05, near.shape) * near[:, [2, 3, 2, 3]]
        found_boxes = np.concatenate([near, rng.uniform([0, 0, 8, 8], [120, 120, 130, 130], (strays, 4))])
        found_classes = np.concatenate([np.repeat(classes, 2), rng.choice(4, strays, p=[0.7, 0.1, 0.1, 0.1])])
        found = detections(found_boxes, rng.random(len(found_boxes)).round(1), found_classes, kind)
        predictions.append(Prediction(Sample(Path(), image, labels), found, {0: 0, 1: 10, 2: 20}))
    return predictions


def scored(predictions, kind):
    samples = [prediction.sample for prediction in predictions]
    categories = {label.category for sample in samples for label in sample.labels}
    dataset = Dataset(Path(), {category: str(category) for category in categories}, samples)
    return score(dataset, categories, predictions, kind)


def pycocotools_on(predictions, kind):
    """A label's id is 1000 times its image's plus its place from 1. Also returns the row of each detection."""
    iou_type, field = FIELDS[kind]
    annotations, results, rows = [], [], []
    for prediction in predictions:
        image = prediction.sample.id
        for place, one in enumerate(prediction.sample.labels, 1):
            ids = {"id": 1000 * image + place, "image_id": image, "category_id": one.category}
            shapes = {"bbox": one.box, "segmentation": one.mask, "keypoints": one.keypoints, "area": one.area}
            annotations.append({**ids, **shapes, "iscrowd": one.crowd, "num_keypoints": one.keypoints[2::3].count(2)})
        for row, entry in prediction.entries():
            results.append({key: entry[key] for key in ("image_id", "category_id", "score", field)})
            rows.append(row)
    truth = COCO()
    truth.dataset = {
        "images": [{"id": prediction.sample.id, "width": SIDE, "height": SIDE} for prediction in predictions],
        "annotations": annotations,
        "categories": [{"id": category} for category in {one["category_id"] for one in annotations}],
    }
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(results), iou_type)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    return reference, rows


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", FIELDS)
def test_figures_and_matches_are_those_of_pycocotools(kind, seed):
    predictions = random_predictions(seed, kind)
    ours = scored(predictions, kind)
    reference, rows = pycocotools_on(predictions, kind)

    figures = [ours.map50_95, ours.map50, ours.map75, ours.small, ours.medium, ours.large]
    if kind == "keypoints":
        assert figures.pop(3) is None
    figures = [-1 if figure is None else figure for figure in figures]
    assert figures == pytest.approx(reference.stats[: len(figures)], abs=1e-12)
    assert 0 < ours.map50_95 < ours.map50 < 1
    assert ours.max_per_class == reference.params.maxDets[-1]

    all_sizes = [image for image in reference.evalImgs if image and image["aRng"] == reference.params.areaRng[0]]
    for column, (one, category) in enumerate(zip(ours.classes, reference.params.catIds, strict=True)):
        assert one.map50_95 == pytest.approx(reference.eval["precision"][:, :, column, 0, -1].mean(), abs=1e-12)
        images = [image for image in all_sizes if image["category_id"] == category]
        assert one.labels == sum(int((image["gtIgnore"] == 0).sum()) for image in images)
        expected = {
            (image["image_id"], rows[detection - 1], int(met % 1000) - 1, bool(ignored))
            for image in images
            for detection, met, ignored in zip(image["dtIds"], image["dtMatches"][0], image["dtIgnore"][0], strict=True)
        }
        matches = one.matches
        assert set(zip(matches.image, matches.row, matches.label, matches.ignored, strict=True)) == expected
        assert (np.diff(matches.score) <= 0).all()


@pytest.mark.parametrize(
    ("kind", "count", "limit"),
    [
        ("boxes", 100, 100),
        ("boxes", 101, None),
        ("boxes", 256, None),
        ("masks", 256, None),
        ("keypoints", 20, 20),
        ("keypoints", 21, None),
    ],
)
def test_perfect_detections_score_one_however_many_there_are(kind, count, limit):
    boxes = np.array([[16.0 * (index % 16), 16.0 * (index // 16), 14, 14] for index in range(count)])
    sample = Sample(Path(), 0, [label(0, box) for box in boxes])
    found = detections(boxes, np.linspace(0.9, 0.5, count), np.zeros(count, int), kind)
    ours = scored([Prediction(sample, found, {0: 0})], kind)
    assert (ours.map50_95, ours.max_per_class) == (pytest.approx(1), limit)


@pytest.mark.parametrize("kind", FIELDS)
def test_finding_nothing_scores_zero(kind):
    found = detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), kind)
    ours = scored([Prediction(Sample(Path(), 0, [label(0, np.full(4, 50.0))]), found, {0: 0})], kind)
    assert ours.map50_95 == ours.map50 == 0


def test_a_label_without_a_mask_counts_neither_way():
    boxes = np.array([[0.0, 0, 50, 50], [100, 100, 50, 50]])
    sample = Sample(Path(), 0, [label(0, box) for box in boxes])
    sample.labels[0].mask = None
    found = detections(boxes, np.array([0.9, 0.8]), np.zeros(2, int), "masks")
    (one,) = scored([Prediction(sample, found, {0: 0})], "masks").classes
    assert (one.labels, one.map50_95, one.matches.ignored.tolist()) == (1, pytest.approx(1), [True, False])


def test_memory_does_not_grow_with_images_times_classes():
    def peak(count):
        box = np.full((1, 4), 50.0)
        found = detections(box, np.ones(1), np.zeros(1, int), "boxes")
        predictions = [Prediction(Sample(Path(), i, [label(i, box[0])]), found, {0: i}) for i in range(count)]
        tracemalloc.start()
        try:
            assert scored(predictions, "boxes").map50_95 == pytest.approx(1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 6 * peak(50)  # a table of both would be 16 times as large


def test_the_overlaps_of_crowded_images_are_not_kept():
    boxes = np.array([[16.0 * (index % 16), 16.0 * (index // 16), 14, 14] for index in range(256)])
    found = detections(boxes + 7, np.ones(256), np.zeros(256, int), "boxes")
    predictions = [Prediction(Sample(Path(), 0, [label(0, box) for box in boxes]), found, {0: 0})] * 20
    tracemalloc.start()
    try:
        scored(predictions, "boxes")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * 256 * 256 * 8 / 3
