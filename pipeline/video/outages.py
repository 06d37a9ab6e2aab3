"""The record of a camera that has gone."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.results import Detections, Failure, Result


@dataclass(slots=True)
class CameraLost(Failure):
    """A camera that has worked has stopped. This is not its end: it is retried for as long as the stream is read.

    Attributes:
        events: first `{"event": "lost", "time": ...}`, with the time of its last frame. When counting, the exits of
            the objects that were in a zone follow.
    """

    events: list[dict[str, Any]] = field(default_factory=list)


def is_of_video(result: Result) -> bool:
    """Whether a result is part of a video or a camera's stream: a frame, or the record of an outage."""
    return isinstance(result, CameraLost) or (isinstance(result, Detections) and result.frame is not None)
