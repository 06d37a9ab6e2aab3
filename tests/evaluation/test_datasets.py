import json
import re
from pathlib import Path

import pytest

from pipeline.errors import PipelineError
from pipeline.evaluation.categories import choose_categories, match_classes
from pipeline.evaluation.dataset import Dataset, Label, Sample
from pipeline.evaluation.reading import read_dataset
from pipeline.evaluation.yolo import training_images

ROW, BOX, NAMES = "1 0.5 0.25 0.5 0.25", [0.25, 0.125, 0.5, 0.25], "names: [cat, dog]\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def yolo(folder, settings="val: images\n" + NAMES, row=ROW):
    write(folder, {"data.yaml": settings, "images/a.jpg": "", "labels/a.txt": row})
    return read_dataset(folder / "data.yaml")


def coco(folder, label=None, image=None, file="a.json", images=None):
    content = {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 40, "height": 30, **(image or {})}],
        "annotations": [{"image_id": 7, "category_id": 90, "bbox": [1, 2, 3, 4], **(label or {})}],
        "categories": [{"id": 90, "name": "dog"}],
    }
    write(folder, {file: "\ufeff" + json.dumps(content, indent=1).replace("\n", "\r\n")})
    return read_dataset(folder / file, images)


@pytest.mark.parametrize(
    "row",
    [
        f"\ufeff{ROW}\r\n\r\n",
        "\n  1\t0.5\t.25  5e-1 0.25 \n",
        "1.0 0.5 0.25 0.5 0.25",
        f"{ROW}\n{ROW}\n",
        f"# a dog\n{ROW}",
        "1 0.25 0.125 0.75 0.2 0.5 0.375",
        f"{ROW} 0",
        f"{ROW} 17\r\n{ROW} 17",
        "1 0.25 0.125 0.75 0.2 0.5 0.375 12",
        "1 0.250000 0.125000 0.750000 0.125000 0.750000 0.375000 0.250000 0.375000 1",
    ],
)
def test_label_files_as_people_save_them(tmp_path, row):
    assert [(label.category, label.box) for label in yolo(tmp_path, row=row).labels()] == [(1, BOX)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "no class 2"),
        ("0.5 0.5 0.5 0.1 0.1", "no class 0.5"),
        ("1 320 240 50 50", "not pixels"),
        ("1 nan 0.5 0.1 0.1", "from 0 to 1"),
        ("1 0.5 0.5 -0.1 0.1", "negative"),
        ("1 0,5 0,5 0,1 0,1", "'0,5'"),
        ("1 0.5 0.5 0.1", "4 numbers"),
        (f"{ROW} 0.9", "6 numbers, 0.9, .*confidence"),
        (f"{ROW} 1.0", "not a track id"),
        (f"{ROW} -30", "not a track id"),
        (f"{ROW} 0.9 7", "not pixels"),  # a tracker's results: confidence, then id
        ("1 0.25 0.125 0.75 0.2 0.5 0.375 0.9", "8 numbers, 0.9, .*confidence"),
        (f"{ROW} 0.5 0.5 1 0.4 0.4 0 0.3 0.3 1", "need kpt_shape"),
        (f"{ROW} 0.5 0.5 2 0.4 0.4 2", "need kpt_shape"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(PipelineError, match=f"a.txt, line 2: .*{cause}"):
        yolo(tmp_path, row=f"{ROW}\n{row}")


def test_tracked_and_untracked_objects_share_a_file(tmp_path):
    rows = f"{ROW} 0\n0 0.5 0.5 0.5 0.5\n0 0.25 0.25 0.5 0.5 1"
    assert [label.box for label in yolo(tmp_path, row=rows).labels()] == [BOX, [0.25, 0.25, 0.5, 0.5], [0, 0, 0.5, 0.5]]


def test_a_sixth_number_that_repeats_is_no_track_id(tmp_path):
    with pytest.raises(PipelineError, match="line 2: its sixth number, 93, is not a track id"):
        yolo(tmp_path, row=f"{ROW} 93\n0 0.5 0.5 0.5 0.5 93")


def test_keypoints_with_a_track_id(tmp_path):
    settings = "val: images\nkpt_shape: [2, 3]\n" + NAMES
    row = f"{ROW} 0.5 0.25 2 0.0 0.0 0"
    assert yolo(tmp_path, settings, f"{row} 4").labels()[0].keypoints == [0.5, 0.25, 2, 0, 0, 0]
    with pytest.raises(PipelineError, match="calls for 11 numbers, not 12"):
        yolo(tmp_path, settings, f"{row} 0.9")


@pytest.mark.parametrize(
    "settings",
    [
        "\ufeffval: images\r\nnames:\r\n\t0: cat\r\n\t1: dog\r\n",
        "val: [images, ./images/]\nnc: 2\nnames: {'1': dog, '0': cat}",
        "path: /content/gone\nval: images\n" + NAMES,
        "path:\nval: .\\images\n" + NAMES,
        "path: images\nval: .\n" + NAMES,
        "val: ../images\n" + NAMES,
        "val:\xa0images\nnames:\n\xa0\xa00: cat\n\xa0\xa01: dog",
        "valid: lists/val.txt\n" + NAMES,
        "Train: gone.txt\nValidation: lists/val.txt\nTest: gone.txt\n" + NAMES,
        "train: images\nval:\n" + NAMES,
        "night shift: lists/val.txt\npath: .\nlicense: CC BY 4.0\nabout: " + "long " * 99 + "\n" + NAMES,
    ],
)
def test_yaml_files_as_people_save_them(tmp_path, settings):
    write(tmp_path, {"lists/val.txt": "\ufeff.\\images\\a.jpg \r\n\r\n"})
    dataset = yolo(tmp_path, settings)
    assert dataset.categories == {0: "cat", 1: "dog"}
    assert [(sample.path, sample.labels[0].box) for sample in dataset.samples] == [(tmp_path / "images/a.jpg", BOX)]


@pytest.mark.parametrize("split", ["train", "Validation", "batch 2"])
def test_cvat_exports_for_ultralytics(tmp_path, split):
    files = {
        "data.yaml": f"{split}: {split}.txt\nnames:\n  0: cat\n  1: dog\npath: .\n",
        f"{split}.txt": f"data/images/{split}/day/a.jpg\n",
        f"images/{split}/day/a.jpg": "",
        f"labels/{split}/day/a.txt": f"{ROW} 0\n",
    }
    write(tmp_path / "export", files)
    write(tmp_path / "data", files)  # another export, which the prefix must not lead into
    (sample,) = read_dataset(tmp_path / "export" / "data.yaml").samples
    assert (sample.path, sample.labels[0].box) == (tmp_path / "export" / "images" / split / "day" / "a.jpg", BOX)


def test_a_folder_that_is_really_called_data_wins(tmp_path):
    write(tmp_path, {"val.txt": "data/images/a.jpg", "data/images/a.jpg": "", "data/labels/a.txt": ROW})
    assert yolo(tmp_path, "val: val.txt\n" + NAMES).samples[0].path == tmp_path / "data/images/a.jpg"


def test_an_export_without_its_images_is_explained(tmp_path):
    write(tmp_path, {"val.txt": "data/images/val/b.jpg"})
    with pytest.raises(PipelineError, match=f"none of the images .* {re.escape(str(tmp_path))}/images/val/b.jpg"):
        yolo(tmp_path, "val: val.txt\n" + NAMES)


@pytest.mark.parametrize(
    "files",
    [
        {
            "obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n",
            "obj.names": "cat\ndog\n",
            "train.txt": "data/obj_train_data/a.jpg\n",
            "obj_train_data/a.jpg": "",
            "obj_train_data/a.txt": ROW,
        },
        {"classes.txt": "cat\ndog\n", "images/a.jpg": "", "labels/a.txt": ROW, "notes.json": "{}"},
        {"classes.txt": "cat\r\ndog", "a.jpg": "", "a.txt": ROW},
    ],
    ids=["CVAT's YOLO 1.1", "Label Studio", "labels beside the images"],
)
def test_exports_without_a_yaml_file(tmp_path, files):
    write(tmp_path, files)
    dataset = read_dataset(tmp_path / next(iter(files)))
    assert dataset.categories == {0: "cat", 1: "dog"}
    assert [(label.category, label.box) for label in dataset.labels()] == [(1, BOX)]


def test_a_split_that_is_asked_for_is_never_swapped_for_another(tmp_path):
    path = yolo(tmp_path, "Test: images\n" + NAMES).path
    assert len(read_dataset(path, split="test").samples) == 1
    with pytest.raises(PipelineError, match=r"no split 'val' \(it has: Test\)"):
        read_dataset(path, split="val")


def test_a_map_of_names_may_leave_ids_out(tmp_path):
    assert yolo(tmp_path, "val: images\nnames: {7: cat, 1: dog}").categories == {7: "cat", 1: "dog"}


def test_roboflow_paths_stay_in_their_download(tmp_path):
    write(tmp_path, {"images/other.jpg": ""})
    dataset = yolo(tmp_path / "download", "val: ../images\nroboflow: {version: 1}\n" + NAMES)
    assert [sample.id for sample in dataset.samples] == ["a"]


def test_names_stay_text(tmp_path):
    assert yolo(tmp_path, "val: images\nnames: [no, 007, null]").categories == {0: "no", 1: "007", 2: "null"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("val: images", "names must be"),
        ("val: images\nnc: 3\n" + NAMES, "nc is 3"),
        ("train: images\nnight: images\n" + NAMES, "it has: train, night"),
        ("val: images\nnc: two", "nc must be"),
        ("val: images\nnames: [cat, [dog]]", "one name for each class"),
        ("val: gone\n" + NAMES, "does not exist"),
        ("val: labels\n" + NAMES, "no images"),
        ("val: images\nkpt_shape: [2, 3]\n" + NAMES, "calls for 11 numbers"),
        ("val: [", "not valid YAML"),
        ("", "not a YOLO dataset"),
    ],
)
def test_a_bad_yaml_file_is_explained(tmp_path, settings, cause):
    with pytest.raises(PipelineError, match=cause):
        yolo(tmp_path, settings)


def test_images_without_labels_are_background_unless_all_are(tmp_path):
    write(tmp_path, {"images/012.png": "", "test/b.jpg": ""})
    dataset = yolo(tmp_path, "val: images\ntest: test\n" + NAMES)
    assert [(sample.id, len(sample.labels)) for sample in dataset.samples] == [(12, 0), ("a", 1)]
    with pytest.raises(PipelineError, match="no image has a label file"):
        read_dataset(dataset.path, split="test")


def test_keypoints_without_visibility(tmp_path):
    dataset = yolo(tmp_path, "val: images\nkpt_shape: [3, 2]\n" + NAMES, f"{ROW} 0.5 0.25 0 0 -1 -1")
    assert dataset.labels()[0].keypoints[2::3] == [1, 0, 0]


@pytest.mark.parametrize(
    ("file", "name", "place"),
    [
        ("_annotations.coco.json", "a.jpg", "a.jpg"),
        ("annotations/instances_val2017.json", "a.jpg", "val2017/a.jpg"),
        ("annotations/instances_default.json", "a.jpg", "images/default/a.jpg"),
        ("a.json", "day\\a.jpg", "images/day/a.jpg"),
        ("a.json", "C:\\Users\\me\\a.jpg", "images/a.jpg"),
    ],
)
def test_coco_images_are_found(tmp_path, file, name, place):
    write(tmp_path, {place: ""})
    assert coco(tmp_path, image={"file_name": name}, file=file).samples[0].path == tmp_path / place


def test_a_coco_file_may_name_the_folder_of_its_images(tmp_path):
    write(tmp_path, {"out/a.jpg": "", "photos/a.jpg": ""})
    path = coco(tmp_path, file="out/a.json").path
    path.write_text(json.dumps({**json.loads(path.read_text("utf-8-sig")), "info": {"image_folder": "../photos"}}))
    assert read_dataset(path).samples[0].path.samefile(tmp_path / "photos" / "a.jpg")


def test_training_images_need_no_labels_and_their_errors_name_no_option(tmp_path):
    write(tmp_path, {"images.list": "./b.jpg", "b.jpg": ""})
    path = yolo(tmp_path, "Train: images.list\nval: images\n" + NAMES).path
    assert training_images(path) == [tmp_path / "b.jpg"]
    (tmp_path / "images.list").unlink()
    with pytest.raises(PipelineError, match=r"does not exist\. Correct that\.$"):
        training_images(path)


def test_coco_with_quoted_numbers_and_no_optional_fields(tmp_path):
    write(tmp_path, {"a.jpg": ""})
    label = {"image_id": "7", "category_id": "90", "bbox": ["1", 2, "3.0", 4], "iscrowd": "0", "segmentation": []}
    assert coco(tmp_path, label).labels() == [Label(90, [1, 2, 3, 4], 12, False, None, [])]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ({"image_id": 8}, "annotations[0]: no image has the id 8"),
        ({"category_id": 1}, "no category has the id 1"),
        ({"bbox": [1, 2, 3]}, "bbox must be"),
        ({"bbox": None}, "bbox must hold numbers"),
        ({"segmentation": {"size": [30, 40], "counts": [5, 5]}}, "do not add up"),
        ({"segmentation": {"size": [30, 40], "counts": "b'`U1'"}}, "not COCO's compressed run lengths"),
        ({}, "Name their folder with images"),
    ],
)
def test_a_bad_coco_file_is_explained(tmp_path, label, cause):
    with pytest.raises(PipelineError, match=re.escape(cause)):
        coco(tmp_path, label)


def match(categories, labelled, names, wanted=None, by_order=False):
    dataset = Dataset(Path("d"), categories, [Sample(Path(), 0, [Label(c, BOX, 1) for c in labelled])])
    return match_classes(dataset, choose_categories(dataset, wanted), names, Path("m"), by_order)


def test_classes_match_by_name():
    assert match({1: "Potted_Plant", 90: "cat"}, [1, 90], ["cat", "dog", "potted plant"]) == {0: 90, 2: 1}
    assert match({5: "cafe\u0301 "}, [5], ["tea", "caf\xe9"]) == {1: 5}
    assert match({0: "dog", 1: "dog", 2: "unused"}, [1], ["dog"]) == {0: 1}
    assert match({3: "crane", 5: "crane"}, [3, 5], ["crane", "crane"]) == {0: 3, 1: 5}
    assert match({1: "cat", 2: "fox"}, [1, 2], ["dog", "cat"], wanted=["cat"]) == {1: 1}
    assert match({1: "a", 2: "b", 3: "ab"}, [1, 2, 3], ["ab"], wanted="ab") == {0: 3}
    assert match({1: "7", 2: "fox"}, [1, 2], ["7"], wanted=[7]) == {0: 1}
    assert match({9: "Hund", 4: "Katze"}, [9], ["cat", "dog"], by_order=True) == {0: 4, 1: 9}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            ({1: "cat", 2: "fox"}, [1, 2], ["cat", "dog"]),
            "labels of 'fox', which m does not know.*by_order=True.*with classes",
        ),
        (({1: "1-2"}, [1], ["12"]), "does not know"),
        (({1: "cat", 2: "Cat"}, [1, 2], ["cat"]), "more than one class"),
        (({1: "cat"}, [1], ["cat", "dog"], None, True), "as many classes"),
        (({1: "cat"}, [1], ["cat"], ["cow"]), "no labels of 'cow'"),
        (({1: "cat"}, [], ["cat"]), "has no labels, so"),
    ],
)
def test_classes_that_do_not_match_are_refused(arguments, cause):
    with pytest.raises(PipelineError, match=cause):
        match(*arguments)
