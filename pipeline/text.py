"""Text to and from values: the files that users write, JSON, and the wording of what is shown."""

import json
import sys
from operator import methodcaller
from pathlib import Path
from typing import Any

import orjson

from pipeline.errors import PipelineError


def read_text(path: Path) -> str:
    """The content of a UTF-8 file, without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PipelineError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def read_yaml(path: Path) -> Any:
    """Parse a YAML file. Every value stays text, so classes called "no" or "007" keep their names."""
    import yaml

    # YAML forbids indenting with tabs, and with the no-break spaces of text copied from a web page.
    text = read_text(path).expandtabs(2).replace("\xa0", " ")
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise PipelineError(f"{path} is not valid YAML. Correct it: {cause}") from error


def to_json(value: object) -> bytes:
    """Compact JSON in UTF-8. Bytes of a file name that are not UTF-8 become escapes, which `json.loads` reads back."""
    try:
        return orjson.dumps(value)
    except TypeError:  # it takes neither those nor NumPy's numbers
        return json.dumps(value, separators=(",", ":"), default=methodcaller("item")).encode()


def printable(text: str) -> str:
    """Escape control codes, so that no name drives the terminal, and the letters that stdout's encoding lacks."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 image" or "1,203 classes"."""
    if number == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"
