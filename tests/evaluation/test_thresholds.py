"""Precision, recall and the best thresholds: against other programs, and through `detect`."""

import json
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

from pipeline.cli import main
from pipeline.evaluation import EvalOptions, evaluate_models
from pipeline.evaluation.dataset import Sample
from pipeline.evaluation.mistakes import Mistakes
from pipeline.evaluation.operating import best_point, confs_from, sweep
from pipeline.evaluation.predictions import Prediction
from tests.evaluation.datasets import NAMES, crowd_dataset, yolo_dataset
from tests.evaluation.generated import FIELDS, detections, label, pycocotools_on, random_predictions, scored
from tests.support import DEMO, ROOT

SAMPLES = ROOT / "samples" / "data.yaml"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", FIELDS)
def test_precision_recall_and_the_best_f1_follow_from_pycocotools_matches(kind, seed):
    predictions = random_predictions(seed, kind)
    reference, _ = pycocotools_on(predictions, kind)
    reference.params.maxDets = [1000]  # `detect` keeps more than COCO counts
    reference.evaluate()
    all_sizes = [image for image in reference.evalImgs if image and image["aRng"] == reference.params.areaRng[0]]
    for one in scored(predictions, kind).classes:
        images = [image for image in all_sizes if image["category_id"] == one.category]
        if not one.labels:
            assert (one.in_use, one.best) == (None, None)
            continue
        scores = np.concatenate([image["dtScores"] for image in images])
        is_hit = np.concatenate([image["dtMatches"][0] > 0 for image in images])
        counts = np.concatenate([image["dtIgnore"][0] == 0 for image in images])

        figures = {}
        for conf in {0.25, *np.arange(10) / 10, *([one.best.conf] if one.best else [])}:
            kept = counts & (scores > conf)
            precision = is_hit[kept].mean() if kept.any() else 0
            recall = is_hit[kept].sum() / one.labels
            figures[conf] = (conf, precision, recall, 2 * precision * recall / (precision + recall or 1))
        assert one.in_use == pytest.approx(figures[0.25])
        best_f1 = max(f1 for *_, f1 in figures.values())
        if best_f1:
            assert one.best == pytest.approx(figures[one.best.conf])
            assert one.best.f1 == pytest.approx(best_f1)
        else:
            assert one.best is None


@pytest.mark.parametrize(
    ("hit", "false", "lowest", "expected"),
    [(0.8, 0.2, 0.001, 0.5), (0.0065, 0.0035, 0.001, 0.005), (0.8, 0.9, 0.6, 0.7), (0.301, 0.3, 0.001, 0.3)],
)
def test_the_best_threshold_lies_midway_and_never_below_what_was_measured(hit, false, lowest, expected):
    figures = sweep(np.array([hit, false], "f4"), np.array([True, False]), 1, confs_from(lowest))
    assert best_point(figures).conf == expected


def test_precision_counts_more_detections_than_map_does():
    boxes = np.array([[16.0 * (index % 16), 16.0 * (index // 16), 14, 14] for index in range(200)])
    found = detections(boxes, np.linspace(0.9, 0.5, 200), np.zeros(200, int), "boxes")
    ours = scored([Prediction(Sample(Path(), 0, [label(0, boxes[0])]), found, {0: 0})], "boxes")
    assert (ours.max_per_class, ours.in_use.precision) == (100, 1 / 200)


def test_figures_and_confusions_are_those_of_supervision(demo, tmp_path):
    supervision = pytest.importorskip("supervision")
    from supervision import metrics

    dataset = yolo_dataset(tmp_path, 24)
    for number, file in enumerate(sorted((tmp_path / "labels").iterdir())):
        first, *others = file.read_text().splitlines()
        spoiled = [[f"{number % 4}{first[1:]}"], [], [first, f"{number % 4} 0.03 0.03 0.05 0.05"]][number % 3]
        file.write_text("\n".join(spoiled + others))
    (evaluation,) = evaluate_models(demo, dataset)
    truth = supervision.DetectionDataset.from_yolo(str(tmp_path / "images"), str(tmp_path / "labels"), str(dataset))
    targets = [truth.annotations[str(prediction.sample.path)] for prediction in evaluation.predictions]
    found = [prediction.found.to_supervision() for prediction in evaluation.predictions]
    score = evaluation.main_score

    for point in (score.in_use, score.best):
        kept = [one[one.confidence > point.conf] for one in found]
        mean = {"averaging_method": metrics.AveragingMethod.MACRO}
        precision = metrics.Precision(**mean).update(kept, targets).compute()
        recall = metrics.Recall(**mean).update(kept, targets).compute()
        f1 = metrics.F1Score(**mean).update(kept, targets).compute()
        assert point[1:] == pytest.approx((precision.precision_at_50, recall.recall_at_50, f1.f1_50))
        if point.conf == 0.25:
            assert [one.in_use.precision for one in score.classes] == pytest.approx(precision.precision_per_class[:, 0])
            assert [one.in_use.recall for one in score.classes] == pytest.approx(recall.recall_per_class[:, 0])
    assert score.map50 == pytest.approx(metrics.MeanAveragePrecision().update(found, targets).compute().map50, abs=1e-6)

    matrix = np.zeros((5, 5))
    for cell, count in Mistakes(evaluation).confusion().items():
        matrix[cell] = count
    expected = supervision.ConfusionMatrix.from_detections(found, targets, NAMES, conf_threshold=0.25).matrix
    assert matrix.tolist() == expected.tolist()
    assert min(matrix[4].sum(), matrix[:, 4].sum(), np.triu(matrix[:4, :4], 1).sum()) > 0


@pytest.mark.parametrize(
    "names",
    [NAMES, ["it's $HOME", "a,b", "1", "x=y; `z`"], ["-a", "\x1b[2J", "same", "same"]],
    ids=["plain", "special to a shell", "unfit for an option"],
)
def test_the_printed_conf_gives_detect_the_promised_figures(exported, run, tmp_path, capsys, names):
    model = exported(DEMO, "--names", demo_names(tmp_path, names))
    words = ("--model", model, "--data", SAMPLES, "--by-order")
    got = run(*words, "--json")
    single, by_class = (shlex.split(line) for line in run(*words).splitlines() if line.startswith("  --conf"))
    assert single == ["--conf", str(got["best_conf"])]
    assert by_class == ["--conf", got["best_conf_by_class"]]

    for flags, prefix in (([], ""), (by_class, "best_")):
        assert main(["detect", str(SAMPLES.with_name("images")), "--model", str(model), *flags]) == 0
        records = map(json.loads, capsys.readouterr().out.splitlines())
        counts = Counter(one["class_id"] for record in records for one in record["detections"])
        for class_id, one in enumerate(got["classes"]):
            assert counts[class_id] * one[prefix + "precision"] == pytest.approx(one["labels"] * one[prefix + "recall"])

    again = run(*words, *by_class, "--json")
    for one, before in zip(again["classes"], got["classes"], strict=True):
        assert (one["detect_conf"], one["f1"]) == (before["best_conf"], before["best_f1"])
    assert (again["comparable"], got["detect_conf"], again["detect_conf"]) == (False, 0.25, None)
    assert again["f1"] > got["best_f1"] > got["f1"]


def demo_names(folder, names):
    """A file of names. Its own name tells the exported models apart."""
    file = folder / f"{len(''.join(names))}.json"
    file.write_text(json.dumps(names))
    return file


def test_a_conf_for_one_class_leaves_the_others_as_they_were(demo, run, tmp_path):
    words = ("--model", demo, "--data", yolo_dataset(tmp_path, 8), "--json")
    *plain, _ = run(*words)["classes"]
    got = run(*words, "--conf", "star=1")
    *others, star = got["classes"]
    assert (others, star["recall"], star["best_conf"], got["comparable"]) == (plain, 0, None, False)
    assert "Did you mean 'star'" in run(*words, "--conf", "stra=0.5", status=2)


def test_a_model_exported_with_a_lower_conf_is_still_measured_at_the_published_one(exported, run, tmp_path):
    got = run("--model", exported(DEMO, "--conf", 0.0001), "--data", yolo_dataset(tmp_path, 1), "--json")
    assert (got["conf"], got["detect_conf"]) == (0.001, 0.001)


def test_min_map_fails_a_job_and_still_prints_the_figures(demo, run, tmp_path, capsys):
    words = ("--model", demo, "--data", yolo_dataset(tmp_path), "--json")
    got = run(*words)
    assert run(*words, "--min-map", got["map50_95"]) == got
    assert run(*words, "--min-map", got["map50_95"] + 1e-4, "-q", status=1) == got
    assert "below --min-map" in run.err
    for wrong in ("45", "nan", "high"):
        with pytest.raises(SystemExit):
            run(*words, "--min-map", wrong)
        assert "from 0 to 1" in capsys.readouterr().err


@pytest.mark.parametrize("columns", ["30", "200"])
def test_tables_fit_80_columns_with_every_figure_whole(demo, run, tmp_path, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    monkeypatch.chdir(tmp_path)
    models = [Path(f"{'a long name ' * 8}{number}.onnx") for number in (1, 2)]
    for model in models:
        model.symlink_to(demo)
    dataset = yolo_dataset(tmp_path, 8, names=["x" * 100, "交通信号灯" * 3, "twenty letters in it", "a"])
    words = ("--model", *models, "--data", dataset, "--by-order", "--conf", 0.3)
    lines = run(*words).splitlines()
    assert max(cell_len(line) for line in lines if not line.startswith("  --conf")) <= 80
    for one in run(*words, "--json")["classes"]:
        figures = [str(one["labels"]), f"{one['map50_95']:.4f}", f"{one['map50']:.4f}"]
        keys = ("precision", "recall", "best_conf", "best_precision", "best_recall", "best_f1")
        figures += [f"{one[key]:.3f}" for key in keys]
        assert figures in [line.split()[-9:] for line in lines]


def test_a_checkpoint_is_scored_in_one_step(demo, run, tmp_path):
    words = ("--data", yolo_dataset(tmp_path), "--json", "--device", "cpu")
    got = run("--model", DEMO, *words)
    expected = run("--model", demo, *words)
    assert (got["model"], got["comparable"]) == (str(DEMO), True)
    assert (got["map50_95"], got["f1"]) == pytest.approx((expected["map50_95"], expected["f1"]), abs=1e-3)


def test_tiles_find_more_objects_than_one_image_may_have(demo, run, tmp_path):
    words = ("--model", demo, "--data", crowd_dataset(tmp_path, 20), "--json")
    tiled = run(*words, "--tile", "--tile-overlap", 0.25, "--max-det", 100)
    assert (tiled["recall"], tiled["max_per_class"], tiled["truncated"]) == (1, None, [])
    assert tiled["map50"] > 0.95 > run(*words, "--max-det", 100)["map50"]
    assert "--tile" in run(*words, "--tile-overlap", 0.25, status=2)


def test_thresholds_are_those_of_the_model_s_classes(exported, tmp_path):
    """The dataset lists them in another order, and spells them differently."""
    dataset = yolo_dataset(tmp_path, 24, names={9: "Star", 0: "CIRCLE", 1: "Square", 2: "Triangle"})
    for file in (tmp_path / "labels").iterdir():
        rows = file.read_text().splitlines()
        file.write_text("\n".join("9" + row[1:] if row[0] == "3" else row for row in rows))
    (evaluation,) = evaluate_models(exported(DEMO), dataset, EvalOptions(conf={"star": 0.9}))
    star = evaluation.main_score.classes[-1]
    assert (star.name, star.detect_conf) == ("Star", 0.9)
    assert {name for name, _ in evaluation.best_conf.by_class} <= set(NAMES)
    assert min(star.best.conf, evaluation.best_conf.default) >= 0.9
