"""Which of a dataset's categories are scored, and which class of a model stands for each."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.errors import PipelineError, option
from pipeline.evaluation.dataset import Dataset
from pipeline.text import counted

_WORD_BREAK = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")  # between letters only, so that "1-2" is not "12"
_NAMES_SHOWN = 6


def choose_categories(dataset: Dataset, wanted: Sequence[str] | str | None) -> set[int]:
    """The categories to score: those that have labels, or those of them that `wanted` names."""
    labelled = {label.category for label in dataset.labels() if not label.crowd}
    if not labelled:
        raise PipelineError(f"{dataset.path} has no labels, so there is nothing to measure. Use a labelled split.")
    if wanted is None:
        return labelled
    wanted = [wanted] if isinstance(wanted, str) else list(map(str, wanted))
    key_of = {category: _key(dataset.categories[category]) for category in labelled}
    known = set(key_of.values())
    unknown = [name for name in wanted if _key(name) not in known]
    if unknown or not wanted:
        names = [dataset.categories[category] for category in sorted(labelled)]
        cause = f"{dataset.path} has no labels of {_listed(unknown)}" if unknown else "it names no class"
        raise PipelineError(f"{option('classes')}: {cause}. Choose from {_listed(names)}.")
    wanted_keys = set(map(_key, wanted))
    return {category for category in labelled if key_of[category] in wanted_keys}


def with_model_names(dataset: Dataset, names: Sequence[str], model: Path) -> Dataset:
    """A dataset that has no names of its own, with those of the model, in their order."""
    if len(names) != len(dataset.categories):
        raise PipelineError(
            f"{dataset.path} has {counted(len(dataset.categories), 'class')} without names, but {model} has "
            f"{len(names)}, so they cannot be matched. Add a line such as 'names: [cat, dog]'."
        )
    return replace(dataset, categories=dict(enumerate(names)))


def match_classes(
    dataset: Dataset, scored: set[int], names: Sequence[str], model: Path, by_order: bool = False
) -> dict[int, int]:
    """The dataset's category for each class of the model that has one.

    Raises:
        PipelineError: a scored category has no class in the model, or several.
    """
    ids = sorted(dataset.categories)
    if by_order and len(ids) != len(names):
        raise PipelineError(
            f"{option('by_order')} needs as many classes on both sides, but {model} has {len(names)} and "
            f"{dataset.path} has {len(ids)}. Give the dataset's classes the model's names instead."
        )
    class_keys = [_key(name) for name in names]
    category_keys = {category: _key(dataset.categories[category]) for category in ids}
    if by_order or class_keys == list(category_keys.values()):
        return dict(enumerate(ids))

    # Scored categories win: Roboflow lists an empty parent category, often under the name of a real one.
    category_by_key = {key: category for category, key in category_keys.items()}
    category_by_key.update({category_keys[category]: category for category in scored})
    class_counts = Counter(class_keys)
    shared, missing, ambiguous = [], [], []
    for category in sorted(scored):
        key = category_keys[category]
        if category_by_key[key] != category or class_counts[key] > 1:
            ambiguous.append(dataset.categories[category])
        elif class_counts[key] == 0:
            missing.append(dataset.categories[category])
        else:
            shared.append(dataset.categories[category])

    if ambiguous:
        raise PipelineError(
            f"{_listed(ambiguous)} names more than one class in {dataset.path} or {model}, so classes cannot be "
            f"matched by name. Rename one, or add {option('by_order', True)} if both list them in the same order."
        )
    if missing:
        fixes = ["Give the dataset's classes the model's names"]
        if len(ids) == len(names):
            fixes.append(f"add {option('by_order', True)} if both list the same classes in the same order")
        if shared:
            fixes.append(f"name those to score with {option('classes')} (both have {_listed(shared)})")
        raise PipelineError(
            f"{dataset.path} has labels of {_listed(missing)}, which {model} does not know: it has {_listed(names)}. "
            f"{', or '.join(fixes)}."
        )
    return {index: category_by_key[key] for index, key in enumerate(class_keys) if key in category_by_key}


def _key(name: str) -> str:
    """A name without its case and word breaks: "Potted_Plant" is "potted plant"."""
    return _WORD_BREAK.sub("", unicodedata.normalize("NFKC", name).strip().casefold())


def _listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    text = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        text += f" and {len(names) - _NAMES_SHOWN} more"
    return text
