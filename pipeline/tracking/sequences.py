"""Which results belong to one sequence of frames, and when each was taken."""

import math
import os

from pipeline.errors import PipelineError, option
from pipeline.results import Result
from pipeline.video.outages import is_of_video

DEFAULT_FPS = 30.0
IN_MEMORY = "images"


def sequence_of(result: Result) -> str:
    """The name of a result's sequence: its video or camera, the folder of a still image, or "images" for an array."""
    if result.source is None:
        return IN_MEMORY
    if is_of_video(result):
        return result.source
    return os.path.dirname(result.source) or "."  # noqa: PTH120


class StillClock:
    """Gives still images a time: those of each sequence follow one another at `fps`."""

    def __init__(self, fps: float | None) -> None:
        if fps is not None and not 0 < fps < math.inf:
            raise PipelineError(f"{option('fps')} must be a number above 0, not {fps:g}")
        self._fps = fps or DEFAULT_FPS
        self._counts: dict[str, int] = {}

    def tick(self, sequence: str) -> float:
        """The time of a sequence's next image, in seconds from its first."""
        count = self._counts.get(sequence, 0)
        self._counts[sequence] = count + 1
        return round(count / self._fps, 6)
