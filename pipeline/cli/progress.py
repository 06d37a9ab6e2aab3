"""What `detect` tells a person: progress, findings on a terminal, failures and the closing summary."""

import logging
import os
import sys
import time
from collections import Counter

from pipeline.cli.bars import Bar, can_show_bar
from pipeline.job.options import JobOptions
from pipeline.job.summary import MOST_SHRINKING, JobObserver, JobSummary
from pipeline.results import Detections, Failure, Result
from pipeline.text import counted, printable
from pipeline.video import CameraLost

log = logging.getLogger("pipeline")
_MOST_LINES = 50  # of findings, or of failures that have a record elsewhere, before the rest are only counted
_TICK_SECONDS = 0.2


class TerminalReport(JobObserver):
    """Reports on a job. The progress bar goes when the block is left.

    Args:
        show_findings: print what each image holds, for a job whose results are written nowhere.
        show_bar: draw a progress bar, if stderr is a terminal.
        results_on_stdout: keep what C libraries print out of the results, which have a descriptor of their own.
    """

    def __init__(self, show_findings: bool, show_bar: bool, results_on_stdout: bool) -> None:
        self._results_on_stdout = results_on_stdout
        self._show_findings = show_findings
        self.shows_progress = show_bar and can_show_bar()
        self._summary = JobSummary()
        self._results = 0
        self._failures = 0
        self._classes: Counter[str] = Counter()
        self._bar: Bar | None = None
        self._start = 0.0
        self._next_tick = 0.0

    def __enter__(self) -> "TerminalReport":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._bar:
            self._bar.close()
        if kind is KeyboardInterrupt and self._summary.is_live:
            self._say_counts()

    def started(self, summary: JobSummary) -> None:
        self._summary = summary
        has_noisy_libraries = summary.has_video or summary.backend is None
        if self._results_on_stdout and has_noisy_libraries and sys.stdout is sys.__stdout__:
            os.dup2(2, 1)  # for good, since C flushes its buffer only when the process ends
        if self.shows_progress:
            self._bar = Bar(summary.inputs, above_stdout=self._show_findings)
        self._start = time.perf_counter()

    def add(self, result: Result) -> None:
        if isinstance(result, Failure) and not isinstance(result, CameraLost):  # whose reader has said so
            self._failures += 1
            if self._failures <= _MOST_LINES or not self._summary.records_errors:
                log.warning("%s", printable(f"{result.source}: {result.error}"))
        if not (self._bar or self._show_findings):
            return
        self._results += 1
        now = time.perf_counter()
        is_tick = now > self._next_tick
        if self._show_findings and isinstance(result, Detections):
            self._print_findings(result, is_tick)
        if is_tick:
            self._next_tick = now + _TICK_SECONDS
            if self._bar:
                rate = self._results / (now - self._start)
                self._bar.update(self._results, f"{rate:,.0f}/s")

    def conclude(self, options: JobOptions) -> None:
        """Say what the job found and wrote, and what is missing."""
        summary = self._summary
        if self._show_findings:
            print(printable(f"In all: {_listed(self._classes)}"))
        log.info("%s", _totals(summary))
        self._say_counts()
        if summary.shrunk:
            pictures = counted(summary.shrunk, "frame" if summary.frames and not summary.images else "picture")
            message = "The model saw %s shrunk more than %d times. If small objects are missed, add --tile"
            log.info(message, pictures, MOST_SHRINKING)
        skipped = [counted(number, kind) for kind, number in summary.passed_over.items() if number]
        if skipped:
            log.info("Skipped %s", ", ".join(skipped))
        if self._show_findings:
            log.info("For every box of every input, add --out results.jsonl or pipe the output")
        places = dict.fromkeys(
            str(place) for place in (options.out, options.draw, options.crops, options.counts) if place
        )
        if places:
            log.info("Wrote %s", ", ".join(places))

        where = f"in {summary.errors_path}" if summary.errors_path else "in the output"
        if summary.truncated:
            marks = "" if self._show_findings else f' (marked "truncated" {where})'
            results = counted(summary.truncated, "result")
            message = "warning: %s reached a limit of the model, so objects that score low may be missing%s. %s"
            log.warning(message, results, marks, summary.truncation_fix)
        if summary.failed:
            reasons = f'See the "error" entries {where}' if summary.records_errors else "See the messages above"
            log.warning("%s failed. %s", counted(summary.failed, "input"), reasons)

    def _say_counts(self) -> None:
        """Say the totals of lines and zones, and how often cameras went away."""
        summary = self._summary
        for sentence in summary.counts.describe() if summary.counts else ():
            log.info("%s", sentence)
        if summary.outages:
            log.info("Cameras went away %s", counted(summary.outages, "time"))

    def _print_findings(self, found: Detections, is_tick: bool) -> None:
        classes = Counter(found.class_name)
        self._classes += classes
        is_early_truncation = found.truncated and self._summary.truncated <= _MOST_LINES
        if self._results - self._failures <= _MOST_LINES or is_tick or is_early_truncation:
            moment = "" if found.frame is None else f" at {found.time:.2f} s"
            mark = " (truncated)" if found.truncated else ""
            print(printable(f"{found.source}{moment}: {_listed(classes)}{mark}"))


def _listed(classes: Counter[str]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in classes.most_common()) or "nothing"


def _totals(summary: JobSummary) -> str:
    seen = []
    if summary.images or not summary.frames:
        seen.append(counted(summary.images, "image"))
    if summary.frames:
        seen.append(counted(summary.frames, "frame"))
    found = f"{counted(summary.objects, 'object')} in {' and '.join(seen)}"
    unit = "frames" if summary.frames else "images"
    rate = f"{(summary.images + summary.frames) / summary.seconds:,.1f} {unit}/s"
    # Ray's workers start while the clock runs.
    how = f"after start-up, with {summary.backend}" if summary.backend else "on Ray, its start-up included"
    return f"Found {found} in {summary.seconds:.2f} s: {rate} {how}"
