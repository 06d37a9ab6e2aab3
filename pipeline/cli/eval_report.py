"""What `eval` prints: tables for people, JSON for programs, and warnings."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from pipeline.errors import command
from pipeline.evaluation import Evaluation
from pipeline.evaluation.limits import PUBLISHED_CONF, rebuilt_engine
from pipeline.evaluation.score import Score
from pipeline.models.files import is_engine
from pipeline.results import Result
from pipeline.text import counted, printable

log = logging.getLogger("pipeline")

FORMAT = 1
_FAILURES_SHOWN = 10
# The fields of a `Score`, and their headings.
_FIGURES = {
    "map50_95": "mAP50-95",
    "map50": "mAP50",
    "map75": "mAP75",
    "small": "small",
    "medium": "medium",
    "large": "large",
}


class _Row(NamedTuple):
    """One kind of figure of one model."""

    title: str
    kind: str
    evaluation: Evaluation
    score: Score


def show_progress(results: Iterable[Result], total: int) -> Iterable[Result]:
    """Pass results on, with a progress bar if stderr is a terminal."""
    console = Console(stderr=True)
    return track(results, "images", total=total, console=console, transient=True, disable=not console.is_terminal)


@dataclass(frozen=True)
class Report:
    """The evaluations of one command."""

    evaluations: Sequence[Evaluation]
    dataset_flags: Sequence[str]  # that score the same labels again

    def as_json(self) -> dict[str, Any]:
        """Every model under "models". The first one's fields are also at the top, for programs that expect one."""
        models = [self._model_fields(evaluation) for evaluation in self.evaluations]
        return {"format": FORMAT, **models[0], "models": models}

    def print_tables(self) -> None:
        """Print the figures by class, the figures by model, and a note on those that are not comparable."""
        rows = []
        for evaluation in self.evaluations:
            title = printable(str(evaluation.model))
            if not evaluation.comparable:
                title += " *"
            rows += [_Row(title, kind, evaluation, score) for kind, score in evaluation.scores.items()]

        # Names are never read as markup, and a narrow terminal wraps lines rather than losing digits.
        console = Console(markup=False, emoji=False, highlight=False, width=10_000)
        console.print(_class_table(rows), _summary_table(rows))
        for evaluation in self.evaluations:
            if not evaluation.comparable:
                console.print("*", self._caveat(evaluation))

    def warn_of_thresholds(self) -> None:
        """Log the note that `print_tables` prints."""
        for evaluation in self.evaluations:
            if not evaluation.comparable:
                log.warning("warning: %s", self._caveat(evaluation))

    def warn_of_losses(self) -> None:
        """Log the images that were left out, and those that a limit cut short."""
        for evaluation in self.evaluations:
            failures = evaluation.failures
            for failure in failures[:_FAILURES_SHOWN]:
                log.warning("%s", printable(f"{failure.source}: {failure.error}"))
            if failures:
                total = len(failures) + len(evaluation.predictions)
                log.warning("%d of %s failed and are left out", len(failures), counted(total, "image"))
            if evaluation.truncated:
                log.warning("%s", printable(_truncation_warning(evaluation)))

    def _model_fields(self, evaluation: Evaluation) -> dict[str, Any]:
        by_kind = {str(kind): _score_fields(score) for kind, score in evaluation.scores.items()}
        boxes = by_kind.pop("boxes")
        return {
            "model": str(evaluation.model),
            **boxes,
            **by_kind,
            **asdict(evaluation.thresholds),
            "comparable": evaluation.comparable,
            "commands": self._commands(evaluation),
            "backend": evaluation.backend,
            "images": len(evaluation.predictions),
            "failed": [{"source": failure.source, "error": failure.error} for failure in evaluation.failures],
            "truncated": [str(path) for path in evaluation.truncated],
        }

    def _commands(self, evaluation: Evaluation) -> list[str]:
        """The commands that lead from a baked engine to the comparable figure."""
        if not evaluation.commands:
            return []
        again = command("eval", "--model", rebuilt_engine(evaluation.model), *self.dataset_flags)
        return [*evaluation.commands, again]

    def _caveat(self, evaluation: Evaluation) -> str:
        """Why a figure is not comparable with published ones, and how to get one that is."""
        thresholds = evaluation.thresholds
        cause = (
            f"{evaluation.model} was measured at conf {thresholds.conf:g} with at most {thresholds.max_det} "
            f"detections, which lowers mAP: comparable figures need {PUBLISHED_CONF} and "
            f"{evaluation.comparable_max_det}."
        )
        if evaluation.commands:
            fix = (
                "The engine has them baked in. For the comparable figure (add any other options that you made it with):"
            )
            lines = [cause, fix, *(f"  {line}" for line in self._commands(evaluation))]
        else:
            fix = "For the comparable figure, leave out --conf and --max-det, and use a model that allows those."
            lines = [f"{cause} {fix}"]
        return "\n".join(map(printable, lines))


def _truncation_warning(evaluation: Evaluation) -> str:
    cause = (
        f"warning: the figures of {evaluation.model} are too low: its limit on detections left "
        f"{counted(len(evaluation.truncated), 'image')}, such as {evaluation.truncated[0]}, with fewer than the "
        "objects that are labelled."
    )
    if evaluation.commands:
        return f"{cause} Score its ONNX file, or build the engine for the comparable figure."
    if is_engine(evaluation.model):
        return f"{cause} Score its ONNX file, or cut such images into smaller ones."
    return f"{cause} Cut such images into smaller ones."


def _score_fields(score: Score) -> dict[str, Any]:
    fields = {name: getattr(score, name) for name in _FIGURES}
    fields["max_per_class"] = score.max_per_class
    fields["classes"] = [
        {"name": one.name, "labels": one.labels, "map50_95": one.map50_95, "map50": one.map50} for one in score.classes
    ]
    return fields


def _class_table(rows: Sequence[_Row]) -> Table:
    table = _table(["class"], ["labels", *(f"{row.title}\n{row.kind}" for row in rows)])
    table.title = "mAP50-95 (mAP50) by class"
    for cells in zip(*(row.score.classes for row in rows), strict=True):
        figures = [f"{_figure(cell.map50_95)} ({_figure(cell.map50)})" for cell in cells]
        table.add_row(printable(cells[0].name), str(cells[0].labels), *figures)
    return table


def _summary_table(rows: Sequence[_Row]) -> Table:
    table = _table(["model", ""], ["images", "conf", *_FIGURES.values()])
    for row in rows:
        images = str(len(row.evaluation.predictions))
        conf = f"{row.evaluation.thresholds.conf:g}"
        figures = [_figure(getattr(row.score, name)) for name in _FIGURES]
        table.add_row(row.title, row.kind, images, conf, *figures)
    return table


def _table(left_aligned: Sequence[str], right_aligned: Sequence[str]) -> Table:
    table = Table(*left_aligned, box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False, collapse_padding=True)
    for heading in right_aligned:
        table.add_column(heading, justify="right")
    return table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
