"""The report's sections, and its file."""

from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import numpy as np

from pipeline.evaluation.figures import (
    CLASS_HEADINGS,
    class_figures,
    conf_advice,
    conf_in_words,
    figure,
    largest_changes,
    limits_in_words,
)
from pipeline.evaluation.mistakes import Mistakes, compare
from pipeline.evaluation.report import charts
from pipeline.evaluation.report.markup import note, shortened, table, tag
from pipeline.evaluation.report.pictures import Pictures
from pipeline.evaluation.result import Evaluation, short_names
from pipeline.files import write_atomic
from pipeline.ownership import record_written
from pipeline.text import counted

# These bound the file's size, whatever the dataset's.
_WORST_PICTURES = 24  # for each model
_DIFFERING_PICTURES = 8  # for each model after the first
_CLASS_CURVES = 20
_CLASS_ROWS = 2000
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(path: Path, evaluations: list[Evaluation]) -> None:
    """Write the report on models that were scored on one dataset. An earlier file stays until this one is whole."""
    text = "<!DOCTYPE html>\n" + tostring(_Page(evaluations).html(), encoding="unicode", method="html")
    write_atomic(path, text.encode(errors="backslashreplace"))  # a file's name need not be Unicode
    record_written(path)


class _Page:
    def __init__(self, evaluations: list[Evaluation]) -> None:
        self._evaluations = evaluations
        self._names = short_names(evaluations)
        self._mistakes = [Mistakes(evaluation) for evaluation in evaluations]
        self._pictures = Pictures()

    def html(self) -> Element:
        sections = {"Summary": list(map(self._summary, self._evaluations))}
        if len(self._evaluations) > 1:
            sections["Where the models differ"] = self._differences()
        sections["Precision and recall"] = self._curves()
        sections["Confusion matrix"] = self._for_each_model([_confusion(one) for one in self._mistakes])
        sections["Worst pictures"] = self._for_each_model([self._worst_pictures(one) for one in self._mistakes])
        sections["Classes"] = self._for_each_model([_classes(evaluation) for evaluation in self._evaluations])

        dataset = self._evaluations[0].dataset
        classes = self._evaluations[0].main_score.classes
        labels = sum(one.labels for one in classes)
        sizes = [counted(len(dataset.samples), "image"), counted(labels, "label"), counted(len(classes), "class")]
        main = tag("main", tag("h1", "Evaluation"), note(" · ".join([str(dataset.path), *sizes])))
        links = []
        for title, parts in sections.items():
            anchor = title.lower().replace(" ", "-")
            links.append(tag("a", title, href=f"#{anchor}"))
            main.append(tag("section", tag("h2", title), *parts, id=anchor))
        switches = [
            tag("label", tag("input", type="checkbox", id=f"show-{name}", checked=""), tag("i", class_=name), name)
            for name in ("hit", "false", "missed")
        ]
        switches.append(tag("label", tag("input", type="checkbox", id="show-names", checked=""), "names"))
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"Evaluation of {', '.join(self._names)}"),
            tag("style", resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")),
        )
        navigation = tag("nav", *links, tag("span", *switches, class_="switches"))
        return tag("html", head, tag("body", navigation, main, self._pictures.stored), lang="en")

    def _for_each_model(self, contents: list[list[Element]]) -> list[Element]:
        if len(contents) == 1:
            return contents[0]
        return [tag("div", tag("h3", name), *parts) for name, parts in zip(self._names, contents, strict=True)]

    def _summary(self, evaluation: Evaluation) -> Element:
        score = evaluation.main_score
        tiles = {}
        for kind, own in evaluation.scores.items():
            suffix = f", {kind}" if len(evaluation.scores) > 1 else ""
            tiles[f"mAP50-95{suffix}"] = own.map50_95
            tiles[f"mAP50{suffix}"] = own.map50
        if score.in_use:
            at = conf_in_words(score.in_use)
            tiles[f"precision {at}"] = score.in_use.precision
            tiles[f"recall {at}"] = score.in_use.recall
            tiles[f"F1 {at}"] = score.in_use.f1
        figures = [tag("div", tag("b", figure(value)), name) for name, value in tiles.items()]
        card = tag("div", tag("h3", str(evaluation.model)), note(evaluation.backend), class_="card summary")
        card.append(tag("div", *figures, class_="tiles"))

        for advice in conf_advice(evaluation):
            card.append(tag("p", tag("b", advice.purpose), f" ({advice.figures})", tag("code", advice.flag)))
        card.extend(tag("p", warning, class_="warning") for warning in _warnings(evaluation))
        return card

    def _differences(self) -> list[Element]:
        parts = []
        first = self._mistakes[0]
        first_name = self._names[0]
        for name, second in zip(self._names[1:], self._mistakes[1:], strict=True):
            difference = compare(first, second)
            parts.append(tag("h3", f"{name} against {first_name}"))
            parts.append(
                note(
                    f"{name} misses {counted(difference.lost, 'object')} that {first_name} finds, and finds "
                    f"{difference.gained:,} that it misses. It has {counted(len(second.false.row), 'false detection')} "
                    f"against {len(first.false.row):,}. They differ on {counted(len(difference.images), 'picture')}."
                )
            )
            rows = []
            for change in largest_changes(first.evaluation.main_score, second.evaluation.main_score):
                amount = tag("span", f"{change.amount:+.4f}", class_="better" if change.amount > 0 else "worse")
                figures: list[Element | str] = [figure(change.before, 4), figure(change.after, 4), amount]
                rows.append([shortened(change.name), f"{change.labels:,}", *figures])
            if rows:
                parts.append(table(["largest changes in mAP50-95", "labels", first_name, name, "change"], rows))
            pairs = tag("div", class_="pairs")
            for first_image, second_image in difference.images[:_DIFFERING_PICTURES]:
                file = first.evaluation.predictions[first_image].sample.path.name
                pairs.append(self._pictures.card(first, first_image, f"{first_name}: {file}", (second, second_image)))
                pairs.append(self._pictures.card(second, second_image, f"{name}: {file}", (first, first_image)))
            if difference.images:
                parts += [note("The pictures that differ most. The boxes that both models have are faint."), pairs]
        return parts

    def _curves(self) -> list[Element]:
        scores = [evaluation.main_score for evaluation in self._evaluations]
        means = []
        sweeps = []
        for name, score in zip(self._names, scores, strict=True):
            curve = np.mean([one.curve for one in score.classes if one.curve is not None], axis=0)
            means.append(charts.precision_recall_line(f"{name}: mAP50 {figure(score.map50)}", curve, None))
            sweeps.append(charts.line_chart(f"{name}: by threshold", charts.threshold_lines(score), "conf", ""))
        overall = charts.line_chart("Mean over all classes", means, "recall", "precision")

        classes = scores[0].classes
        labelled = [column for column, one in enumerate(classes) if one.labels]
        # The objects that a class's average precision leaves wanting: a rare class with a low figure says little.
        labelled.sort(key=lambda column: -classes[column].labels * (1 - (classes[column].map50 or 0)))
        by_class = tag("div", class_="small-charts")
        for column in labelled[:_CLASS_CURVES]:
            lines = []
            for score in scores:
                one = score.classes[column]
                if one.curve is not None:
                    lines.append(charts.precision_recall_line(f"mAP50 {figure(one.map50)}", one.curve, one.in_use))
            title = f"{shortened(classes[column].name, 40)} ({classes[column].labels:,})"
            by_class.append(charts.line_chart(title, lines, "recall", "precision", small=True))
        which = "Each class"
        if len(labelled) > _CLASS_CURVES:
            which = f"The {_CLASS_CURVES} classes with the most to gain"
        return [
            note(
                "A detection is a hit if it has the label's class and an IoU of at least 0.5. The dot is the best F1. "
                "Figures are means over the classes, and a class without any detection has a precision of 0."
            ),
            tag("div", overall, *sweeps, class_="charts"),
            note(f"{which}, with the number of labels. The dot is the threshold that detect would use."),
            by_class,
        ]

    def _worst_pictures(self, mistakes: Mistakes) -> list[Element]:
        images = mistakes.worst_images()
        at = conf_in_words(mistakes.evaluation.main_score.in_use)
        if not len(images):
            return [note(f"No picture has a false or a missed box {at}.")]
        explanation = (
            f"{counted(len(mistakes.hits.row), 'hit')}, {len(mistakes.false.row):,} false and "
            f"{len(mistakes.missed.row):,} missed {at}. Mistakes are in {len(images):,} of "
            f"{counted(len(mistakes.evaluation.predictions), 'picture')}, and those with the most come first. "
            "A false box may be an object that nobody labelled. Click a picture to enlarge it."
        )
        cards = [self._pictures.card(mistakes, image) for image in images[:_WORST_PICTURES]]
        return [note(explanation), tag("div", *cards, class_="pictures")]


def _warnings(evaluation: Evaluation) -> list[str]:
    warnings = []
    if not evaluation.comparable:
        warnings.append(f"Measured {limits_in_words(evaluation)}, so mAP is lower than a published figure would be.")
    if evaluation.failures:
        warnings.append(f"Left out: {counted(len(evaluation.failures), 'image')} that could not be used.")
    if evaluation.truncated:
        warnings.append(f"The limit on detections was too low for {counted(len(evaluation.truncated), 'image')}.")
    return warnings


def _confusion(mistakes: Mistakes) -> list[Element]:
    names = [one.name for one in mistakes.evaluation.main_score.classes]
    return charts.confusion_matrix(mistakes.confusion(), names)


def _classes(evaluation: Evaluation) -> list[Element]:
    score = evaluation.main_score
    classes = sorted(score.classes, key=lambda one: one.map50_95 or 0)
    explanation = (
        f"The weakest come first. Precision (P) and recall (R) are {conf_in_words(score.in_use)}, and then at the "
        "threshold with the best F1. With few labels, that threshold is a rough guess."
    )
    if len(classes) > _CLASS_ROWS:
        explanation += f" These are {_CLASS_ROWS:,} of {len(classes):,} classes."
    rows = [[shortened(one.name), *class_figures(one)] for one in classes[:_CLASS_ROWS]]
    return [note(explanation), table(["class", *CLASS_HEADINGS], rows)]
