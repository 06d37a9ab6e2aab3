"""Datasets and crops, as the tools that take them see them."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from pipeline.cli import main
from tests.job.support import files, interrupt, records
from tests.outputs.made_up import MASK, RLE, found, make_format
from tests.support import DEMO, SCENES
from tests.video import clips


@pytest.fixture
def mixed(detect):
    """`in` with a video, a namesake, a sub-folder and a format that Ultralytics does not read: nine pictures."""
    clips.write(Path("in/clip.mp4"), [cv2.resize(cv2.imread(str(scene)), (320, 240)) for scene in SCENES[3:6]])
    Image.open(SCENES[6]).save("in/scene00.png")
    Image.open(SCENES[7]).save("in/odd.ppm")
    Path("in/images").mkdir()
    shutil.copy(SCENES[4], "in/images/deep.jpg")


def loaded_by_ultralytics(data_yaml, monkeypatch):
    """The size and the classes of each image that would be trained on."""
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # a download
    from ultralytics.data import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    data = check_det_dataset(str(data_yaml), autodownload=False)
    assert data["names"][0] == "circle"
    dataset = YOLODataset(data["train"], data=data, augment=False)
    return sorted((*dataset.load_image(i)[1], sorted(label["cls"].ravel())) for i, label in enumerate(dataset.labels))


def sizes_and_classes(path):
    return sorted((r["height"], r["width"], sorted(d["class_id"] for d in r["detections"])) for r in records(path))


@pytest.mark.parametrize(
    "options",
    [
        {"out": "labels", "crops": "labels/crops"},
        {"out": "images/labels"},
        {"out": "both", "draw": "drawn"},
        {"out": "."},
    ],
)
def test_ultralytics_trains_on_a_folder_of_labels_as_it_is(detect, mixed, monkeypatch, options):
    inputs = files("in")
    detect("in", out="wanted.jsonl")
    for _ in range(2):
        assert detect("in", format="yolo", **options).is_complete
    assert files("in") == inputs
    wanted = sizes_and_classes("wanted.jsonl")
    assert len(wanted) == 9 and all(classes for *_, classes in wanted)
    assert loaded_by_ultralytics(Path(options["out"], "data.yaml").absolute(), monkeypatch) == wanted


@pytest.mark.parametrize("out", ["labels", "in"])
def test_names_that_a_list_cannot_hold_are_trained_on_too(detect, monkeypatch, out):
    for name, scene in zip([b"caf\xe9.jpg", b"caf\xe8.jpg", b"two\nlines.jpg"], SCENES[5:], strict=False):
        shutil.copy(scene, Path("in", os.fsdecode(name)))
    detect("in", out="wanted.jsonl")
    for _ in range(2):
        assert detect("in", format="yolo", out=out).is_complete
    assert Path(out, os.fsdecode(b"caf\xe9.txt")).is_file()
    assert loaded_by_ultralytics(Path(out, "data.yaml").absolute(), monkeypatch) == sizes_and_classes("wanted.jsonl")


@pytest.mark.parametrize(("source", "out"), [("set/images", "set/labels"), ("in", "in")])
def test_images_that_ultralytics_finds_where_they_are_get_no_links(detect, monkeypatch, source, out):
    shutil.copytree("in", "set/images")
    detect(source, out="wanted.jsonl")
    detect(source, format="yolo", out=out)
    assert not any(path.is_symlink() for path in Path().rglob("*"))
    assert loaded_by_ultralytics(Path(out, "data.yaml").absolute(), monkeypatch) == sizes_and_classes("wanted.jsonl")


def test_drawings_beside_the_labels_are_not_trained_on(detect):
    detect("in", format="yolo", out="both", draw="both")
    listed = Path("both/images.list").read_text().split()
    assert [Path("both", name).read_bytes() for name in listed] == [scene.read_bytes() for scene in SCENES[:3]]


def test_a_data_yaml_that_the_user_has_edited_stays(detect):
    detect("in", format="yolo", out="labels")
    Path("labels/data.yaml").write_text("val: mine")
    assert detect("in", format="yolo", out="labels").is_complete
    assert Path("labels/data.yaml").read_text() == "val: mine"


def test_without_links_the_images_are_copied(detect, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    for _ in range(2):
        detect("in", format="yolo", out="labels")
        assert Path("labels/scene01.jpg").read_bytes() == SCENES[1].read_bytes()


@pytest.mark.parametrize(
    ("name", "out", "data"), [("coco-dataset", "a/b.json", "a/b.json"), ("yolo", "a", "a/data.yaml")]
)
def test_eval_finds_a_model_in_full_agreement_with_its_own_labels(detect, exported, capsys, name, out, data):
    detect("in", format=name, out=out)
    assert main(["eval", "--data", data, "--model", str(exported(DEMO)), "--min-map", "0.99"]) == 0


def test_pycocotools_and_supervision_open_a_coco_dataset(detect, mixed):
    Path("in/empty.jpg").touch()
    detect("in", out="wanted.jsonl")
    assert detect("in", format="coco-dataset", out="set/train.json").failed == 1
    wanted = [record for record in records("wanted.jsonl") if "error" not in record]
    coco = COCO("set/train.json")
    folder = Path("set", coco.dataset["info"]["image_folder"])
    assert len(coco.anns) == sum(len(record["detections"]) for record in wanted)
    for image, record in zip(coco.imgs.values(), wanted, strict=True):
        assert Image.open(folder / image["file_name"]).size == (image["width"], image["height"])
        names = [coco.cats[one["category_id"]]["name"] for one in coco.imgToAnns[image["id"]]]
        assert names == [one["name"] for one in record["detections"]]
    supervision = pytest.importorskip("supervision")
    dataset = supervision.DetectionDataset.from_coco(str(folder), "set/train.json")
    for (_, image, objects), record in zip(dataset, wanted, strict=True):
        assert image.shape[:2] == (record["height"], record["width"])
        assert objects.xyxy == pytest.approx(np.array([one["box"] for one in record["detections"]]), abs=0.02)


def test_a_coco_datasets_file_names_start_at_the_folder_of_images(detect):
    detect("in", format="coco-dataset", out="set.json")
    images = json.loads(Path("set.json").read_bytes())["images"]
    assert [image["file_name"] for image in images] == [scene.name for scene in SCENES[:3]]


def test_a_coco_dataset_holds_masks_keypoints_and_rotated_boxes(tmp_path):
    keypoints = np.float32([[[1, 2, 0.9], [3, 4, 0.1]]])
    corners = np.float32([[[0, 3], [4, 0], [10, 8], [6, 11]]])
    dataset = make_format("coco-dataset")
    pieces = [dataset.encode(one) for one in (found(rle=[RLE]), found(keypoints=keypoints), found(corners=corners))]
    dataset.finish()
    (tmp_path / "a.json").write_bytes(dataset.head + b",".join(pieces) + dataset.tail)
    coco = COCO(tmp_path / "a.json")
    mask, pose, rotated = coco.anns.values()
    drawn = coco.annToMask(mask)
    assert mask["area"] == MASK.sum() and not (drawn > MASK).any() and drawn.sum() > 0.85 * MASK.sum()
    assert (pose["keypoints"], pose["num_keypoints"]) == ([1, 2, 2, 0, 0, 0], 1)
    assert (rotated["segmentation"], rotated["area"]) == ([corners.ravel().tolist()], 50)


@pytest.mark.parametrize("name", ["coco-dataset", "yolo"])
@pytest.mark.parametrize("results", [2, 5])
def test_a_dataset_and_its_crops_resume(detect, mixed, name, results):
    detect("in", format=name, out="clean/set", crops="clean/crops")
    options = {"format": name, "out": "out/set", "crops": "out/crops"}
    interrupt(detect, results, "in", **options)
    detect("in", resume=True, **options)
    ours = {path: content.replace(b"out/", b"clean/") for path, content in files("out").items()}
    assert ours == {path: content.replace(b"out/", b"clean/") for path, content in files("clean").items()}


def test_crops_hold_their_objects_pixels_without_drawings_and_a_rerun_leaves_no_old_ones(detect, mixed):
    detect("in", out="out.jsonl", crops="crops", draw="drawn")
    assert len(files("crops")) == sum(len(record["detections"]) for record in records("out.jsonl"))
    by_source = {record["source"]: record for record in records("out.jsonl")}
    last_frame = cv2.resize(cv2.imread(str(SCENES[5])), (320, 240))
    for source, stem, image in [
        ("scene01.jpg", "scene01", cv2.imread(str(SCENES[1]))),
        ("clip.mp4", "clip.mp4/000002", last_frame),
    ]:
        for number, one in enumerate(by_source[f"in/{source}"]["detections"]):
            x1, y1, x2, y2 = one["box"]
            wanted = image[int(y1) : int(np.ceil(y2)), int(x1) : int(np.ceil(x2))]
            crop = cv2.imread(f"crops/{one['name']}/{stem}_{number}.jpg")
            assert crop.shape == wanted.shape and cv2.absdiff(crop, wanted).mean() < 12
    detect("in", crops="crops", classes=["star"])
    assert {Path(name).parts[0] for name in files("crops")} == {"star"}


@pytest.mark.parametrize("name", ["via", "images"])
def test_labelling_a_folder_in_place_through_a_link_leaves_its_images_alone(detect, monkeypatch, name):
    """The images are links themselves, as DVC and git-annex keep them."""
    Path("set").mkdir()
    for image in Path("in").iterdir():
        Path("set", image.name).symlink_to(image.resolve())
    Path(name).symlink_to("set")
    for _ in range(2):
        detect(name, format="yolo", out=name)
    assert {image.resolve() for image in Path("set").glob("*.jpg")} == set(Path("in").resolve().iterdir())
    detect("in", out="wanted.jsonl")
    assert loaded_by_ultralytics(Path("set/data.yaml").absolute(), monkeypatch) == sizes_and_classes("wanted.jsonl")
    shutil.copy(SCENES[4], "set")
    assert detect("set").images == 4


def test_a_link_through_which_an_input_leads_is_not_made_anew(detect):
    detect("in/scene00.jpg", format="yolo", out="labels")
    Path("in/scene00.jpg").rename("stored.jpg")
    Path("labels/scene00.jpg").unlink()
    Path("labels/scene00.jpg").symlink_to("../stored.jpg")
    Path("in/scene00.jpg").symlink_to("../labels/scene00.jpg")
    detect("in/scene00.jpg", format="yolo", out="labels")
    assert Path("in/scene00.jpg").read_bytes() == SCENES[0].read_bytes()


def test_new_labels_without_images_leave_no_wrong_pair_in_the_list(detect):
    clips.write(Path("in/clip.mp4"), 3)
    options = {"format": "yolo", "out": "labels"}
    detect("in", **options)
    detect("in", stride=2, labels_only=True, **options)
    Path("day2").mkdir()
    shutil.copy(SCENES[5], "day2/scene00.jpg")
    detect("day2", labels_only=True, overwrite=True, **options)
    listed = ["./clip.mp4/000000.jpg", "./clip.mp4/000002.jpg", "./scene01.jpg", "./scene02.jpg"]
    assert Path("labels/images.list").read_text().split() == listed
