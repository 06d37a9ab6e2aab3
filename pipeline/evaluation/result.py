"""What is known of one model once it has run on a dataset."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.classes import ClassConf
from pipeline.evaluation import limits
from pipeline.evaluation.dataset import Dataset
from pipeline.evaluation.metrics import Kind
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.score import Score
from pipeline.results import Failure
from pipeline.spec import Thresholds
from pipeline.text import printable


@dataclass(frozen=True)
class Evaluation:
    """One model's figures, and what they were measured on."""

    model: Path  # as the caller named it
    backend: str
    thresholds: Thresholds  # its `conf` is the lowest of any class
    highest_conf: float  # of any scored class
    dataset: Dataset = field(repr=False)
    scores: dict[Kind, Score]  # of "boxes", and of "rotated", "masks" or "keypoints"
    predictions: list[Prediction] = field(repr=False)  # of the scored images, in the order of their ids
    failures: list[Failure]  # the images that are left out
    truncated: list[Path]  # scored images that a default limit left fewer detections than they have objects
    comparable_max_det: int  # the least `max_det` at which the figures compare with published ones
    commands: list[str]  # that build an engine for comparable figures, if baked thresholds prevent those

    @property
    def comparable(self) -> bool:
        """Whether the thresholds are as generous as those of published figures."""
        return limits.is_comparable(self.highest_conf, self.thresholds.max_det, self.comparable_max_det)

    @property
    def main_kind(self) -> Kind:
        """The kind by which thresholds are chosen and mistakes are counted: the model's own boxes."""
        return "rotated" if "rotated" in self.scores else "boxes"

    @property
    def main_score(self) -> Score:
        """The figures of `main_kind`."""
        return self.scores[self.main_kind]

    @property
    def best_conf(self) -> ClassConf | None:
        """Each class's threshold with the best F1, as a `conf` for a detector. None if no label was ever found.

        A class that has none of its own gets the best single threshold.
        """
        overall = self.main_score.best
        if overall is None:
            return None
        prediction = self.predictions[0]
        class_of = {category: class_id for class_id, category in prediction.category_of.items()}
        spellings = _spellings(prediction.found.names)
        by_class = []
        for one in self.main_score.classes:
            if one.best and one.best.conf is not None and one.best.conf != overall.conf:
                by_class.append((spellings[class_of[one.category]], one.best.conf))
        return ClassConf(overall.conf, tuple(by_class))


def short_names(evaluations: list[Evaluation]) -> list[str]:
    """What to call each model where there is little room: its file's name, unless another has that too."""
    names = [evaluation.model.name for evaluation in evaluations]
    if len(set(names)) == len(names):
        return names
    return [str(evaluation.model) for evaluation in evaluations]


def _spellings(names: tuple[str, ...]) -> list[str]:
    """How to write each class in a `conf`: by name, or by number where the name would not be read back."""
    uses = Counter(names)
    spellings = []
    for class_id, name in enumerate(names):
        spelling = name
        if uses[name] > 1 or "," in name or name != printable(name).strip():
            spelling = str(class_id)
            while spelling in uses:  # a name wins over a number
                spelling = "0" + spelling
        spellings.append(spelling)
    return spellings
