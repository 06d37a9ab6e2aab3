"""The report that `--draw` writes."""

import base64
import io
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from pipeline.evaluation import Evaluation, evaluate_models
from pipeline.evaluation.dataset import Dataset, Sample
from pipeline.evaluation.mistakes import BACKGROUND, Mistakes, compare
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.report import write_report
from pipeline.spec import Thresholds
from tests.evaluation.datasets import coco_dataset, label_rows, yolo_dataset
from tests.evaluation.generated import detections, label, scored
from tests.support import DEMO, SCENES

BROWSER_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--window-size=1280,900"),
]
MARKUP = ["<b id=injected>a</b>", '"><img src=x>', "</style></svg>&amp;", "zo\xeb  <!--"]


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in BROWSER_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def evaluation_of(images, name="model.onnx"):
    """Each image is its id, its labels and its detections. Objects are a class and a place in a row."""

    def boxes(objects):
        return np.array([[12.0 * place, 0, 10, 10] for _, place in objects]).reshape(-1, 4)

    classes = 1 + max(category for _, labelled, _ in images for category, _ in labelled)
    names = tuple(map(str, range(classes)))
    category_of = {index: index for index in range(classes)}
    predictions = []
    for image, labelled, found in images:
        labels = [label(category, box) for (category, _), box in zip(labelled, boxes(labelled), strict=True)]
        class_ids = np.array([category for category, _ in found], int)
        result = replace(detections(boxes(found), np.full(len(found), 0.9), class_ids, "boxes"), names=names)
        predictions.append(Prediction(Sample(SCENES[image % len(SCENES)], image, labels), result, category_of))
    return Evaluation(
        model=Path(name),
        backend="nothing",
        thresholds=Thresholds(0.001, 0.65, 300, False),
        highest_conf=0.001,
        dataset=Dataset(Path("data.yaml"), dict(enumerate(names)), [one.sample for one in predictions]),
        scores={"boxes": scored(predictions, "boxes")},
        predictions=predictions,
        failures=[],
        truncated=[],
        comparable_max_det=300,
        commands=[],
    )


def test_the_images_with_the_most_mistakes_come_first():
    images = [
        (0, [(0, 0)], [(0, 0)]),
        (1, [(0, 0)], []),
        (2, [(0, 0), (1, 1)], [(0, 0), (0, 0), (0, 1)]),  # found twice, and found as another class
        (3, [], [(1, 0), (1, 5)]),
    ]
    mistakes = Mistakes(evaluation_of(images))
    assert mistakes.worst_images().tolist() == [2, 3, 1]
    assert mistakes.confusion() == {(0, 0): 2, (0, BACKGROUND): 1, (BACKGROUND, 0): 1, (1, 0): 1, (BACKGROUND, 1): 2}


def test_a_crowd_is_neither_missed_nor_makes_a_detection_false():
    evaluation = evaluation_of([(0, [(0, 0), (0, 1), (0, 2)], [(0, 0), (0, 1)])])
    for one in evaluation.predictions[0].sample.labels[1:]:
        one.crowd = True
    evaluation.scores["boxes"] = scored(evaluation.predictions, "boxes")
    assert Mistakes(evaluation).confusion() == {(0, 0): 1}


def test_models_are_compared_on_the_images_that_both_could_read():
    three = [(0, 0), (0, 1), (0, 2)]
    first = [(0, three, []), (1, three, three[:2]), (2, three, three), (3, three, three[:1])]
    second = [(1, three, three[2:]), (2, three, [*three, (0, 9)]), (3, three, three[:1]), (4, three, [(0, 9)])]
    difference = compare(Mistakes(evaluation_of(first)), Mistakes(evaluation_of(second)))
    assert difference == (2, 1, [(1, 0), (2, 1)])


def test_the_size_does_not_follow_the_dataset(tmp_path):
    def size(images):
        objects = [[(image % 1203, 0), ((image + 1) % 1203, 1)] for image in range(images + 1)]
        evaluation = evaluation_of([(image, objects[image], objects[image + 1]) for image in range(images)])
        write_report(tmp_path / "index.html", [evaluation])
        return (tmp_path / "index.html").stat().st_size

    small = size(1203)
    assert size(4000) < 1.02 * small < 2_000_000


def test_only_our_own_unchanged_report_is_replaced(demo, run, tmp_path):
    page = tmp_path / "report" / "index.html"
    words = ("--model", demo, "--data", yolo_dataset(tmp_path, 1), "--draw", page.parent)
    run(*words)
    run(*words, "--conf", 1)
    assert "at conf 1" in page.read_text(encoding="utf-8")
    page.write_text("my notes")
    assert "--overwrite" in run(*words, status=2)
    assert "Running" not in run.err
    assert page.read_text() == "my notes"
    run(*words, "--overwrite")
    assert "No picture has a false or a missed box" in page.read_text(encoding="utf-8")
    assert "is a file" in run(*words[:-1], page, status=2)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_picture_is_shown_as_it_was_labelled(demo, run, tmp_path, orientation):
    dataset = coco_dataset(tmp_path, 1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.open(SCENES[0])
    stored.save(tmp_path / "images" / SCENES[0].name, exif=exif, quality=95)
    run("--model", demo, "--data", dataset, "--conf", 1, "--draw", tmp_path)
    (encoded,) = re.findall(r'base64,([^"]+)', (tmp_path / "index.html").read_text(encoding="utf-8"))
    shown = Image.open(io.BytesIO(base64.b64decode(encoded)))
    assert abs(np.array(shown, float) - stored.resize(shown.size)).mean() < 6


def test_a_picture_that_has_gone_does_not_cost_the_report(demo, tmp_path):
    dataset = yolo_dataset(tmp_path, 1)
    (tmp_path / "labels" / f"{SCENES[0].stem}.txt").write_text("0 0.03 0.03 0.05 0.05")
    evaluations = evaluate_models(demo, dataset)
    (tmp_path / "images" / SCENES[0].name).unlink()
    write_report(tmp_path / "index.html", evaluations)
    assert "Cannot show the picture" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_in_a_browser(demo, exported, run, tmp_path, browser):
    dataset = yolo_dataset(tmp_path, 6, names=MARKUP)
    worst = tmp_path / "images" / "<i>&'.jpg"
    shutil.copy(SCENES[0], worst)
    hit, *false = label_rows(SCENES[0])
    missed = [f"{index % 4} {0.03 + index / 10} 0.02 0.04 0.03" for index in range(8)]
    (tmp_path / "labels" / f"{worst.stem}.txt").write_text("\n".join([hit, *missed]))
    models = [demo, exported(DEMO, "--imgsz", 64)]
    got = run("--model", *models, "--data", dataset, "--by-order", "--draw", tmp_path / "report", "--json")
    shutil.rmtree(tmp_path / "images")

    def every(selector, within=browser):
        return within.find_elements("css selector", selector)

    browser.get((tmp_path / "report" / "index.html").as_uri())
    assert every("#injected, img, script") == []
    names = [cell.get_attribute("textContent") for cell in every("#classes td:first-child")]
    assert sorted(names) == sorted(2 * MARKUP)
    assert every(".tiles b")[0].text == f"{got['map50_95']:.3f}"
    assert every("code")[1].text.strip("'").endswith(got["best_conf_by_class"])
    assert every("#where-the-models-differ polygon:not(.same)")
    assert len(every("#precision-and-recall polyline")) == 2 + 2 * 3 + 2 * 4
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")

    card = every("#worst-pictures .picture")[0]
    assert every("b", card)[0].text == worst.name
    counts = [len(every(f"polygon.{outcome}", card)) for outcome in ("hit", "false", "missed")]
    assert counts == [1, len(false), len(missed)]
    (drawing,) = every("svg", card)
    width = drawing.size["width"]
    drawing.click()
    assert drawing.size["width"] > 2 * width
    for name in ("hit", "false", "missed"):
        every(f"#show-{name}")[0].click()
    assert not any(box.is_displayed() for box in every("polygon", card))
    shot = Image.open(io.BytesIO(drawing.screenshot_as_png)).convert("RGB")
    scene = Image.open(SCENES[0])
    centre = np.array(shot.getpixel((shot.width // 2, shot.height // 2)))
    assert centre == pytest.approx(scene.getpixel((scene.width // 2, scene.height // 2)), abs=30)
    assert browser.get_log("browser") == []
