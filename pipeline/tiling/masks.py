"""Masks of tiles as masks of the whole picture. They stay run lengths throughout, so no bitmap is made."""

from collections.abc import Sequence

import numpy as np

from pipeline import rle
from pipeline.tiling.pairs import expand_ranges


def join_masks(pieces: Sequence[str], views: np.ndarray, owners: np.ndarray, width: int, height: int) -> list[str]:
    """For each object, the union of its pieces in a picture of `width` and `height`.

    Args:
        pieces: COCO run lengths, each of its own view.
        views: [pieces,4]: where each piece's view lies, as x1, y1, x2, y2.
        owners: [pieces]: each piece's object. They count from 0, and none is left out.
    """
    run_ends = [np.cumsum(rle.runs(text)) for text in pieces]
    starts = np.concatenate([ends[:-1:2] for ends in run_ends])  # of the foreground
    stops = np.concatenate([ends[1::2] for ends in run_ends])
    piece = np.arange(len(pieces)).repeat([len(ends) // 2 for ends in run_ends])

    # A run may go on from the bottom of a view's column to the top of the next. In the picture it has a gap there.
    left, top, _, bottom = views.astype(np.int64)[piece].T
    rows = bottom - top
    run, column = expand_ranges(starts // rows, (stops - 1) // rows + 1)
    column_start = column * rows[run]
    area = width * height
    spacing = area + 1  # the objects are laid end to end, with a gap so that no two join
    shift = owners[piece[run]] * spacing + (left[run] + column) * height + top[run] - column_start
    edges = _union(
        np.maximum(starts[run], column_start) + shift,
        np.minimum(stops[run], column_start + rows[run]) + shift,
    )

    owner, position = np.divmod(edges, spacing)
    inside = position < area
    count = int(owners.max()) + 1
    return rle.encode(position[inside], np.bincount(owner[inside], minlength=count), np.full(count, area))


def _union(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The start and the stop of each stretch that these intervals cover, in rising order."""
    order = starts.argsort(kind="stable")
    starts = starts[order]
    reached = np.maximum.accumulate(stops[order])
    begins = np.ones(len(starts), bool)
    begins[1:] = starts[1:] > reached[:-1]
    return np.column_stack([starts[begins], reached[np.roll(begins, -1)]]).reshape(-1)
