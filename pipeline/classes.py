"""Class names, from a model or from the user."""

from collections.abc import Mapping
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.text import counted, read_text, read_yaml

_YAML = (".yaml", ".yml", ".json")


def read_names(given: str) -> tuple[str, ...]:
    """The value of `--names`: a comma-separated list, a text file with a name on each line, or a YAML file."""
    path = Path(given)
    if path.suffix.lower() not in (*_YAML, ".txt", ".names") and ("," in given or not path.is_file()):
        return as_names([name.strip() for name in given.split(",")], "--names")
    if path.suffix.lower() not in _YAML:
        return as_names([line.strip() for line in read_text(path).rstrip().splitlines()], path)
    content = read_yaml(path)
    return as_names(content.get("names", content) if isinstance(content, dict) else content, path)


def as_names(names: object, where: object) -> tuple[str, ...]:
    """Names from a list, or from a mapping whose keys are the class ids."""
    if isinstance(names, Mapping):
        by_id = {str(key): name for key, name in names.items()}
        names = [by_id.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str | int) and n != "" for n in names)):
        raise PipelineError(f"{where} must give one name for each class id from 0, with none missing or empty")
    return tuple(map(str, names))


def numbered(count: int) -> tuple[str, ...]:
    """Names for a model that has none."""
    return tuple(f"class{index}" for index in range(count))


def fitting(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    if len(names) != count:
        raise PipelineError(
            f"--names gives {counted(len(names), 'name')}, but the model has {counted(count, 'class')}. "
            "Give one for each: a list such as cat,dog, or a file that exists."
        )
    return names
