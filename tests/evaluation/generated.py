"""Generated labels and detections, and what pycocotools makes of them."""

from pathlib import Path

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline.evaluation.dataset import Dataset, Label, Sample
from pipeline.evaluation.operating import ConfRange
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
    return score(dataset, dict.fromkeys(categories, ConfRange(0, 0.25)), predictions, kind)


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
