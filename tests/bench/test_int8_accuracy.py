"""scripts/benchmarks/int8.py, whose mAP for resampled photos must be pycocotools' for repeated ones."""

import json
import sys

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from scripts.benchmarks import int8
from tests.support import DEMO, SCENES


def reference_map(detections, labels, times):
    copies = [2 * photo for photo, count in enumerate(times) for _ in range(count)]

    def repeated(annotations):
        return [a | {"image_id": new} for new, old in enumerate(copies) for a in annotations if a["image_id"] == old]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(copies))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [label | {"id": n, "area": 1} for n, label in enumerate(repeated(labels), 1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(repeated(detections)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


def test_the_map_of_resampled_photos():
    generator = np.random.default_rng(0)
    labels, detections = [], []
    for number in range(60):
        place = {"image_id": 2 * (number % 5), "category_id": number % 2}
        box = np.array([60 * number, 0, 40, 40])
        labels.append(place | {"bbox": box.tolist(), "iscrowd": int(number == 7)})
        for _ in range(generator.integers(3)):
            detections.append(place | {"bbox": (box + generator.normal(0, 3, 4)).tolist(), "score": generator.random()})
    draws = [[1, 1, 1, 1, 1], [0, 3, 1, 0, 1]]
    wanted = [reference_map(detections, labels, times) for times in draws]
    assert int8.mean_average_precision(detections, labels, np.array(draws)) == pytest.approx(wanted)


def test_a_class_without_detections_scores_0_and_a_draw_without_labels_nothing():
    labels = [{"image_id": 0, "category_id": class_id, "bbox": [0, 0, 9, 9]} for class_id in (0, 1)]
    figures = int8.mean_average_precision([labels[0] | {"score": 0.5}], labels, np.array([[1, 1], [0, 2]]))
    assert figures == pytest.approx([50, np.nan], nan_ok=True)


def test_a_model_agrees_with_itself(exported, monkeypatch, capsys):
    model = str(exported(DEMO))
    monkeypatch.setattr(sys, "argv", ["int8", model, model, "--photos", str(SCENES[0].parent), "--part", "choose"])
    capsys.readouterr()
    int8.main()
    figures = json.loads(capsys.readouterr().out)
    assert (figures["agreement"], figures["count"]) == ({"value": 100, "plus_minus": 0}, {"value": 0, "plus_minus": 0})
