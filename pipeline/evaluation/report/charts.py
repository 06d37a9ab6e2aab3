"""Line charts, and the confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.evaluation.matching import RECALLS
from pipeline.evaluation.mistakes import BACKGROUND
from pipeline.evaluation.operating import OperatingPoint
from pipeline.evaluation.report.markup import note, points, shortened, table, tag
from pipeline.evaluation.score import Score

_COLOURS = 6  # that the style sheet has for lines
_LEFT = 38  # the margins around a chart's plot
_TOP = 8
_RIGHT = 12
_BOTTOM = 34
_MOST_POINTS = 250  # of one line
_MATRIX_CLASSES = 20
_CONFUSIONS_LISTED = 15
_OTHER = -2  # the classes that have no row in the matrix


class Curve(NamedTuple):
    """One curve. Both axes run from 0 to 1."""

    name: str
    x: np.ndarray
    y: np.ndarray
    dot: tuple[float, float] | None = None


def precision_recall_line(name: str, curve: np.ndarray, in_use: OperatingPoint | None) -> Curve:
    """A precision-recall curve, with a dot at the threshold that `detect` would use."""
    if in_use is None or in_use.recall == 0:
        return Curve(name, RECALLS, curve)
    return Curve(name, RECALLS, curve, (in_use.recall, in_use.precision))


def threshold_lines(score: Score) -> list[Curve]:
    """Precision, recall and F1 over the threshold, with a dot at the best F1."""
    sweep = score.sweep
    if sweep is None:
        return []
    best = score.best
    dot = None
    if best and best.conf is not None:
        dot = (best.conf, best.f1)
    return [
        Curve("precision", sweep.conf, sweep.precision),
        Curve("recall", sweep.conf, sweep.recall),
        Curve("F1", sweep.conf, sweep.f1, dot),
    ]


def line_chart(title: str, lines: Sequence[Curve], x_axis: str, y_axis: str, small: bool = False) -> Element:
    """A card with a chart and its legend."""
    width, height = (190, 130) if small else (460, 260)

    def place(x: np.ndarray | float, y: np.ndarray | float) -> np.ndarray:
        return np.column_stack([_LEFT + x * width, _TOP + (1 - y) * height])

    whole_height = _TOP + height + _BOTTOM
    chart = tag("svg", viewBox=f"0 0 {_LEFT + width + _RIGHT} {whole_height}", role="img", aria_label=title)
    for tick in np.linspace(0, 1, 3 if small else 6):
        ((x, y),) = place(tick, tick)
        chart.append(tag("line", x1=x, x2=x, y1=_TOP, y2=_TOP + height, class_="grid"))
        chart.append(tag("line", x1=_LEFT, x2=_LEFT + width, y1=y, y2=y, class_="grid"))
        chart.append(tag("text", f"{tick:.1f}", x=x, y=_TOP + height + 15))
        chart.append(tag("text", f"{tick:.1f}", x=_LEFT - 13, y=y + 4))
    chart.append(tag("text", x_axis, x=_LEFT + width / 2, y=whole_height - 4))
    chart.append(tag("text", y_axis, transform=f"translate(9 {_TOP + height / 2}) rotate(-90)"))

    legend = tag("p", class_="legend")
    for index, line in enumerate(lines):
        colour = f"colour{index % _COLOURS}"
        step = len(line.x) // _MOST_POINTS + 1
        chart.append(tag("polyline", points=points(place(line.x[::step], line.y[::step])), class_=colour))
        if line.dot:
            ((x, y),) = place(*line.dot)
            chart.append(tag("circle", cx=x, cy=y, r=4, class_=colour))
        legend.append(tag("span", tag("i", class_=colour), shortened(line.name)))
    return tag("figure", tag("h4", shortened(title)), chart, legend, class_="card chart")


def confusion_matrix(cells: Counter[tuple[int, int]], names: Sequence[str]) -> list[Element]:
    """The matrix, of the classes with the most mistakes if there are many, and then the most frequent confusions."""
    mistakes: Counter[int] = Counter()
    for (labelled, found), count in cells.items():
        if labelled != found:
            mistakes[labelled] += count
            mistakes[found] += count
    shown = sorted(sorted(range(len(names)), key=lambda column: -mistakes[column])[:_MATRIX_CLASSES])
    titles = {column: shortened(names[column], 24) for column in shown}
    explanation = "Each row is a labelled class, and shows what its objects were found as. "
    if len(shown) < len(names):
        titles[_OTHER] = f"({len(names) - len(shown):,} others)"
        explanation += f"These are the {len(shown)} classes with the most mistakes. "
    titles[BACKGROUND] = "(background)"
    explanation += (
        "The last column holds the missed objects, and the last row the detections where nothing is labelled."
    )

    confusions = [(pair, count) for pair, count in cells.most_common() if BACKGROUND not in pair and pair[0] != pair[1]]
    parts = [tag("div", _matrix(cells, titles), class_="card matrix")]
    if confusions:
        rows = [
            [f"{shortened(names[labelled], 40)} → {shortened(names[found], 40)}", f"{count:,}"]
            for (labelled, found), count in confusions[:_CONFUSIONS_LISTED]
        ]
        parts.append(table(["labelled → found as", "times"], rows))
    return [note(explanation), tag("div", *parts, class_="beside")]


def _matrix(cells: Counter[tuple[int, int]], titles: dict[int, str]) -> Element:
    """A cell's colour shows its share of its row."""
    merged: Counter[tuple[int, ...]] = Counter()
    for pair, count in cells.items():
        merged[tuple(column if column in titles else _OTHER for column in pair)] += count
    headings = [tag("th", tag("span", title)) for title in titles.values()]
    matrix = tag("table", tag("tr", tag("th", "labelled ↓  found →", class_="corner"), *headings))
    for labelled, title in titles.items():
        row = tag("tr", tag("th", title))
        total = sum(merged[labelled, found] for found in titles)
        for found in titles:
            count = merged[labelled, found]
            cell = tag("td")
            if count:
                kind = "right" if labelled == found else "wrong"
                if labelled == found == _OTHER:  # hits and confusions alike
                    kind = "mixed"
                hint = f"{title} found as {titles[found]}: {count / total:.0%} of the row"
                cell = tag("td", f"{count:,}", class_=kind, style=f"--share:{count / total:.2f}", title=hint)
            row.append(cell)
        matrix.append(row)
    return matrix
