"""What each format makes of one result."""

import csv
import io
import json
import os
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from pipeline import Failure
from pipeline.job.options import FORMAT_NAMES
from pipeline.outputs import records
from pipeline.outputs.formats import FORMATS
from pipeline.outputs.formats.yolo import label_lines
from tests.outputs.made_up import MASK, RLE, found, make_format


def rows(results, **context):
    table_format = make_format("csv", **context)
    text = b"".join([table_format.head, *map(table_format.encode, results)]).decode()
    table = list(csv.DictReader(io.StringIO(text, newline="")))
    assert all(None not in row and None not in row.values() for row in table)
    return table


def label_numbers(result):
    return np.array(label_lines(result).split(), float)


def test_every_format_can_be_asked_for():
    assert set(FORMAT_NAMES) == set(FORMATS)


def test_records():
    box = {"box": [20.1, 40, 70.33, 80], "score": 0.9, "class_id": 1, "name": "собака"}
    plain = {"source": "a.jpg", "width": 200, "height": 100, "detections": [box]}
    assert json.loads(records.json_line(records.record(found()))) == plain
    assert records.record(Failure("a.jpg", "why")) == {"source": "a.jpg", "error": "why"}
    more = {"frame": 0, "time": 0.0, "truncated": True}
    assert records.record(found(**more)) == plain | more
    (one,) = records.record(found(rle=[RLE], keypoints=np.float32([[[1.234, 2, 0.1234]]])))["detections"]
    assert one["keypoints"] == [[1.23, 2, 0.1234]] and np.array_equal(coco_mask.decode(one["mask"]), MASK)


def test_a_name_that_is_not_utf8_survives():
    result = found(os.fsdecode(b"caf\xe9.jpg"))
    assert os.fsencode(json.loads(records.json_line(records.record(result)))["source"]) == b"caf\xe9.jpg"
    assert make_format("csv").encode(result).startswith(b'"caf\xe9.jpg"')


def test_coco_entries():
    entry = {"image_id": 7, "category_id": 1, "bbox": [20.1, 40, 50.23, 40], "score": 0.9}
    assert records.coco_entries(found(), 7) == [entry]
    assert records.coco_entries(found(), 7, [5, 13]) == [entry | {"category_id": 13}]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "007", "1e5", "1/2", "MARCH1", "TRUE", "'a"])
def test_csv_keeps_text_from_being_interpreted(text):
    first, second = rows([found(text), Failure("a", text)], names=(text, text))
    assert first["source"] == first["name"] == second["error"] == "'" + text


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_csv_has_a_row_for_every_object_and_every_input(task):
    odd = 'a,"b";=c\n007.jpg'
    table = rows([found(odd, 2, rle=[RLE] * 2), found("000139.jpg", 0, rle=[]), Failure("bad", "why")], task=task)
    assert [(row["source"], row["x2"], row["error"]) for row in table] == [
        *[(odd, "70.33", "")] * 2,
        ("000139.jpg", "", ""),
        ("bad", "", "why"),
    ]
    assert task == "detect" or json.loads(table[0]["mask"])["counts"] == RLE


def test_csv_quotes_all_text_and_no_number_or_empty_cell():
    encode = make_format("csv").encode
    assert encode(found("a;=b")).decode() == '"a;=b",,,200,100,1,"собака",0.9,20.1,40.0,70.33,80.0,0,\r\n'
    assert encode(found(count=0, frame=3, time=0.1, truncated=True)) == b'"a.jpg",3,0.1,200,100,,,,,,,,1,\r\n'
    assert encode(Failure("a.jpg", "why")) == b'"a.jpg",,,,,,,,,,,,,"why"\r\n'


def test_yolo_labels():
    box = [1, 0.2260825, 0.6, 0.251165, 0.4]
    assert label_numbers(found()) == pytest.approx(box, abs=1e-5)
    points = np.float32([[[50, 50, 0.9], [60, 60, 0.1]]])
    assert label_numbers(found(keypoints=points)) == pytest.approx([*box, 0.25, 0.5, 2, 0, 0, 0], abs=1e-5)
    corners = np.float32([[[0, 50], [100, -5], [200, 50], [100, 100]]])
    assert label_numbers(found(corners=corners)).tolist() == [1, 0, 0.5, 0.5, 0, 1, 0.5, 0.5, 1]
    assert label_lines(found(count=0, keypoints=points[:0])) == b""


def test_a_yolo_outline_covers_its_mask_and_an_empty_mask_gives_the_box():
    outline = (label_numbers(found(rle=[RLE]))[1:].reshape(-1, 2) * (200, 100)).astype(np.int32)
    filled = cv2.fillPoly(np.zeros_like(MASK), [outline], 1)
    assert filled[MASK > 0].all() and filled.sum() < 1.1 * MASK.sum()
    empty = coco_mask.encode(np.zeros_like(MASK, order="F"))["counts"].decode()
    corners = label_numbers(found(rle=[empty]))[1:].reshape(-1, 2) * (200, 100)
    assert corners == pytest.approx(np.array([[20.1, 40], [70.333, 40], [70.333, 80], [20.1, 80]]), abs=0.001)


def test_the_outline_of_a_small_mask_on_a_huge_photo_takes_little_memory():
    (mask,) = coco_mask.frPyObjects(np.array([[9000.0, 7000, 100, 50]]), 10_000, 12_000)
    result = replace(found(rle=[mask["counts"].decode()]), width=12_000, height=10_000)
    tracemalloc.start()
    try:
        outline = label_numbers(result)[1:].reshape(-1, 2) * (12_000, 10_000)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert [*outline.min(axis=0), *outline.max(axis=0)] == pytest.approx([9000.5, 7000.5, 9099.5, 7049.5], abs=0.02)


@pytest.mark.parametrize("odd", [0, -0.001, -3, 5242.875, 60000, np.nan, np.inf])
@pytest.mark.parametrize("extra", [None, "track_id", "keypoints", "corners", "rle"])
def test_lines_that_are_encoded_together_have_the_bytes_of_their_records(extra, odd):
    random = np.random.default_rng(0)
    results = []
    for index, count in enumerate([0, 1, 300, 6, 0, 2]):
        extras = {
            "track_id": random.integers(1, 1 << 40, count),
            "keypoints": np.float32(random.random((count, 2, 3)) * 50),
            "corners": np.float32(random.normal(0, 900, (count, 4, 2))),
            "rle": ["a\\],[b"] * count,
        }
        result = found('"],[%b.jpg', count, frame=index or None, time=index / 3, truncated=count == 6)
        result.xyxy = np.asfortranarray(np.float32(10 ** random.uniform(-4, 3.5, (count, 4))))
        result.confidence = np.float32(10 ** random.uniform(-7, 0, count))
        result.class_id = random.integers(0, 2, count, np.int32)
        if extra:
            setattr(result, extra, extras[extra])
        results.append(result)
    results[2].xyxy[0, 1] = odd
    results[2].confidence[:2] = [1, odd]
    results.insert(3, Failure("a.jpg", "why"))
    for group in (results, results[1:3], results[:1], [*results, replace(results[1], source=os.fsdecode(b"\xe9"))]):
        wanted = [records.json_line(records.record(result)) for result in group]
        assert make_format("jsonl").encode_group(group) == wanted
