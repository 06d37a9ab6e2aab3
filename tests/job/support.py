"""Helpers for the tests of whole jobs."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from pipeline import PipelineError
from pipeline.job import JobObserver

FORMATS = pytest.mark.parametrize("name", ["jsonl", "csv", "coco", "coco-dataset", "yolo"])


class Interrupter(JobObserver):
    """Presses Ctrl-C after some results."""

    def __init__(self, results):
        self._left = results

    def add(self, result):
        self._left -= 1
        if not self._left:
            raise KeyboardInterrupt


def interrupt(detect, results, *sources, **options):
    with pytest.raises(KeyboardInterrupt):
        detect(*sources, observer=Interrupter(results), **options)


def files(top="."):
    """The content of a file, or of each visible file below a folder."""
    top = Path(top)
    paths = [top] if top.is_file() else top.rglob("[!.]*")
    return {str(path.relative_to(top)): path.read_bytes() for path in paths if path.is_file()}


def records(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@contextmanager
def refused(message):
    """The block fails with this message, and changes no visible file."""
    before = files()
    with pytest.raises(PipelineError, match=message):
        yield
    assert files() == before
