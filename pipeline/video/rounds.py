"""What a feed needs of tracking, which belongs to a later layer."""

from typing import Any, Protocol

from pipeline.results import Detections


class RoundTracker(Protocol):
    """Tracks frames in rounds. A frame costs far less in a round of many than alone."""

    def start_file(self) -> Any:
        """A new sequence, for one file."""

    def track(self, frames: list[Detections], sequences: list[Any] | None = None) -> list[Detections]:
        """Track the next frame of each of several different sequences: those given, or those that the frames name."""
