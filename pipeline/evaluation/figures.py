"""Figures as text, the same in the terminal and in the report."""

from typing import NamedTuple

from pipeline.errors import quote
from pipeline.evaluation.operating import OperatingPoint
from pipeline.evaluation.result import Evaluation
from pipeline.evaluation.score import ClassScore, Score

CLASS_HEADINGS = ("labels", "mAP50-95", "mAP50", "P", "R", "best conf", "P", "R", "F1")
_CHANGES_SHOWN = 10
_LEAST_CHANGE = 0.00005  # that shows in four decimals


class Change(NamedTuple):
    """One class's mAP50-95 under two models."""

    name: str
    labels: int
    before: float
    after: float

    @property
    def amount(self) -> float:
        return self.after - self.before


class Advice(NamedTuple):
    """A threshold to use, and what it gives."""

    purpose: str
    figures: str
    flag: str  # to paste into a command, also when a Python program wrote the report


def figure(value: float | None, decimals: int = 3) -> str:
    """A figure, or a dash where there is none."""
    return "-" if value is None else f"{value:.{decimals}f}"


def class_figures(one: ClassScore) -> list[str]:
    """A class's cells under `CLASS_HEADINGS`."""
    return _cells(one.labels, one.map50_95, one.map50, one.in_use, one.best)


def mean_figures(score: Score) -> list[str]:
    """The same for all classes together, with the best single threshold."""
    labels = sum(one.labels for one in score.classes)
    return _cells(labels, score.map50_95, score.map50, score.in_use, score.best)


def conf_in_words(point: OperatingPoint | None) -> str:
    """Such as "at conf 0.25"."""
    if point is None or point.conf is None:
        return "at each class's conf"
    return f"at conf {point.conf:g}"


def limits_in_words(evaluation: Evaluation) -> str:
    """Such as "at conf 0.25 with at most 300 detections"."""
    thresholds = evaluation.thresholds
    conf = f"{thresholds.conf:g}"
    if evaluation.highest_conf != thresholds.conf:
        conf += f" to {evaluation.highest_conf:g}"
    return f"at conf {conf} with at most {thresholds.max_det} detections"


def conf_advice(evaluation: Evaluation) -> list[Advice]:
    """The best single threshold, then one for each class if they differ. Empty if no label was ever found."""
    score = evaluation.main_score
    conf = evaluation.best_conf
    if conf is None or score.best is None or score.best_by_class is None:
        return []
    advice = [_advice("For the best F1", score.best, conf.default)]
    if conf.by_class:
        advice.append(_advice("Or, with a value for each class", score.best_by_class, conf))
    return advice


def _advice(purpose: str, point: OperatingPoint, conf: object) -> Advice:
    figures = f"P {figure(point.precision)}, R {figure(point.recall)}, F1 {figure(point.f1)}"
    return Advice(purpose, figures, f"--conf {quote(conf)}")


def largest_changes(first: Score, second: Score) -> list[Change]:
    """The classes whose mAP50-95 differs most between two models, largest first."""
    changes = []
    for before, after in zip(first.classes, second.classes, strict=True):
        if before.map50_95 is not None and after.map50_95 is not None:
            changes.append(Change(before.name, before.labels, before.map50_95, after.map50_95))
    changes.sort(key=lambda change: -abs(change.amount))
    return [change for change in changes[:_CHANGES_SHOWN] if abs(change.amount) >= _LEAST_CHANGE]


def _cells(
    labels: int, map50_95: float | None, map50: float | None, in_use: OperatingPoint | None, best: OperatingPoint | None
) -> list[str]:
    cells = [str(labels), figure(map50_95, 4), figure(map50, 4)]
    cells += map(figure, (in_use.precision, in_use.recall) if in_use else [None] * 2)
    cells += map(figure, (best.conf, best.precision, best.recall, best.f1) if best else [None] * 4)
    return cells
