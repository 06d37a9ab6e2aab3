import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from pipeline.backends import describe
from pipeline.cli import main
from pipeline.evaluation import evaluate
from tests.support import ROOT, cli, data, fake_engine

SMALL = ("--imgsz", 256)
FIGURES = ("map50_95", "map50", "map75", "small", "medium", "large")


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["eval", *map(str, words)]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in words else out

    return run


def subset(folder, name="instances.json", count=8):
    """The first images of a shared dataset, as a dataset of their own."""
    whole = json.loads(data("coco-val", name).read_text())
    images = whole["images"][:count]
    labels = [label for label in whole["annotations"] if label["image_id"] in {image["id"] for image in images}]
    (folder / "images").mkdir(exist_ok=True)
    for image in images:
        shutil.copyfile(data("coco-val", "images", image["file_name"]), folder / "images" / image["file_name"])
    return save(folder / name, {**whole, "images": images, "annotations": labels})


def save(path, content):
    path.write_text(json.dumps(content))
    return path


def test_yolov8n_reaches_the_reference_whatever_is_baked_in(exported, run):
    got = run("--model", exported("yolov8n.pt"), "--data", data("coco-val", "instances.json"), "--json")
    assert (got["map50_95"], got["map50"]) == pytest.approx((0.3703, 0.5303), abs=0.002)
    assert (got["images"], got["conf"], got["max_det"], got["comparable"]) == (404, 0.001, 300, True)


@pytest.mark.parametrize(
    ("weights", "name", "kind", "metric"),
    [
        ("yolov8n.pt", "instances.json", None, "bbox"),
        ("yolov8n-seg.pt", "masks.json", "masks", "segm"),
        ("yolo11n-pose.pt", "keypoints.json", "keypoints", "keypoints"),
    ],
)
def test_pycocotools_gives_the_same_figures_for_the_results_file(exported, run, tmp_path, weights, name, kind, metric):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    dataset, out = subset(tmp_path, name), tmp_path / "results.json"
    got = run("--model", exported(weights, *SMALL), "--data", dataset, "--out", out, "--json")
    got, entries = got[kind] if kind else got, json.loads(out.read_text())
    if kind:  # or pycocotools would sort masks and poses into sizes by their boxes
        entries = [{key: value for key, value in entry.items() if key != "bbox"} for entry in entries]
    truth = COCO(dataset)
    other = COCOeval(truth, truth.loadRes(entries), metric)
    other.evaluate(), other.accumulate(), other.summarize()
    figures = [figure for figure in FIGURES if (kind, figure) != ("keypoints", "small")]
    assert [-1 if got[f] is None else got[f] for f in figures] == pytest.approx(other.stats[: len(figures)], abs=1e-9)
    assert got["map50"] > 0.2
    column = {truth.cats[category]["name"]: i for i, category in enumerate(other.params.catIds)}
    for entry in got["classes"]:
        assert entry["map50_95"] == pytest.approx(other.eval["precision"][:, :, column[entry["name"]], 0, -1].mean())


@pytest.mark.parametrize(
    ("weights", "name", "kind"),
    [
        ("yolov8n.pt", "instances.json", None),
        ("yolov8n-seg.pt", "masks.json", "masks"),
        ("yolo11n-pose.pt", "keypoints.json", "keypoints"),
    ],
)
def test_yolo_labels_score_as_the_same_labels_in_json(exported, run, tmp_path, weights, name, kind):
    coco = json.loads(subset(tmp_path, name, 4).read_text())
    coco["annotations"] = [a for a in coco["annotations"] if not a["iscrowd"] and len(a.get("segmentation", [0])) == 1]
    coco["categories"].reverse()  # so that only the names can match the classes up
    ids = [category["id"] for category in coco["categories"]]
    (tmp_path / "labels").mkdir()
    for image in coco["images"]:
        size, rows = np.array([image["width"], image["height"]]), []
        for label in (label for label in coco["annotations"] if label["image_id"] == image["id"]):
            corner, sides = np.reshape(label["bbox"], (2, 2))
            row = np.reshape(label["segmentation"], (-1, 2)) if kind == "masks" else [corner + sides / 2, sides]
            row = (row / size).ravel()
            if kind == "keypoints":
                row = [*row, *(np.reshape(label["keypoints"], (-1, 3)) / [*size, 1]).ravel()]
                label["area"] = 0.53 * sides.prod()
            rows.append(" ".join(map(str, [ids.index(label["category_id"]), *row])))
        (tmp_path / "labels" / image["file_name"]).with_suffix(".txt").write_text("\n".join(rows))
    settings = {"val": "images", "names": [category["name"] for category in coco["categories"]]}
    save(tmp_path / "data.yaml", settings | ({"kpt_shape": [17, 3]} if kind == "keypoints" else {}))
    ours, theirs = (
        run("--model", exported(weights, *SMALL), "--data", path, "--json")
        for path in (tmp_path / "data.yaml", save(tmp_path / name, coco))
    )
    for a, b in [(ours, theirs), *([(ours[kind], theirs[kind])] if kind else [])]:
        assert a["map50_95"] == pytest.approx(b["map50_95"], abs=1e-3)
        assert a["map50_95"] > 0.1


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize(("weights", "name"), [("yolov8n-seg.pt", "masks"), ("yolo11n-pose.pt", "keypoints")])
def test_labels_drawn_before_exif_rotation(exported, run, tmp_path, orientation, weights, name):
    """Labels that are the model's own findings, moved by Pillow to the stored grid, must be met."""
    from pycocotools import mask as masks

    from pipeline import Detector

    turn = {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}[orientation]
    model, exif = exported(weights, *SMALL), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = Image.open(data("coco-val", "images", "000000386912.jpg"))
    upright.transpose(Image.Transpose[turn]).save(tmp_path / "a.png", exif=exif, compress_level=0)
    with Detector(model) as detector:
        found = detector(upright)

    def stored(mask):
        return np.asfortranarray(Image.fromarray(mask.astype(np.uint8)).transpose(Image.Transpose[turn]))

    def point(x, y):
        dot = np.zeros((found.height, found.width))
        dot[int(np.clip(y, 0, found.height - 1)), int(np.clip(x, 0, found.width - 1))] = 1
        return (np.argwhere(stored(dot))[0, ::-1] + 0.5).tolist()

    low, high = np.sort([point(*found.xyxy[0, :2]), point(*found.xyxy[0, 2:])], axis=0)
    label = {"image_id": 0, "category_id": 0, "bbox": [*low, *(high - low)]}
    if name == "masks":
        label["segmentation"] = masks.encode(stored(found.mask[0]))
        label["segmentation"]["counts"] = label["segmentation"]["counts"].decode()
    else:
        label["keypoints"] = [value for x, y, _ in found.keypoints[0] for value in (*point(x, y), 2)]
    image = {"id": 0, "file_name": "a.png", "width": found.height, "height": found.width}
    content = {"images": [image], "annotations": [label], "categories": [{"id": 0, "name": found.class_name[0]}]}
    got = run("--model", model, "--data", save(tmp_path / "a.json", content), "--json", "--conf", 0.25)
    assert (got["map50_95"], got[name]["map50_95"]) == pytest.approx((1, 1))


def test_unusable_images_are_counted_and_left_out(exported, run, tmp_path):
    words = ("--model", exported("yolov8n.pt", *SMALL), "--json", "--data")
    clean = run(*words, subset(tmp_path, count=2))
    dataset = subset(tmp_path, count=5)
    files = [tmp_path / "images" / image["file_name"] for image in json.loads(dataset.read_text())["images"]]
    files[2].write_bytes(b"no image")
    files[3].unlink()
    Image.open(files[4]).resize((100, 90)).save(files[4])
    got = run(*words, dataset, status=1)
    assert [failure["source"] for failure in got["failed"]] == list(map(str, files[2:]))
    assert "it is 100x90, but its labels are for" in got["failed"][2]["error"]
    assert (got["images"], got["map50_95"]) == (2, pytest.approx(clean["map50_95"]))
    files[0].unlink(), files[1].unlink()
    assert "no labelled image" in run(*words, dataset, status=2)


def test_several_models_share_a_table(exported, run, tmp_path):
    models = [exported("yolov8n.pt", *SMALL), exported("yolo11n-pose.pt", *SMALL)]
    words = ("--model", models[0], "--model", models[1], "--data", subset(tmp_path, count=4))
    assert "--classes" in run(*words, status=2)
    words += ("--classes", "person", "--conf", 0.3)
    both, lines = run(*words, "--json")["models"], run(*words).splitlines()
    for model, got in zip(models, both, strict=True):
        assert [entry["name"] for entry in got["classes"]] == ["person"]
        assert not got["comparable"]
        row = [str(model), "*", "boxes", "4", "0.3", f"{got['map50_95']:.4f}"]
        assert row in [line.split()[:6] for line in lines]
        assert any(line.startswith(f"* {model} was measured at conf 0.3") for line in lines)


def test_names_stay_text_in_any_terminal(exported, tmp_path, monkeypatch):
    names = ["[bold]a[/b]", "\x1b[32mb", "zo\xeb", ":smile:"]
    dataset = save(tmp_path / "data.yaml", {"val": str(ROOT / "samples" / "images"), "names": names})
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = cli("eval", "--model", exported(ROOT / "weights" / "demo.pt"), "--data", dataset, "--by-order")
    assert done.returncode == 0, done.stderr
    assert all(ascii(name)[1:-1] in done.stdout for name in names)


def test_finding_nothing_scores_zero(exported, run, tmp_path):
    got = run("--model", exported("yolov8n.pt", *SMALL), "--data", subset(tmp_path, count=1), "--conf", 1, "--json")
    assert got["map50_95"] == got["map50"] == 0


def test_results_never_replace_a_dataset(exported, run, tmp_path):
    dataset = subset(tmp_path, count=1)
    before = dataset.read_bytes()
    assert "no results" in run("--model", exported("yolov8n.pt", *SMALL), "--data", dataset, "--out", dataset, status=2)
    assert dataset.read_bytes() == before


def test_a_place_that_takes_no_results_is_refused_before_the_run(run, tmp_path):
    (tmp_path / "file").touch()
    words = "--model", "never-opened.onnx", "--data", "never-opened.yaml", "--out", tmp_path / "file" / "out.json"
    assert "file is a file" in run(*words, status=2)


def test_classes_are_listed_as_for_detect_and_file_names_stay_text(exported, tmp_path, capsys):
    samples = shutil.copytree(ROOT / "samples", tmp_path / "samples")
    (samples / "images" / "\x1b[2J.jpg").touch()
    words = ["--model", str(exported(ROOT / "weights" / "demo.pt")), "--data", str(samples / "data.yaml"), "--json"]
    assert main(["eval", *words, "--classes", "star, circle,"]) == 1
    out, err = capsys.readouterr()
    assert [row["name"] for row in json.loads(out)["classes"]] == ["circle", "star"]
    assert "\\x1b[2J.jpg: it is empty" in err and "\x1b" not in err


def test_the_command_for_a_comparable_engine_keeps_all_but_the_thresholds(exported, tmp_path):
    graph = exported(ROOT / "weights" / "demo.pt", "--imgsz", 128, "--aspect", "--names", "a,b,c,d", "--iou", 0.5)
    spec, engine = describe(graph), tmp_path / "my model.engine"
    fake_engine(engine, Path(shutil.copy(graph, tmp_path)), precision="fp32", batch=8)
    export, build = (shlex.split(line)[3:] for line in evaluate.rebuild_commands(engine))
    assert main(export) == 0
    new = describe(tmp_path / "my model.eval.onnx")
    assert (new.canvas, new.names) == (spec.canvas, spec.names)
    assert new.thresholds == replace(spec.thresholds, conf=0.001, max_det=300)
    assert build[:5] == ["build", export[-1], "--fp32", "--batch", "8"]


@pytest.mark.gpu
def test_a_baked_engine_is_labelled_and_agrees_with_its_onnx_file(exported, built, run, tmp_path):
    graph, dataset = exported("yolov8n.pt"), subset(tmp_path, count=40)
    got = run("--model", built(graph), "--data", dataset, "--json")
    assert (got["conf"], got["max_det"], got["comparable"]) == (0.25, 100, False)
    assert [line.split()[3] for line in got["commands"]] == ["export", "build", "eval"]
    assert got["commands"][0] in run("--model", built(graph), "--data", dataset)
    same = run("--model", graph, "--data", dataset, "--json", "--conf", 0.25, "--max-det", 100)
    assert got["map50_95"] == pytest.approx(same["map50_95"], abs=0.02)
