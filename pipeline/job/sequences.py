"""A job's inputs as sequences of frames: their order for tracking, and how many frames they have."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from pipeline import video
from pipeline.errors import ImageError
from pipeline.results import Failure

_MOST_VIDEOS_MEASURED = 200  # each takes some milliseconds to open


def sequence_name(path: str) -> str:
    """What an input is tracked as a part of: a video is a sequence by itself, and the images of a folder are one."""
    return path if video.is_video(path) else os.path.dirname(path)  # noqa: PTH120


def in_frame_order(inputs: Sequence[str | Failure]) -> list[str | Failure]:
    """Sort the images of each folder by the numbers in their names, so that 2.jpg comes before 10.jpg."""
    frames = defaultdict(list)
    for entry in inputs:
        if isinstance(entry, str):
            frames[sequence_name(entry)].append(entry)
    ordered = {name: iter(sorted(paths, key=_by_numbers)) for name, paths in frames.items()}
    return [next(ordered[sequence_name(entry)]) if isinstance(entry, str) else entry for entry in inputs]


def _by_numbers(path: str) -> list[str | int]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def expected_results(inputs: Sequence[str | Failure], stride: int) -> int | None:
    """About how many results these inputs will give, by what the headers of videos say. None if one does not say."""
    videos = [entry for entry in inputs if isinstance(entry, str) and video.is_video(entry)]
    if len(videos) > _MOST_VIDEOS_MEASURED:
        return None
    total = len(inputs) - len(videos)
    for path in videos:
        frames = _frames(path)
        if not frames:
            return None
        total += math.ceil(frames / stride)
    return total


def _frames(path: str) -> int | None:
    if video.is_live(path) or not video.needs_pyav(path):
        return None
    from pipeline.video.opening import open_container, video_stream

    try:
        with open_container(path) as container:
            stream = video_stream(container)
            if stream is None:
                return 1  # an error record
            if stream.frames or not (container.duration and stream.average_rate):
                return stream.frames
            return round(container.duration / 1e6 * stream.average_rate)
    except ImageError:
        return 1
