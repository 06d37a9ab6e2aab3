"""Evaluations as tables for people and as JSON for programs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from pipeline.evaluation.evaluate import CONF, MAX_DET, Evaluation
from pipeline.text import printable

FORMAT = 1


def as_json(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """Every model under "models". The first one's fields are also at the top, where a single model's are expected."""
    models = [
        {
            "model": str(run.model),
            **asdict(run.scores["boxes"]),
            **{kind: asdict(score) for kind, score in run.scores.items() if kind != "boxes"},
            **asdict(run.thresholds),
            "comparable": run.comparable,
            "commands": run.commands,
            "backend": run.backend,
            "images": len(run.seen),
            "failed": [asdict(failure) for failure in run.failures],
        }
        for run in evaluations
    ]
    return {"format": FORMAT, **models[0], "models": models}


def print_tables(evaluations: Sequence[Evaluation]) -> None:
    rows = [(run, kind, score) for run in evaluations for kind, score in run.scores.items()]
    titles = [printable(str(run.model)) + ("" if run.comparable else " *") for run, _, _ in rows]

    by_class = _table(["class"], ["labels", *(f"{t}\n{kind}" for t, (_, kind, _) in zip(titles, rows, strict=True))])
    by_class.title = "mAP50-95 (mAP50) by class"
    for cells in zip(*(score.classes for _, _, score in rows), strict=True):
        figures = (f"{_figure(cell.map50_95)} ({_figure(cell.map50)})" for cell in cells)
        by_class.add_row(printable(cells[0].name), str(cells[0].labels), *figures)

    summary = _table(["model", ""], ["images", "conf", "mAP50-95", "mAP50", "mAP75", "small", "medium", "large"])
    for title, (run, kind, s) in zip(titles, rows, strict=True):
        figures = (_figure(value) for value in (s.map50_95, s.map50, s.map75, s.small, s.medium, s.large))
        summary.add_row(title, kind, str(len(run.seen)), f"{run.thresholds.conf:g}", *figures)

    # Names are never read as markup, and a narrow terminal wraps lines rather than losing digits.
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)
    console.print(by_class, summary)
    for run in evaluations:
        if not run.comparable:
            console.print("*", "\n".join(map(printable, caveat(run).split("\n"))))


def caveat(run: Evaluation) -> str:
    """Why a figure is not comparable with published ones, and how to get one that is."""
    text = (
        f"{run.model} was measured at conf {run.thresholds.conf:g} with at most {run.thresholds.max_det} detections, "
        f"which lowers mAP: published figures use {CONF} and {MAX_DET}."
    )
    if not run.commands:
        return f"{text} For the comparable figure, leave out --conf and --max-det, and use a model that allows those."
    intro = "The engine has them baked in. For the comparable figure (add any other options that you made it with):"
    return "\n  ".join([f"{text}\n{intro}", *run.commands])


def _table(left: Sequence[str], right: Sequence[str]) -> Table:
    table = Table(*left, box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False, collapse_padding=True)
    for header in right:
        table.add_column(header, justify="right")
    return table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
