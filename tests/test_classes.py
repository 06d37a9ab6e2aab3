import json

import pytest

from pipeline.classes import COCO_NAMES, ClassConf, coco_category_ids, no_such_class, parse_conf, read_names
from pipeline.errors import PipelineError
from tests.support import data


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "no\nfire hydrant\n010\n"),
        ("notepad.txt", "\ufeffno\r\nfire hydrant \r\n010\r\n\r\n"),
        ("coco.names", "no\nfire hydrant\n010"),
        ("labels", "no\nfire hydrant\n010"),
        ("data.yaml", "nc: 3\nnames: [no, fire hydrant, 010]\n"),
        ("data.yml", "names:\n  2: 010\n  0: no\n  1: fire hydrant\n"),
        ("tabs.yaml", "names:\n\t0: no\n\t1: fire hydrant\n\t2: 010\n"),
        ("pasted.yaml", "names:\n\xa0\xa0-\xa0no\n\xa0\xa0- fire\xa0hydrant\n\xa0\xa0- 010\n"),
        ("list.json", '["no", "fire hydrant", "010"]'),
    ],
)
def test_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(str(tmp_path / name)) == ("no", "fire hydrant", "010")


def test_lists():
    assert read_names("cat, hot dog") == ("cat", "hot dog")
    assert read_names("cat") == ("cat",)
    assert len(read_names(",".join(f"class{i}" for i in range(600)))) == 600  # longer than any file name may be


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gap.txt", b"cat\n\ndog\n"),
        ("empty.txt", b""),
        ("latin.txt", b"caf\xe9\n"),
        ("from-one.yaml", b"names: {1: cat, 2: dog}"),
        ("none.yaml", b"train: images"),
        ("broken.yaml", b"names: [cat"),
        pytest.param("deep.yaml", b"[" * 5000, id="deep"),
    ],
)
def test_files_that_would_shift_or_garble_names(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PipelineError, match=name):
        read_names(str(tmp_path / name))


def test_a_missing_file_is_not_taken_for_a_name(tmp_path):
    with pytest.raises(FileNotFoundError):
        read_names(str(tmp_path / "classes.txt"))


def test_python_values(tmp_path):
    (tmp_path / "cats,dogs").write_text("cat\ndog\n")
    for given in (["cat", "dog"], {1: "dog", 0: "cat"}, tmp_path / "cats,dogs"):
        assert read_names(given) == ("cat", "dog")


@pytest.mark.parametrize("background", [(), ("background",)])
@pytest.mark.parametrize("count", [80, 90])
def test_every_way_to_number_cocos_classes_gives_its_own_ids(count, background):
    categories = json.loads(data("coco-val", "instances.json").read_text())["categories"]
    names = background + COCO_NAMES[count]
    ids = dict(zip(names, coco_category_ids(names), strict=True))
    assert [ids[category["name"]] for category in categories] == [category["id"] for category in categories]


def test_other_models_keep_their_class_ids():
    assert coco_category_ids(["person", "helmet"]) == [0, 1]
    assert coco_category_ids(["person"]) == [1]  # a pose model, scored on COCO's keypoints


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, ClassConf()),
        (0, ClassConf(0.0)),
        ("0.3", ClassConf(0.3)),
        ("person=0.5, traffic light = .2,0.3", ClassConf(0.3, (("person", 0.5), ("traffic light", 0.2)))),
        ("a=b=1", ClassConf(None, (("a=b", 1.0),))),
        ({None: 0.3, "person": 0.5}, ClassConf(0.3, (("person", 0.5),))),
    ],
)
def test_conf_is_read_in_each_form_and_written_back(given, expected):
    assert parse_conf(given) == expected
    assert parse_conf(str(expected) or None) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("0,3", "two values for all classes"),
        ("car=0.1,car=0.2", "two values for 'car'"),
        ("person:0.5", "is no number"),
        ("", "is no number"),
        ([0.1, 0.2], "is no number"),
        ("car=50", "between 0 and 1"),
        ({"car": float("nan")}, "between 0 and 1"),
    ],
)
def test_a_conf_that_is_unclear_is_refused(given, message):
    with pytest.raises(PipelineError, match=message):
        parse_conf(given)


def test_a_class_is_suggested_whatever_its_case():
    assert "Did you mean 'PERSON'?" in str(no_such_class("persn", ("CAR", "PERSON")))
    assert "such as CAR, PERSON" in str(no_such_class("zebra", ("CAR", "PERSON")))
