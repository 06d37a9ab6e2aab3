"""The record of a camera that has gone."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.results import Failure


@dataclass(slots=True)
class CameraLost(Failure):
    """A camera that has worked has stopped. This is not its end: it is retried for as long as the stream is read.

    Attributes:
        events: first `{"event": "lost", "time": ...}`, with the time of its last frame. When counting, the exits of
            the objects that were in a zone follow.
    """

    events: list[dict[str, Any]] = field(default_factory=list)
