"""Watching a build: how far it is, and stopping it so that its timings can be kept."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

log = logging.getLogger("pipeline")

HEARTBEAT_SECONDS = 15
_STOPPING_SECONDS = 60  # the longest wait for the builder to finish its layer
_LAYER_PHASE = "timing graph nodes"  # nearly all of a first build, with one step for each layer


class BuilderInterrupted(KeyboardInterrupt):
    """Ctrl-C during a build. TensorRT may still be running, and may then crash the interpreter's normal exit."""


class Layers(NamedTuple):
    """How far the timing of layers is."""

    done: int
    total: int
    start: float  # on the monotonic clock


class BuildMonitor:
    """A `trt.PhaseListener`. Before version 10 TensorRT tells it nothing, and cannot be stopped."""

    def __init__(self) -> None:
        self.is_attached = False
        self.is_stopping = False
        self._layers: Layers | None = None  # while they are being timed

    def phase_start(self, phase: str, steps: int) -> None:
        if phase.lower() == _LAYER_PHASE:
            self._layers = Layers(0, steps, time.monotonic())

    def step_complete(self, phase: str, step: int) -> bool:
        if self._layers is not None:
            if phase.lower() != _LAYER_PHASE:
                return True  # a stop within a layer could leave the best of only some of its kernels in the cache
            self._layers = self._layers._replace(done=step + 1)
        return not self.is_stopping

    def phase_finish(self, phase: str) -> None:
        if phase.lower() == _LAYER_PHASE:
            self._layers = None

    def status(self, elapsed: float) -> str:
        return status(elapsed, self._layers)

    def run(self, build: Callable[[], bytes]) -> bytes:
        """Run `build` on a thread of its own, so that this one can report and answer Ctrl-C."""
        outcome: Future[bytes] = Future()

        def work() -> None:
            try:
                outcome.set_result(build())
            except BaseException as error:
                outcome.set_exception(error)

        start = time.monotonic()
        thread = threading.Thread(target=work, daemon=True)  # an executor's thread would hold up the exit for minutes
        try:
            thread.start()
            while wait([outcome], HEARTBEAT_SECONDS).not_done:
                log.info("%s", self.status(time.monotonic() - start))
        except KeyboardInterrupt:
            self._stop(thread)
            raise BuilderInterrupted from None
        return outcome.result()

    def _stop(self, builder: threading.Thread) -> None:
        self.is_stopping = True
        if not self.is_attached:
            return
        try:
            log.info("Stopping after this layer, to keep the timings so far. Ctrl-C again stops at once.")
            builder.join(_STOPPING_SECONDS)
        except KeyboardInterrupt:
            return


def status(elapsed: float, layers: Layers | None) -> str:
    """One line for the user, `elapsed` seconds into the build."""
    line = f"Still building after {_minutes(elapsed)}"
    if layers is None or not layers.done:
        return line
    left = (time.monotonic() - layers.start) / layers.done * (layers.total - layers.done)
    return f"{line}: {layers.done} of {layers.total} layers are timed, and the rest take about {_minutes(left)}"


def _minutes(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d}"
