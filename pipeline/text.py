"""Reading the text files that users write, and wording what is shown to them."""

import sys
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PipelineError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def read_yaml(path: Path) -> Any:
    """Every value stays text, so classes called "no" or "007" keep their names."""
    import yaml

    try:
        # YAML forbids indenting with tabs, and with the no-break spaces of text copied from a web page.
        return yaml.load(read_text(path).expandtabs(2).replace("\xa0", " "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise PipelineError(f"{path} is not valid YAML. Correct it: {cause}") from error


def printable(text: str) -> str:
    """With escapes for control codes, so that no name drives the terminal, and for what its encoding lacks."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")
