import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline import Detector
from pipeline.backends import describe
from pipeline.cli import main
from pipeline.errors import PipelineError
from pipeline.evaluation import EvalOptions, evaluate_models, limits
from pipeline.evaluation.predictions import Prediction
from pipeline.spec import METADATA_KEY
from tests.evaluation.datasets import NAMES, coco_dataset, crowd_dataset, label_rows, save, yolo_dataset
from tests.support import DEMO, ROOT, SCENES, cli, data, fake_engine

FIGURES = ("map50_95", "map50", "map75", "small", "medium", "large")


def assert_pycocotools_agrees(got, dataset, results, iou_type="bbox"):
    entries = json.loads(results.read_text())
    if iou_type != "bbox":  # or pycocotools would sort masks and poses into sizes by their boxes
        entries = [{key: value for key, value in entry.items() if key != "bbox"} for entry in entries]
    truth = COCO(dataset)
    reference = COCOeval(truth, truth.loadRes(entries), iou_type)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    figures = [got[name] for name in FIGURES if (iou_type, name) != ("keypoints", "small")]
    figures = [-1 if figure is None else figure for figure in figures]
    assert figures == pytest.approx(reference.stats[: len(figures)], abs=1e-9)
    column = {truth.cats[category]["name"]: index for index, category in enumerate(reference.params.catIds)}
    for entry in got["classes"]:
        precisions = reference.eval["precision"][:, :, column[entry["name"]], 0, -1]
        assert entry["map50_95"] == pytest.approx(precisions.mean())


def test_yolov8n_reaches_the_reference_whatever_is_baked_in(exported, run, tmp_path):
    dataset, out = data("coco-val", "instances.json"), tmp_path / "results.json"
    got = run("--model", exported("yolov8n.pt"), "--data", dataset, "--json", "--out", out)
    assert (got["map50_95"], got["map50"]) == pytest.approx((0.3703, 0.5303), abs=0.002)
    assert (got["images"], got["conf"], got["max_det"], got["comparable"]) == (404, 0.001, 300, True)
    assert_pycocotools_agrees(got, dataset, out)


@pytest.mark.parametrize(
    ("weights", "kind", "iou_type"),
    [("yolov8n-seg.pt", "masks", "segm"), ("yolo11n-pose.pt", "keypoints", "keypoints")],
)
def test_pycocotools_agrees_on_coco_s_own_masks_and_keypoints(exported, run, tmp_path, weights, kind, iou_type):
    content = json.loads(data("coco-val", f"{kind}.json").read_text())
    content["images"] = content["images"][:16]
    ids = {image["id"] for image in content["images"]}
    content["annotations"] = [label for label in content["annotations"] if label["image_id"] in ids]
    dataset, out = save(tmp_path / "a.json", content), tmp_path / "results.json"
    words = ("--data", dataset, "--images", data("coco-val", "images"), "--out", out, "--json")
    got = run("--model", exported(weights, "--imgsz", 256), *words)[kind]
    assert got["map50"] > 0.2
    assert_pycocotools_agrees(got, dataset, out, iou_type)


def test_pycocotools_gives_the_same_figures_for_the_results_file(demo, run, tmp_path):
    dataset, out = coco_dataset(tmp_path, 8), tmp_path / "results.json"
    got = run("--model", demo, "--data", dataset, "--out", out, "--json")
    assert (got["conf"], got["max_det"], got["max_per_class"], got["comparable"]) == (0.001, 300, 100, True)
    assert got["map50_95"] > 0.8
    assert_pycocotools_agrees(got, dataset, out)
    same = run("--model", demo, "--data", tmp_path / "data.yaml", "--json")
    assert [same[name] for name in FIGURES] == pytest.approx([got[name] for name in FIGURES], abs=1e-4)


@pytest.mark.parametrize(
    ("layout", "kind", "iou_type"), [("yolov8n-seg", "masks", "segm"), ("yolov8n-pose", "keypoints", "keypoints")]
)
def test_masks_and_keypoints_score_alike_in_both_formats(exported, run, tmp_path, layout, kind, iou_type):
    """The labels are made from some of the seeded model's own findings."""
    model = exported(layout)
    images, labels = [], []
    with Detector(model, conf=0.001, max_det=12) as detector:
        names = detector.names
        for number, scene in enumerate(SCENES[:2]):
            found = detector(shutil.copy(scene, tmp_path))
            size = np.array([found.width, found.height])
            images.append({"id": number, "file_name": scene.name, "width": found.width, "height": found.height})
            rows = []
            _, distinct = np.unique(found.xyxy, axis=0, return_index=True)  # a repeated YOLO row is one object
            for index in distinct[::2]:
                corners = found.xyxy[index].reshape(2, 2).astype(float)
                sides = corners[1] - corners[0]
                ids = {"id": len(labels) + 1, "image_id": number, "category_id": int(found.class_id[index])}
                label = {**ids, "bbox": [*corners[0], *sides], "iscrowd": 0}
                if kind == "masks":
                    polygon = corners[0] + sides * [[0, 0], [1, 0], [1, 1], [0, 1]]
                    label.update(segmentation=[polygon.ravel().tolist()], area=sides.prod())
                    row = (polygon / size).ravel()
                else:
                    points = np.column_stack([found.keypoints[index, :, :2].clip(0, size), np.full(17, 2)])
                    label.update(keypoints=points.ravel().tolist(), num_keypoints=17, area=0.53 * sides.prod())
                    row = [*corners.mean(axis=0) / size, *sides / size, *(points / [*size, 1]).ravel()]
                labels.append(label)
                rows.append(" ".join(map(str, [label["category_id"], *row])))
            (tmp_path / f"{scene.stem}.txt").write_text("\n".join(rows))
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    coco = save(tmp_path / "a.json", {"images": images, "annotations": labels, "categories": categories})
    settings = {"val": ".", "names": names, "kpt_shape": [17, 3] if kind == "keypoints" else []}

    got = run("--model", model, "--data", coco, "--json", "--out", tmp_path / "results.json")
    assert_pycocotools_agrees(got[kind], coco, tmp_path / "results.json", iou_type)
    same = run("--model", model, "--data", save(tmp_path / "data.yaml", settings), "--json")
    for ours, theirs in [(same, got), (same[kind], got[kind])]:
        assert ours["map50_95"] == pytest.approx(theirs["map50_95"], abs=1e-3)
        assert ours["map50_95"] > 0.02


def test_every_object_of_a_crowd_counts(exported, run, tmp_path):
    """400 are more than COCO's 100 for a class, and than the 300 of published figures."""
    words = ("--model", exported(DEMO, "--imgsz", 1280), "--data", crowd_dataset(tmp_path, 20), "--json")
    got = run(*words)
    assert (got["map50"], got["max_det"], got["max_per_class"]) == (pytest.approx(1), 800, None)
    assert (got["comparable"], got["truncated"]) == (True, [])
    chosen = run(*words, "--max-det", 300)
    assert (chosen["map50"], chosen["comparable"], chosen["truncated"]) == (pytest.approx(76 / 101), False, [])


def with_max_det_chosen(model, target, chosen):
    graph = onnx.load(model)
    (entry,) = (entry for entry in graph.metadata_props if entry.key == METADATA_KEY)
    entry.value = json.dumps({**json.loads(entry.value), "max_det_chosen": chosen})
    onnx.save(graph, target)
    return target


@pytest.mark.parametrize(("chosen", "status"), [(None, 1), (True, 0)])
def test_a_baked_limit_below_the_labels_fails_unless_it_was_chosen(
    exported, run, tmp_path, monkeypatch, chosen, status
):
    monkeypatch.setattr("pipeline.evaluation.run.is_engine", lambda _: True)  # so that its thresholds are not lifted
    model = exported(DEMO, "--imgsz", 768, "--max-det", 100)
    model = with_max_det_chosen(model, tmp_path / "baked.onnx", chosen)
    got = run("--model", model, "--data", crowd_dataset(tmp_path, 12), "--json", status=status)
    assert (got["max_det"], got["comparable"]) == (100, False)
    assert got["truncated"] == [str(tmp_path / "crowd.png")] * status
    assert ("are too low" in run.err) == bool(status)


def test_a_full_list_is_no_fault_while_it_has_room_for_the_labels(demo, tmp_path):
    (evaluation,) = evaluate_models(demo, yolo_dataset(tmp_path, 1), EvalOptions(conf=0))
    (prediction,) = evaluation.predictions
    assert (len(prediction.found), evaluation.truncated) == (300, [])
    assert limits.is_cut_short(prediction, objects=301, default_limit=300)
    assert not limits.is_cut_short(prediction, objects=300, default_limit=300)
    prediction.found.truncated = False
    assert not limits.is_cut_short(prediction, objects=301, default_limit=602)
    prediction.found.truncated = True  # the candidates ran out
    assert limits.is_cut_short(prediction, objects=301, default_limit=602)


def test_a_cvat_export_scores_as_the_plain_dataset(demo, run, tmp_path):
    plain = run("--model", demo, "--data", yolo_dataset(tmp_path), "--json")
    for scene in SCENES[:4]:
        rows = [f"{row} {track}\n" for track, row in enumerate(label_rows(scene))]
        (tmp_path / "labels" / f"{scene.stem}.txt").write_text("".join(rows))
    (tmp_path / "Validation.txt").write_text("".join(f"data/images/{scene.name}\n" for scene in SCENES[:4]))
    settings = {"Validation": "Validation.txt", "names": dict(enumerate(NAMES)), "path": "."}
    assert run("--model", demo, "--data", save(tmp_path / "data.yaml", settings), "--json") == plain
    assert plain["map50_95"] == pytest.approx(0.9096, abs=0.002)


def test_a_dataset_without_names_takes_the_model_s(demo, run, tmp_path):
    words = ("--model", demo, "--json", "--classes", "star", "--data")
    named = run(*words, yolo_dataset(tmp_path))
    assert run(*words, yolo_dataset(tmp_path, nc=4)) == named
    assert "has 5 classes without names" in run(*words, yolo_dataset(tmp_path, nc=5), status=2)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("suffix", [".gif", ".tiff", ".webp"])
def test_a_file_with_several_frames_is_scored_on_its_first(demo, run, tmp_path, suffix, listed):
    dataset = yolo_dataset(tmp_path, 3)
    file = tmp_path / "images" / SCENES[1].name
    first = Image.open(SCENES[1])
    file.unlink()
    first.save(file.with_suffix(suffix), lossless=True)
    if listed:
        (tmp_path / "val.txt").write_text("\n".join(map(str, sorted(file.parent.iterdir()))))
        save(dataset, {"val": "val.txt", "names": NAMES})
    single = run("--model", demo, "--data", dataset, "--json")
    first.save(file.with_suffix(suffix), lossless=True, save_all=True, append_images=[first.rotate(180)])
    assert run("--model", demo, "--data", dataset, "--json") == single
    assert (single["images"], single["map50"]) == (3, pytest.approx(1))


def test_labels_drawn_before_exif_rotation(demo, run, tmp_path):
    dataset = coco_dataset(tmp_path, 1)
    file = tmp_path / "images" / SCENES[0].name
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(SCENES[0]).save(file, exif=exif, quality=95)
    assert run("--model", demo, "--data", dataset, "--json")["map50"] == pytest.approx(1)


def test_unusable_images_are_counted_and_left_out(demo, run, tmp_path):
    words = ("--model", demo, "--json", "--data")
    clean = run(*words, coco_dataset(tmp_path, 2))
    dataset = coco_dataset(tmp_path, 6)
    dataset.write_text(dataset.read_text().replace(SCENES[5].name, "clip.mp4"))
    files = [tmp_path / "images" / image["file_name"] for image in json.loads(dataset.read_text())["images"]]
    files[2].write_bytes(b"no image")
    files[3].unlink()
    Image.open(files[4]).resize((100, 90)).save(files[4])
    files[5].write_bytes(b"frames")
    got = run(*words, dataset, status=1)
    assert [failure["source"] for failure in got["failed"]] == list(map(str, files[2:]))
    assert "it is 100x90, but its labels are for" in got["failed"][2]["error"]
    assert "it is a video" in got["failed"][3]["error"]
    assert (got["images"], got["map50_95"]) == (2, pytest.approx(clean["map50_95"]))
    files[0].unlink()
    files[1].unlink()
    assert "no labelled image" in run(*words, dataset, status=2)


@pytest.mark.parametrize("entry", ["images/*.jpg", "images/scene0[1].jpg", "images"])
def test_a_listed_name_stands_for_no_other_file(demo, run, tmp_path, entry):
    dataset = save(yolo_dataset(tmp_path, 3), {"val": "val.txt", "names": NAMES})
    (tmp_path / "val.txt").write_text(f"images/{SCENES[0].name}\n{entry}")
    got = run("--model", demo, "--data", dataset, "--json", status=1)
    assert got["failed"] == [{"source": str(tmp_path / entry), "error": "there is no such file"}]
    assert (got["images"], got["map50"]) == (1, pytest.approx(1))


def test_a_folder_that_detect_labelled_is_scored_whole_and_without_its_drawings(demo, run, tmp_path):
    out = tmp_path / "labelled"
    words = ["detect", *SCENES[:3], "--model", demo, "--format", "yolo", "--out", out, "--draw", out / "drawn"]
    assert main(list(map(str, words))) == 0
    shutil.copy(SCENES[3], out)
    (out / f"{SCENES[3].stem}.txt").write_text("\n".join(label_rows(SCENES[3])))
    assert run("--model", demo, "--data", out / "classes.txt", "--json")["images"] == 4


def test_the_labels_that_detect_writes_for_two_images_of_one_name_are_read(demo, run, tmp_path):
    images = tmp_path / "images"
    images.mkdir()
    for scene, name in zip(SCENES, ["a.jpg", "a.png", "b.jpg"], strict=False):
        Image.open(scene).save(images / name)
    words = ["detect", images, "--model", demo, "--format", "yolo", "--labels-only", "--out", tmp_path / "labels"]
    assert main(list(map(str, words))) == 0
    got = run("--model", demo, "--data", save(tmp_path / "data.yaml", {"val": "images", "names": NAMES}), "--json")
    assert (got["images"], got["precision"], got["recall"]) == (3, 1, 1)


def test_a_threshold_that_the_second_model_refuses_stops_the_first_too(demo, exported, run, tmp_path, monkeypatch):
    models = exported(DEMO, "--nms", "runtime"), demo
    monkeypatch.setattr("pipeline.evaluation.run.is_engine", lambda _: True)  # so that thresholds are not lifted
    said = run("--model", *models, "--data", yolo_dataset(tmp_path, 1), "--conf", 0.1, status=2)
    assert "has fixed thresholds" in said
    assert "Running" not in said


def test_several_models_share_a_table(demo, exported, run, tmp_path):
    models = [demo, exported(DEMO, "--names", "a,b,c,star")]
    words = ("--model", models[0], "--model", models[1], "--data", yolo_dataset(tmp_path))
    assert "--classes" in run(*words, status=2)
    words += ("--classes", "star", "--conf", 0.3)
    both = run(*words, "--json")["models"]
    text = " ".join(run(*words).split())
    for model, got in zip(models, both, strict=True):
        assert [entry["name"] for entry in got["classes"]] == ["star"]
        assert not got["comparable"]
        assert f"{model}: boxes in 4 images" in text
        assert f"{model.name} * boxes {got['map50_95']:.4f}" in text
        assert f"* {model} was measured at conf 0.3" in text


def test_python_callers_get_figures_and_messages_without_flags(demo, tmp_path, capsys):
    dataset = str(yolo_dataset(tmp_path))
    (evaluation,) = evaluate_models(str(demo), dataset, EvalOptions(classes=["star"]))
    (star,) = evaluation.scores["boxes"].classes
    assert (star.name, star.map50) == ("star", pytest.approx(1))
    assert (star.matches.label >= 0).sum() == star.labels
    best = evaluation.predictions[star.matches.image[0]]
    assert best.found.class_name[star.matches.row[0]] == NAMES[best.sample.labels[star.matches.label[0]].category]
    assert capsys.readouterr().out == ""
    with pytest.raises(PipelineError, match=r"^classes: .* no labels of 'cow'"):
        evaluate_models(demo, dataset, EvalOptions(classes=["cow"]))


def test_names_stay_text_in_any_terminal(demo, tmp_path, monkeypatch):
    names = ["[bold]a[/b]", "\x1b[32mb", "zo\xeb", ":smile:"]
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = cli("eval", "--model", demo, "--data", yolo_dataset(tmp_path, 8, names=names), "--by-order")
    assert done.returncode == 0, done.stderr
    assert all(ascii(name)[1:-1] in done.stdout for name in names)


def test_finding_nothing_scores_zero(demo, run, tmp_path):
    out = tmp_path / "results.json"
    got = run("--model", demo, "--data", yolo_dataset(tmp_path, 1), "--conf", 1, "--json", "--out", out)
    assert got["map50_95"] == got["map50"] == 0
    assert json.loads(out.read_text()) == []


def test_results_never_replace_a_dataset(demo, run, tmp_path):
    dataset = coco_dataset(tmp_path, 1)
    before = dataset.read_bytes()
    (tmp_path / "link.json").symlink_to(dataset)
    for out in (dataset, tmp_path / "link.json"):
        assert "overwrite the input" in run("--model", demo, "--data", dataset, "--out", out, "--overwrite", status=2)
    assert dataset.read_bytes() == before


def test_only_our_own_unchanged_results_are_replaced(demo, run, tmp_path):
    out = save(tmp_path / "results.json", ["somebody's list"])
    words = ("--model", demo, "--data", yolo_dataset(tmp_path, 1), "--out", out)
    assert "--overwrite" in run(*words, status=2)
    assert json.loads(out.read_text()) == ["somebody's list"]
    run(*words, "--overwrite")
    everything = json.loads(out.read_text())
    run(*words, "--max-det", 1)
    assert json.loads(out.read_text()) == everything[:1]
    save(out, everything[:2])
    assert "has been changed" in run(*words, status=2)
    assert json.loads(out.read_text()) == everything[:2]


def test_earlier_results_stay_until_the_new_ones_are_whole(demo, run, tmp_path, monkeypatch):
    out = tmp_path / "out" / "results.json"
    words = ("--model", demo, "--data", yolo_dataset(tmp_path, 2), "--out", out)
    run(*words)
    before = {file: file.read_bytes() for file in out.parent.iterdir()}
    entries = Prediction.entries

    def fail_while_writing(prediction):
        if len(list(out.parent.iterdir())) > len(before) and prediction.sample.id == SCENES[1].stem:
            raise OSError(28, "No space left on device")
        return entries(prediction)

    monkeypatch.setattr(Prediction, "entries", fail_while_writing)
    assert "No space left" in run(*words, "--max-det", 1, status=2)
    assert {file: file.read_bytes() for file in out.parent.iterdir()} == before


def test_a_place_that_takes_no_results_is_refused_before_the_run(demo, run, tmp_path):
    (tmp_path / "file").touch()
    words = "--model", demo, "--data", "never-opened.yaml", "--out", tmp_path / "file" / "out.json"
    assert "file is a file" in run(*words, status=2)


def test_the_demo_model_is_the_default_for_the_samples_only(demo, run, tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    shutil.copy(demo, tmp_path / "weights")
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    assert run("--data", "samples/data.yaml", "--json")["images"] == len(SCENES)
    assert "demo" in run("--data", yolo_dataset(tmp_path / "mine", 1), status=2)
    assert "demo" in run("--data", "samples/data.yaml", "--images", "mine/images", status=2)


def test_classes_are_listed_as_for_detect_and_file_names_stay_text(demo, run, tmp_path):
    dataset = yolo_dataset(tmp_path)
    (tmp_path / "images" / "\x1b[2J.jpg").touch()
    got = run("--model", demo, "--data", dataset, "--json", "--classes", "star, circle,", status=1)
    assert [row["name"] for row in got["classes"]] == ["circle", "star"]
    assert "\\x1b[2J.jpg: it is empty" in run.err
    assert "\x1b" not in run.err


def test_the_command_for_a_comparable_engine_keeps_all_but_the_thresholds(exported, tmp_path):
    graph = exported(DEMO, "--imgsz", 128, "--aspect", "--names", "a,b,c,d", "--iou", 0.5)
    spec = describe(graph)
    engine = fake_engine(tmp_path / "my model.engine", Path(shutil.copy(graph, tmp_path)), precision="fp32", batch=8)
    export, build = (shlex.split(line)[3:] for line in limits.rebuild_commands(engine, 300))
    assert main(export) == 0
    new = describe(tmp_path / "my model.eval.onnx")
    assert (new.canvas, new.names) == (spec.canvas, spec.names)
    assert new.thresholds == replace(spec.thresholds, conf=0.001, max_det=300)
    assert build[:5] == ["build", export[-1], "--fp32", "--batch", "8"]


@pytest.mark.gpu
def test_a_baked_engine_is_labelled_and_agrees_with_its_onnx_file(demo, tuned, run):
    engine, dataset = tuned(demo), ROOT / "samples" / "data.yaml"
    got = run("--model", engine, "--data", dataset, "--json")
    assert (got["conf"], got["max_det"], got["comparable"], got["truncated"]) == (0.25, 300, False, [])
    assert [line.split()[3] for line in got["commands"]] == ["export", "build", "eval"]
    assert got["commands"][0] in run("--model", engine, "--data", dataset)
    same = run("--model", demo, "--data", dataset, "--json", "--conf", 0.25)
    assert got["map50_95"] == pytest.approx(same["map50_95"], abs=0.02)
