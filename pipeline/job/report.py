"""What `detect` tells a person: progress, findings on a terminal, failures and the closing summary."""

import logging
import sys
import time
from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pipeline.results import Failure, Result
from pipeline.text import counted, printable

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("pipeline")
_LINES = 50  # of findings, or of failures that have a record elsewhere, before the rest are only counted
_TICK = 0.2  # seconds


def _listed(classes: Counter[str]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in classes.most_common()) or "nothing"


class Report:
    """`show` prints findings, for when they are written nowhere. `total` is None where it is not known."""

    def __init__(self, total: int | None, show: bool, failures_recorded: bool, bar: bool) -> None:
        self.images = self.frames = self.objects = self.failed = self.truncated = 0
        self._total, self._show, self._failures_recorded = total, show, failures_recorded
        self._with_bar = bar
        self._classes: Counter[str] = Counter()
        self._display = ExitStack()
        self._bar: Progress | None = None
        self._start, self._due = time.perf_counter(), 0.0

    def __enter__(self) -> "Report":
        if self._with_bar and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
            bar = progress.Progress(
                *columns, "{task.description}", console=Console(stderr=True), transient=True, redirect_stdout=self._show
            )
            self._bar = self._display.enter_context(bar)
            self._task = bar.add_task("", total=self._total)
            for handler in log.handlers:  # so that messages appear above the bar
                if type(handler) is logging.StreamHandler and (stream := handler.setStream(sys.stderr)):
                    self._display.callback(handler.setStream, stream)
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._seconds = time.perf_counter() - self._start
        self._display.close()

    def add(self, result: Result) -> None:
        tick = (now := time.perf_counter()) > self._due
        if isinstance(result, Failure):
            self.failed += 1
            if self.failed <= _LINES or not self._failures_recorded:
                log.warning("%s", printable(f"{result.source}: {result.error}"))
        else:
            self.images += result.frame is None
            self.frames += result.frame is not None
            self.objects += len(result)
            self.truncated += result.truncated
            if self._show:
                classes = Counter(result.class_name)
                self._classes += classes
                if self.images + self.frames <= _LINES or tick:
                    moment = "" if result.frame is None else f" at {result.time:.2f} s"
                    print(printable(f"{result.source}{moment}: {_listed(classes)}"))
        if tick:
            self._due = now + _TICK
            if self._bar:
                done = self.images + self.frames + self.failed
                self._bar.update(self._task, completed=done, description=f"{done / (now - self._start):,.0f}/s")

    def summarise(self, backend: str | None, passed_over: Counter[str]) -> None:
        """Without a back end the job ran on Ray, whose workers start while the clock runs."""
        if self._show:
            print(printable(f"In all: {_listed(self._classes)}"))
        seen = [counted(self.images, "image")] * (self.images > 0 or not self.frames)
        seen += [counted(self.frames, "frame")] * (self.frames > 0)
        rate = f"{(self.images + self.frames) / self._seconds:,.1f} {'frames' if self.frames else 'images'}/s"
        found = f"{counted(self.objects, 'object')} in {' and '.join(seen)}"
        how = f"after start-up, with {backend}" if backend else "on Ray, its start-up included"
        log.info("Found %s in %.2f s: %s %s", found, self._seconds, rate, how)
        if skipped := [counted(number, kind) for kind, number in passed_over.items() if number]:
            log.info("Passed over %s", ", ".join(skipped))
        if self._show:
            log.info("For every box of every input, add --out results.jsonl or pipe the output")
