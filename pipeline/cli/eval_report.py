"""What `eval` prints: tables for people, JSON for programs, and warnings."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.cli import eval_tables
from pipeline.cli.bars import stage_bars
from pipeline.errors import command
from pipeline.evaluation import Evaluation
from pipeline.evaluation.figures import limits_in_words
from pipeline.evaluation.limits import PUBLISHED_CONF, rebuilt_engine
from pipeline.evaluation.operating import OperatingPoint
from pipeline.evaluation.score import ClassScore, Score
from pipeline.models.files import is_engine
from pipeline.results import Result
from pipeline.text import counted, printable

log = logging.getLogger("pipeline")

FORMAT = 1
_FAILURES_SHOWN = 10


def show_progress(results: Iterable[Result], total: int) -> Iterator[Result]:
    """Pass results on, with a progress bar if somebody is watching."""
    with stage_bars() as show:
        for done, result in enumerate(results, 1):
            if done % (total // 500 + 1) == 0 or done == total:
                show("images", done, total)
            yield result


@dataclass(frozen=True)
class EvalReport:
    """The evaluations of one command."""

    evaluations: list[Evaluation]
    dataset_flags: Sequence[str]  # that score the same labels again

    def as_json(self) -> dict[str, Any]:
        """Every model under "models". The first one's fields are also at the top, for programs that expect one."""
        models = [self._model_fields(evaluation) for evaluation in self.evaluations]
        return {"format": FORMAT, **models[0], "models": models}

    def print_tables(self) -> None:
        """Print the tables, and a note on the figures that do not compare with published ones."""
        eval_tables.print_tables(self.evaluations)
        for evaluation in self.evaluations:
            if not evaluation.comparable:
                eval_tables.print_wrapped(f"* {_caveat(evaluation)}")
                for line in self._commands(evaluation):
                    print(f"  {printable(line)}")

    def warn_of_thresholds(self) -> None:
        """Log the note that `print_tables` prints."""
        for evaluation in self.evaluations:
            if not evaluation.comparable:
                lines = [_caveat(evaluation), *self._commands(evaluation)]
                log.warning("warning: %s", "\n  ".join(map(printable, lines)))

    def check_min_map(self, least: float) -> bool:
        """Log each mAP50-95 that is below `least`. Returns whether there is none."""
        passed = True
        for evaluation in self.evaluations:
            for kind, score in evaluation.scores.items():
                if score.map50_95 is not None and score.map50_95 < least:
                    passed = False
                    message = "failed: %s has an mAP50-95 of %.6f (%s), which is below --min-map %g"
                    log.error(message, printable(str(evaluation.model)), score.map50_95, kind, least)
        return passed

    def warn_of_losses(self) -> None:
        """Log the images that were left out, and those that a limit cut short."""
        for evaluation in self.evaluations:
            failures = evaluation.failures
            for failure in failures[:_FAILURES_SHOWN]:
                log.warning("%s", printable(f"{failure.source}: {failure.error}"))
            if failures:
                total = len(failures) + len(evaluation.predictions)
                log.warning(
                    "%d of %s could not be used, and are left out of the figures",
                    len(failures),
                    counted(total, "image"),
                )
            if evaluation.truncated:
                log.warning("%s", printable(_truncation_warning(evaluation)))

    def _model_fields(self, evaluation: Evaluation) -> dict[str, Any]:
        by_kind = {str(kind): _score_fields(score) for kind, score in evaluation.scores.items()}
        boxes = by_kind.pop("boxes")
        best_conf = evaluation.best_conf
        return {
            "model": str(evaluation.model),
            **boxes,
            **by_kind,
            "best_conf_by_class": str(best_conf) if best_conf else None,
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


def _caveat(evaluation: Evaluation) -> str:
    """Why a figure does not compare with published ones, and how to get one that does."""
    cause = (
        f"{evaluation.model} was measured {limits_in_words(evaluation)}, which lowers mAP. "
        f"Published figures use conf {PUBLISHED_CONF} and {evaluation.comparable_max_det} detections."
    )
    if evaluation.commands:
        return (
            f"{cause} This engine's thresholds were fixed when it was exported. To compare with published figures, "
            "make another one (add any other options that you used):"
        )
    return f"{cause} To compare with them, leave out --conf and --max-det, and score the checkpoint or its ONNX file."


def _truncation_warning(evaluation: Evaluation) -> str:
    cause = (
        f"warning: the figures of {evaluation.model} are too low: in {counted(len(evaluation.truncated), 'image')}, "
        f"such as {evaluation.truncated[0]}, more objects are labelled than the model can report."
    )
    if evaluation.commands:
        return f"{cause} Score its ONNX file, or build an engine with a higher --max-det."
    if is_engine(evaluation.model):
        return f"{cause} Score its ONNX file, or add --tile."
    return f"{cause} Add --tile, or use smaller tiles."


def _score_fields(score: Score) -> dict[str, Any]:
    fields = {name: getattr(score, name) for name in eval_tables.FIGURES}
    fields.update(_threshold_fields(score))
    fields["max_per_class"] = score.max_per_class
    fields["classes"] = [
        {"name": one.name, "labels": one.labels, "map50_95": one.map50_95, "map50": one.map50, **_threshold_fields(one)}
        for one in score.classes
    ]
    return fields


def _threshold_fields(score: Score | ClassScore) -> dict[str, float | None]:
    """The figures at the threshold that `detect` would use, and at the best one."""
    nothing = dict.fromkeys(OperatingPoint._fields)
    in_use = score.in_use._asdict() if score.in_use else dict(nothing)
    best = score.best._asdict() if score.best else nothing
    return {"detect_conf": in_use.pop("conf"), **in_use, **{f"best_{name}": value for name, value in best.items()}}
