"""Whether the detector is warm, and still works."""

import asyncio
import io
import logging
import time
from concurrent.futures import Future
from typing import Literal

from PIL import Image

from pipeline.concurrency import LastingPool
from pipeline.detector import Detector
from pipeline.errors import PipelineError, QueueFullError

log = logging.getLogger("pipeline")

Status = Literal["starting", "ready", "failed"]

FRESH_SECONDS = 1.0  # a result so recent makes a probe needless
PROBE_SECONDS = 0.5  # the longest that a check waits for its probe
STUCK_SECONDS = 30.0  # with work to do and no result for so long, the detector counts as failed


class Health:
    """Warms a detector up in the background, and then follows its results. If there are none, it sends a probe.

    Attributes:
        warmed_up: ends with the warm-up, and holds its error.
        is_warm: whether the warm-up has succeeded.
    """

    def __init__(self, detector: Detector) -> None:
        self.is_warm = False
        self._detector = detector
        self._probe_image = _blank_jpeg()
        self._probe: Future | None = None
        self._last_result = 0.0
        self._doubt_began = 0.0  # the first check since the last result
        self._error: str | None = None  # of the last piece of work
        thread = LastingPool(1, "pipeline-warm-up")
        self.warmed_up = thread.submit(self._warm_up)
        thread.shutdown(wait=False)

    def note_result(self) -> None:
        self._last_result = time.monotonic()
        self._error = None

    def note_error(self, error: BaseException) -> None:
        """Note a failure that no image is to blame for. A run of the same failure is logged once."""
        if self._error != str(error):
            log.error("error: %s", error)
        self._error = str(error)

    async def check(self) -> Status:
        if not self.warmed_up.done():
            return "starting"
        if not self.is_warm:
            return "failed"
        if self._error is None and time.monotonic() - self._last_result < FRESH_SECONDS:
            return "ready"

        if self._doubt_began <= self._last_result:
            self._doubt_began = time.monotonic()
        await self._send_probe()
        is_stuck = self._doubt_began > self._last_result and time.monotonic() - self._doubt_began > STUCK_SECONDS
        return "failed" if is_stuck or self._error is not None else "ready"

    def _warm_up(self) -> None:
        self._detector.warm_up(all_sizes=True)
        self._detector.submit(self._probe_image).result()
        self.note_result()
        self.is_warm = True

    async def _send_probe(self) -> None:
        """Run a small image, unless one is on its way already, and wait a little for it."""
        if self._probe is None or self._probe.done():
            try:
                self._probe = self._detector.submit(self._probe_image, block=False)
            except QueueFullError:
                return  # the images in the queue will tell
            except PipelineError as error:
                self.note_error(error)
                return
            self._probe.add_done_callback(self._note_probe)
        waiter = asyncio.wrap_future(self._probe)
        waiter.add_done_callback(asyncio.Future.exception)  # or asyncio logs an error that nobody has asked for
        await asyncio.wait([waiter], timeout=PROBE_SECONDS)

    def _note_probe(self, probe: Future) -> None:
        error = probe.exception()
        if error is None:
            self.note_result()
        else:
            self.note_error(error)


def _blank_jpeg() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "JPEG")
    return file.getvalue()
