"""Which of many boxes intersect, without comparing each with every other."""

import numpy as np


def intersecting_pairs(boxes: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each two boxes of one group that intersect or touch, the lower index first.

    The plane is cut into strips about twice as high as the average box, and each strip is swept from left to right.
    So the work grows with the number of boxes and of their near neighbours.

    Args:
        boxes: [N,4] as x1, y1, x2, y2, with N at least 1.
        groups: whole numbers [N], none negative.
    """
    left, top, right, bottom = (boxes.astype(np.float64) - boxes.min()).T
    strip_height = 2 * (bottom - top).mean() + 1
    first_strip = (top / strip_height).astype(np.intp)
    last_strip = (bottom / strip_height).astype(np.intp)
    box, strip = expand_ranges(first_strip, last_strip + 1)

    # The strips of all groups are laid end to end, so that one sort and one search serve them all.
    origin = (groups[box].astype(np.intp) * (last_strip.max() + 1) + strip) * (np.ceil(right.max()) + 1)
    starts = origin + left[box]
    order = starts.argsort()
    box = box[order]
    stops = starts[order].searchsorted(origin[order] + right[box], side="right")
    earlier, later = expand_ranges(np.arange(1, len(box) + 1), stops)

    one = box[earlier]
    other = box[later]
    meet = (top[one] <= bottom[other]) & (top[other] <= bottom[one])
    meet &= np.maximum(first_strip[one], first_strip[other]) == strip[order[earlier]]  # count it in one strip only
    one = one[meet]
    other = other[meet]
    return np.minimum(one, other), np.maximum(one, other)


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All numbers of each `range(start, stop)` in a row, after the index of the range that each belongs to."""
    lengths = np.maximum(stops - starts, 0)
    owner = np.arange(len(starts)).repeat(lengths)
    return owner, np.arange(len(owner)) + (starts + lengths - lengths.cumsum())[owner]
