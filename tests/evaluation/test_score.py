"""The scorer against pycocotools, on generated labels and detections."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pipeline.evaluation.dataset import Sample
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.rows import touching_pairs
from tests.evaluation.generated import FIELDS, detections, label, pycocotools_on, random_predictions, scored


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
        outcomes = np.column_stack([matches.image, matches.row, matches.label, matches.ignored])
        assert set(map(tuple, outcomes[matches.counted])) == expected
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


@pytest.mark.parametrize("kind", FIELDS)
def test_the_work_on_one_image_does_not_grow_with_labels_times_detections(kind, monkeypatch):
    def compared(side):
        counts = []

        def counting(*arguments):
            for pairs in touching_pairs(*arguments):
                counts.append(len(pairs[0]))
                yield pairs

        monkeypatch.setattr("pipeline.evaluation.metrics.touching_pairs", counting)
        boxes = np.array([[8.0 * x, 8.0 * y, 5, 5] for x in range(side) for y in range(side)])
        found = detections(boxes, np.ones(len(boxes)), np.zeros(len(boxes), int), kind)
        prediction = Prediction(Sample(Path(), 0, [label(0, box) for box in boxes]), found, {0: 0})
        assert scored([prediction], kind).map50_95 == pytest.approx(1)
        return sum(counts)

    assert 0 < compared(30) < 5 * compared(15)  # all pairs would be 16 times as many


def test_each_pair_of_boxes_that_touch_is_found_once():
    rng = np.random.default_rng(0)
    images = np.sort(rng.integers(0, 3, (2, 600)))
    boxes = rng.integers([0, 0, 0, 0], [40, 40, 25, 25], (2, 600, 4)).astype(float)  # many edges are equal
    starts = boxes[..., :2]
    ends = starts + boxes[..., 2:]
    touching = ((starts[0, :, None] <= ends[1]) & (starts[1] <= ends[0, :, None])).all(axis=2)
    expected = np.argwhere(touching & (images[0, :, None] == images[1])).tolist()
    blocks = [np.column_stack(pairs) for pairs in touching_pairs(images[0], boxes[0], images[1], boxes[1])]
    assert len(blocks) > 2
    assert sorted(np.concatenate(blocks).tolist()) == expected
