"""`eval`'s tables. They fit 80 columns: a long name gets a line of its own, and no number is ever broken."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, chop_cells, set_cell_size

from pipeline.evaluation.figures import (
    CLASS_HEADINGS,
    class_figures,
    conf_advice,
    conf_in_words,
    figure,
    largest_changes,
    mean_figures,
)
from pipeline.evaluation.result import Evaluation, short_names
from pipeline.text import counted, printable

WIDTH = 80
# The fields of a `Score`, and their headings.
FIGURES = {
    "map50_95": "mAP50-95",
    "map50": "mAP50",
    "map75": "mAP75",
    "small": "small",
    "medium": "medium",
    "large": "large",
}


def print_tables(evaluations: list[Evaluation]) -> None:
    """Print each model's classes and best thresholds, where the models differ, and a row for each model."""
    names = short_names(evaluations)
    for evaluation in evaluations:
        _print_classes(evaluation)
        _print_best_confs(evaluation)
    for name, evaluation in zip(names[1:], evaluations[1:], strict=True):
        changes = largest_changes(evaluations[0].main_score, evaluation.main_score)
        if changes:
            print_wrapped(f"The largest changes in mAP50-95 from {names[0]} to {name}")
            rows = [
                [one.name, str(one.labels), figure(one.before, 4), figure(one.after, 4), f"{one.amount:+.4f}"]
                for one in changes
            ]
            _print_table(["class", "labels", "from", "to", "change"], rows)

    rows = []
    for name, evaluation in zip(names, evaluations, strict=True):
        title = name if evaluation.comparable else f"{name} *"
        for kind, score in evaluation.scores.items():
            rows.append([title, kind, *(figure(getattr(score, field), 4) for field in FIGURES)])
    _print_table(["model", "", *FIGURES.values()], rows)


def print_wrapped(text: str) -> None:
    """Print a paragraph. Paths, flags and numbers stay whole."""
    print(textwrap.fill(printable(text), WIDTH, break_long_words=False, break_on_hyphens=False))


def _print_classes(evaluation: Evaluation) -> None:
    for kind, score in evaluation.scores.items():
        print_wrapped(f"{evaluation.model}: {kind} in {counted(len(evaluation.predictions), 'image')}")
        print_wrapped(f"Precision (P) and recall (R) {conf_in_words(score.in_use)}, then at the conf with the best F1")
        rows = [[one.name, *class_figures(one)] for one in score.classes]
        _print_table(["class", *CLASS_HEADINGS], rows, total=["all", *mean_figures(score)])


def _print_best_confs(evaluation: Evaluation) -> None:
    choices = conf_advice(evaluation)
    if not choices:
        print("The model finds none of the labelled objects, so there is no best --conf.")
    for advice in choices:
        print(f"{advice.purpose} ({advice.figures}), give detect:")
        print(f"  {advice.flag}")  # on one line, however long, so that it can be pasted
    print()


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] = ()) -> None:
    """The first column has names, and gets the room that the figures leave."""
    table = [list(headings), *([printable(name), *figures] for name, *figures in rows)]
    if total:
        table.append(list(total))
    longest_name, *widths = (max(map(cell_len, column)) for column in zip(*table, strict=True))
    gap = 2 if longest_name + sum(widths) + 2 * len(widths) <= WIDTH else 1
    figures_width = sum(widths) + gap * len(widths)
    name_width = min(longest_name, WIDTH - figures_width)

    rule = "-" * (name_width + figures_width)
    for row in table:
        name, *figures = row
        if row is table[1] or (total and row is table[-1]):
            print(rule)
        if cell_len(name) > name_width:  # it gets lines of its own
            print(*chop_cells(name, WIDTH), sep="\n")
            name = ""
        cells = [text.rjust(gap + width) for text, width in zip(figures, widths, strict=True)]
        print(set_cell_size(name, name_width), *cells, sep="")
    print()
