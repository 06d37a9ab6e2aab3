"""Following objects from frame to frame, and counting those that cross lines and enter zones."""

from pipeline.tracking.counts import Counts
from pipeline.tracking.sequences import sequence_of
from pipeline.tracking.stream import Tracking, weak_scores

__all__ = ["Counts", "Tracking", "sequence_of", "weak_scores"]
