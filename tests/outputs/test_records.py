import csv
import io
import json
import os
import random
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from pipeline import Detections, Failure, PipelineError
from pipeline.export.foreign.coco import COCO
from pipeline.outputs import records, resume
from pipeline.outputs.drawing import annotate
from pipeline.outputs.formats import Coco, Csv, JsonLines, Output
from tests.support import data

NAMES = ("cat", "собака")
SPEC = SimpleNamespace(names=NAMES, task="detect")
MASK = np.zeros((100, 200), np.uint8)
MASK[40:60, 20:40] = MASK[45:70, 50:70] = MASK[72:79, 22:30] = 1
RLE = coco_mask.encode(np.asfortranarray(MASK))["counts"].decode()


def found(source="a.jpg", count=1, **more):
    boxes = np.tile(np.float32([20.1, 40, 70.333, 80]), (count, 1))
    return Detections(boxes, np.float32([0.9] * count), np.ones(count, np.int32), NAMES, 200, 100, source, **more)


def rows(results, task="detect"):
    text = b"".join([records.csv_header(task), *(records.csv_rows(result, task) for result in results)]).decode()
    table = list(csv.DictReader(io.StringIO(text, newline="")))
    assert all(None not in row and None not in row.values() for row in table)
    return table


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
    assert records.csv_rows(result, "detect").startswith(b'"caf\xe9.jpg"')


def test_coco_ids_are_those_of_the_dataset():
    categories = sorted(json.loads(data("coco-val", "instances.json").read_text())["categories"], key=lambda c: c["id"])
    assert records.coco_categories([c["name"] for c in categories]) == [c["id"] for c in categories]
    assert records.coco_entries(found(), 7) == [
        {"image_id": 7, "category_id": 1, "bbox": [20.1, 40, 50.23, 40], "score": 0.9}
    ]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "007", "1e5", "1/2", "MARCH1", "TRUE", "'a"])
def test_csv_keeps_text_from_being_interpreted(text):
    first, second = rows([replace(found(text), names=(text, text)), Failure("a", text)])
    assert first["source"] == first["name"] == second["error"] == "'" + text


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_csv_has_a_row_for_every_object_and_every_input(task):
    odd = 'a,"b";=c\n007.jpg'
    table = rows([found(odd, 2, rle=[RLE] * 2), found("000139.jpg", 0, rle=[]), Failure("bad", "why")], task)
    assert [(row["source"], row["x2"], row["error"]) for row in table] == [
        *[(odd, "70.33", "")] * 2,
        ("000139.jpg", "", ""),
        ("bad", "", "why"),
    ]
    assert task == "detect" or json.loads(table[0]["mask"])["counts"] == RLE


def test_yolo_labels():
    def numbers(result):
        return np.array(records.yolo_lines(result).split(), float)

    box = [1, 0.2260825, 0.6, 0.251165, 0.4]
    assert numbers(found()) == pytest.approx(box, abs=1e-5)
    points = np.float32([[[50, 50, 0.9], [60, 60, 0.1]]])
    assert numbers(found(keypoints=points)) == pytest.approx([*box, 0.25, 0.5, 2, 0, 0, 0], abs=1e-5)
    corners = np.float32([[[0, 50], [100, -5], [200, 50], [100, 100]]])
    assert numbers(found(corners=corners)).tolist() == [1, 0, 0.5, 0.5, 0, 1, 0.5, 0.5, 1]
    assert records.yolo_lines(found(count=0, keypoints=points[:0])) == b""
    outline = (numbers(found(rle=[RLE]))[1:].reshape(-1, 2) * (200, 100)).astype(np.int32)
    filled = cv2.fillPoly(np.zeros_like(MASK), [outline], 1)
    assert filled[MASK > 0].all() and filled.sum() < 1.1 * MASK.sum()


def test_drawings_show_each_kind_of_result_where_it_is():
    blank = np.zeros((100, 200, 3), np.uint8)

    def marked(result):
        return annotate.annotate(blank, result).any(axis=2)

    assert not marked(found(count=0)).any()
    assert marked(found())[60, 20] and marked(found())[30, 30] and not marked(found())[45:75, 25:65].any()
    assert np.array_equal(marked(found(rle=[RLE]))[43:77, 24:67], MASK[43:77, 24:67])
    posed = marked(found(keypoints=np.float32([[[40, 60, 0.9], [55, 60, 0.1]]])))
    assert posed[60, 40] and not posed[60, 55]
    turned = marked(found(corners=np.float32([[[20, 60], [45, 40], [70, 60], [45, 80]]])))
    assert turned[70, 32] and not turned[80, 20]
    assert not blank.any()


def test_labels_in_any_script_are_drawn_even_on_a_tiny_image():
    for name in ("собака", "猫", "قطة", "", "a\nb", "x" * 999):
        assert annotate.annotate(np.zeros((3, 2, 3), np.uint8), replace(found(), names=(name, name))).any()
    assert annotate._lettering("\U00014400", 14) is None  # no font has it, so the class's number stands in


JOB = [
    found("a.jpg", 2),
    found("none.jpg", 0),
    *(found("v.mp4", frame=n, time=n / 10) for n in (0, 2, 4)),
    *(found("v.mp4", frame=n, time=n / 10) for n in (0, 2, 4)),
    Failure("bad.jpg", "why"),
    found("cut.mp4", frame=0, time=0.0),
    Failure("cut.mp4", "truncated"),
    found("a.jpg", 2),
    found("caf\udce9.jpg"),
]
UNITS = [JOB[:1], JOB[1:2], JOB[2:5], JOB[5:8], JOB[8:9], JOB[9:11], JOB[11:12], JOB[12:]]


def run_job(path, name, resuming):
    """Returns how many inputs it had to do."""
    form = {"jsonl": JsonLines(), "csv": Csv(SPEC), "coco": Coco(SPEC, {}, path.with_name("errors"))}[name]
    with Output(path, {"--format": name}, resuming, live=False) as output:
        left = len(output.progress.remaining([unit[0].source for unit in UNITS]))
        output.begin(form, shield_stdout=False)
        for unit in UNITS[len(UNITS) - left :]:
            for result in unit:
                output.write(result)
    return left


@pytest.mark.parametrize("name", ["jsonl", "csv", "coco"])
def test_a_job_cut_off_anywhere_resumes_to_the_same_bytes(name, tmp_path):
    path, chance = tmp_path / "out", random.Random(0)
    run_job(path, name, resuming=False)
    whole = {file: file.read_bytes() for file in tmp_path.iterdir()}
    journal = resume.journal_path(path)
    assert name != "coco" or (len(json.loads(whole[path])), whole[tmp_path / "errors"].count(b"\n")) == (12, 2)
    left = {run_job(path, name, resuming=True)}
    for _ in range(150):
        os.truncate(path, chance.randrange(len(whole[path]) + 1))
        os.truncate(journal, chance.randint(whole[journal].index(b"\n") + 1, len(whole[journal])))
        left.add(run_job(path, name, resuming=True))
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == whole
    assert left >= {0, 2, 3, 5, 6, 7, 8}


@pytest.mark.parametrize("name", ["jsonl", "csv"])
def test_damaged_files_are_resumed_or_refused_with_a_message(name, tmp_path):
    path, chance = tmp_path / "out", random.Random(1)
    run_job(path, name, resuming=False)
    whole, refused = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}, 0
    for _ in range(400):
        file = chance.choice(list(whole))
        at = chance.randrange(len(whole[file]))
        junk = chance.choice([b"\0" * 9, b"\n[]\n", b"\xff", b"-", b"9", b'\n{"source":"a","frame":[],"end":"x"}\n'])
        file.write_bytes(whole[file][:at] + junk + whole[file][at:])
        try:
            progress = resume.recover(path, {"--format": name}, name == "jsonl")
            assert 0 <= progress.output_size <= path.stat().st_size
        except PipelineError as error:
            assert "cannot resume" in str(error)
            refused += 1
        file.write_bytes(whole[file])
    assert refused > 50


def test_two_jobs_cannot_write_one_file(tmp_path):
    with Output(tmp_path / "out", {"--format": "jsonl"}, False, live=True) as first:
        first.begin(JsonLines(), shield_stdout=False)
        first.write(found())
        with pytest.raises(PipelineError, match="another job"):
            run_job(tmp_path / "out", "jsonl", resuming=False)
    assert json.loads((tmp_path / "out").read_text())["source"] == "a.jpg"


@pytest.mark.parametrize("background", [(), ("background",)])
@pytest.mark.parametrize("count", [80, 90])
def test_every_way_to_number_cocos_classes_gives_its_own_ids(count, background):
    names, truth = background + COCO[count], json.loads(data("coco-val", "instances.json").read_text())["categories"]
    ids = dict(zip(names, records.coco_categories(names), strict=True))
    assert [ids[category["name"]] for category in truth] == [category["id"] for category in truth]
