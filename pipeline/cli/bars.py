"""Progress bars on stderr. They are drawn only on a terminal, and not with --quiet."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

log = logging.getLogger("pipeline")


def can_show_bar() -> bool:
    """Whether somebody is watching stderr, and has not asked for quiet."""
    return sys.stderr.isatty() and log.isEnabledFor(logging.INFO)


class Bar:
    """A progress bar that is on the screen until it is closed. Log messages are printed above it.

    Args:
        total: the number of steps, or None if it is not known.
        above_stdout: also print stdout above the bar.
    """

    def __init__(self, total: int | None, above_stdout: bool = False) -> None:
        from rich import progress
        from rich.console import Console

        self._display = ExitStack()
        self._progress = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=above_stdout,
        )
        self._display.enter_context(self._progress)
        self._task = self._progress.add_task("", total=total)
        # Rich has replaced sys.stderr with a stream that prints above the bar.
        for handler in log.handlers:
            if type(handler) is logging.StreamHandler:
                previous = handler.setStream(sys.stderr)
                if previous:
                    self._display.callback(handler.setStream, previous)

    def update(self, done: int, caption: str, total: int | None = None) -> None:
        """Show `done` steps, of a new `total` if one is given."""
        self._progress.update(self._task, completed=done, description=caption, total=total)

    def close(self) -> None:
        self._display.close()


@contextmanager
def stage_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a `progress(stage, done, total)` for library code. A stage has a bar until `done` reaches `total`."""
    bars: dict[str, Bar] = {}  # of the stage that is running

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    def show(stage: str, done: int, total: int) -> None:
        if done >= total:
            close()
        elif can_show_bar():
            if stage not in bars:
                close()
                bars[stage] = Bar(total)
            bars[stage].update(done, stage)

    try:
        yield show
    finally:
        close()
