"""Class names, from a model or from the user."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from pipeline.errors import PipelineError

_YAML = (".yaml", ".yml", ".json")


def read_names(given: str) -> tuple[str, ...]:
    """The value of `--names`: a comma-separated list, a text file with a name on each line, or a YAML file."""
    path = Path(given)
    if path.suffix.lower() not in (*_YAML, ".txt", ".names") and ("," in given or not path.is_file()):
        return as_names([name.strip() for name in given.split(",")], "--names")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() not in _YAML:
            return as_names([line.strip() for line in text.rstrip().splitlines()], path)
        content = yaml.load(text, yaml.BaseLoader)  # leaves all values text: a class may be called "no" or "010"
    except (UnicodeDecodeError, yaml.YAMLError) as error:
        raise PipelineError(f"cannot read names from {path} ({error}). Save it as UTF-8 text or YAML.") from error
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
        raise PipelineError(f"--names gives {len(names)} names, but the model has {count} classes")
    return names
