"""Class names, from a model or from the user, a threshold for each class, and COCO's names and category ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, option
from pipeline.text import counted, read_text, read_yaml

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_TEXT_SUFFIXES = (".txt", ".names")

# In the order of COCO's category ids from 1 to 90. The ten that it never labelled have a dash.
_COCO_TABLE = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,-,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,-,backpack,umbrella,-,-,handbag,"
    "tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,"
    "tennis racket,bottle,-,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,"
    "hot dog,pizza,donut,cake,chair,couch,potted plant,bed,-,dining table,-,-,toilet,-,tv,laptop,mouse,remote,"
    "keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,-,book,clock,vase,scissors,teddy bear,"
    "hair drier,toothbrush"
)
_COCO_BY_ID = dict(enumerate(_COCO_TABLE.split(","), 1))
_COCO_LABELLED = {category: name for category, name in _COCO_BY_ID.items() if name != "-"}

# COCO's names by the number of classes: YOLOs leave out the unused ids, SSD and EfficientDet keep them.
COCO_NAMES = {
    80: tuple(_COCO_LABELLED.values()),
    90: tuple(_COCO_LABELLED.get(category, f"unused{category}") for category in _COCO_BY_ID),
}


def as_names(names: object, where: object) -> tuple[str, ...]:
    """Class names in the order of their ids.

    Args:
        names: a list of names, or a mapping from class id (a number or its text) to name.
        where: what to call their origin in the error.

    Raises:
        PipelineError: if `names` is neither, if it is empty, or if an id from 0 on has no name.
    """
    if isinstance(names, Mapping):
        by_id = {str(key): name for key, name in names.items()}
        names = [by_id.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list | tuple) and names and all(map(_is_name, names))):
        raise PipelineError(f"{where} must give one name for each class id from 0, with none missing or empty")
    return tuple(map(str, names))


def _is_name(value: object) -> bool:
    return isinstance(value, str | int) and value != ""


def read_names(given: str | Path | Sequence[str] | Mapping[int, str]) -> tuple[str, ...]:
    """The user's class names: a list, a mapping, "cat,dog", a text file with a name on each line, or a YAML file."""
    if isinstance(given, Path):
        return _read_names_file(given)
    if not isinstance(given, str):
        return as_names(given, option("names"))
    path = Path(given)
    has_file_suffix = path.suffix.lower() in (*_YAML_SUFFIXES, *_TEXT_SUFFIXES)
    if has_file_suffix or ("," not in given and path.is_file()):
        return _read_names_file(path)
    return as_names([name.strip() for name in given.split(",")], option("names"))


def _read_names_file(path: Path) -> tuple[str, ...]:
    if path.suffix.lower() not in _YAML_SUFFIXES:
        lines = read_text(path).rstrip().splitlines()
        return as_names([line.strip() for line in lines], path)
    content = read_yaml(path)
    if isinstance(content, dict) and "names" in content:
        content = content["names"]
    return as_names(content, path)


def numbered(count: int) -> tuple[str, ...]:
    """Names for a model that has none."""
    return tuple(f"class{index}" for index in range(count))


def check_name_count(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    """The user's `names`, if there is one for each of a model's `count` classes."""
    if len(names) != count:
        raise PipelineError(
            f"{option('names')} gives {counted(len(names), 'name')}, but the model has {counted(count, 'class')}. "
            "Give one for each: a list such as cat,dog, or a file that exists."
        )
    return names


def no_such_class(given: str, names: Sequence[str]) -> PipelineError:
    """The error for a class that a model lacks, with the names that may have been meant."""
    by_lower_case = {name.lower(): name for name in names}
    near = [by_lower_case[name] for name in get_close_matches(given.lower(), by_lower_case)]
    if near:
        return PipelineError(f"the model has no class {given!r}. Did you mean {' or '.join(map(repr, near))}?")
    return PipelineError(f"the model has no class {given!r}. It has {len(names)}, such as {', '.join(names[:8])}.")


def coco_category_ids(names: Sequence[str]) -> list[int]:
    """The category id of each class in a COCO results file.

    A model with COCO's classes gets COCO's own ids, which have gaps; a background class before them gets 0.
    For any other model they are the class ids.
    """
    if list(names) == ["person"]:
        return [1]
    for ids in (list(_COCO_LABELLED), list(_COCO_BY_ID)):
        background = len(names) - len(ids)
        if background in (0, 1) and names[background] == "person" and names[-1] == "toothbrush":
            return [0] * background + ids
    return list(range(len(names)))


@dataclass(frozen=True)
class ClassConf:
    """Score thresholds as a user gave them, before they meet a model's classes. `str` gives "0.3,person=0.5"."""

    default: float | None = None  # for the classes that are not listed; None leaves them as they are
    by_class: tuple[tuple[str | int, float], ...] = ()  # a class's name or number, and its threshold

    @property
    def lowest(self) -> float | None:
        """The lowest threshold of any class. None if that depends on the model, for want of a default."""
        if self.default is None:
            return None
        return min([self.default, *(value for _, value in self.by_class)])

    def __str__(self) -> str:
        parts = [f"{name}={value}" for name, value in self.by_class]
        if self.default is not None:
            parts.insert(0, str(self.default))
        return ",".join(parts)


Conf = float | str | Mapping[Any, float] | ClassConf | None


def parse_conf(conf: Conf) -> ClassConf:
    """Read a `conf` option. Whether the classes exist is checked later, against the model.

    Args:
        conf: a number for all classes; text such as "0.3,person=0.5", where the bare number is for all other classes;
            or a mapping from names or class numbers to thresholds, where the key None stands for all other classes.

    Raises:
        PipelineError: a threshold is no number from 0 to 1, or one is given twice.
    """
    if conf is None:
        return ClassConf()
    if isinstance(conf, ClassConf):
        return conf
    if isinstance(conf, str):
        conf = _split_conf(conf)
    if not isinstance(conf, Mapping):
        return ClassConf(_threshold(conf))
    thresholds = {name: _threshold(value) for name, value in conf.items()}
    default = thresholds.pop(None, None)
    return ClassConf(default, tuple(thresholds.items()))


def _split_conf(text: str) -> dict[str | None, Any]:
    values: dict[str | None, Any] = {}
    for part in text.split(","):
        name, equals, value = part.rpartition("=")
        key = name.strip() if equals else None
        if key in values:
            which = "all classes" if key is None else repr(key)
            raise PipelineError(f"{option('conf')} has two values for {which}. Write it like 0.3,person=0.5")
        values[key] = value
    return values


def _threshold(value: Any) -> float:
    try:
        threshold = float(value)
    except (TypeError, ValueError):
        raise PipelineError(
            f"{option('conf')} takes a number, or one for each class like 0.3,person=0.5; {value!r} is no number"
        ) from None
    if not 0 <= threshold <= 1:
        raise PipelineError(f"{option('conf')} must be between 0 and 1, not {value}")
    return threshold
