"""COCO's compressed run-length masks.

A mask is read column by column as runs that alternate, starting with background. From the fourth on, a run is stored
as its difference to the run two before it. Each number is written in signed 5-bit groups, lowest first, with bit 5 set
on all groups but the last, and offset by 48 into ASCII.
"""

from itertools import pairwise

import numpy as np

_BITS = 5  # in a group
_VALUE = 0b011111
_SIGN = 0b010000  # in a number's last group
_MORE = 0b100000
_ASCII_OFFSET = 48
_LIMITS = _SIGN << _BITS * np.arange(7)  # the least number that 1, 2, ... groups cannot hold; 7 hold any run


def encode(edges: np.ndarray, counts: np.ndarray, areas: np.ndarray) -> list[str]:
    """Encode many masks at once.

    `edges` lists, mask after mask, the rising column-major positions below its area at which a mask's value changes;
    mask i has `counts[i]` of them and `areas[i]` pixels.
    """
    last_edges = np.cumsum(counts)
    run_ends = np.insert(edges.astype(np.int64), last_edges, areas)
    first_runs = last_edges - counts + np.arange(len(counts))
    run_lengths = np.diff(run_ends, prepend=0)
    run_lengths[first_runs] = run_ends[first_runs]
    place_in_mask = np.arange(len(run_lengths)) - np.repeat(first_runs, counts + 1)
    numbers = np.where(place_in_mask > 2, run_lengths - np.roll(run_lengths, 2), run_lengths)

    magnitudes = np.where(numbers < 0, ~numbers, numbers)
    lengths = np.searchsorted(_LIMITS, magnitudes, side="right") + 1
    starts = np.cumsum(lengths) - lengths
    shifts = _BITS * (np.arange(lengths.sum()) - np.repeat(starts, lengths))
    groups = ((np.repeat(numbers, lengths) >> shifts) & _VALUE) | _MORE
    groups[starts + lengths - 1] -= _MORE
    text = (groups + _ASCII_OFFSET).astype(np.uint8).tobytes().decode()
    cuts = [*starts[first_runs].tolist(), len(text)]
    return [text[start:end] for start, end in pairwise(cuts)]


def decode(text: str, height: int, width: int) -> np.ndarray:
    """Decode one mask to bool [height,width]."""
    return _paint(runs(text), height, width)


def decode_box(text: str, height: int, width: int) -> tuple[np.ndarray, int, int]:
    """Decode only the smallest rectangle that holds a mask, at a cost that does not depend on the image's size.

    Returns:
        The rectangle as bool [rows,columns], and its left and top in the image. An empty mask gives [0,0] at 0, 0.
    """
    run_ends = np.cumsum(runs(text))
    ends = run_ends[1::2]  # of the foreground runs
    starts = run_ends[::2][: len(ends)]
    filled = ends > starts
    if not filled.any():
        return np.zeros((0, 0), bool), 0, 0
    first_columns, first_rows = np.divmod(starts[filled], height)
    last_columns, last_rows = np.divmod(ends[filled] - 1, height)

    left = int(first_columns[0])
    columns = int(last_columns[-1]) + 1 - left
    if (first_columns < last_columns).any():  # a run goes on from the bottom of one column to the top of the next
        top = 0
        rows = height
    else:
        top = int(first_rows.min())
        rows = int(last_rows.max()) + 1 - top

    edges = np.empty(2 * len(first_rows), np.int64)
    edges[::2] = (first_columns - left) * rows + first_rows - top
    edges[1::2] = (last_columns - left) * rows + last_rows - top + 1
    return _paint(np.diff(edges, prepend=0, append=rows * columns), rows, columns), left, top


def runs(text: str) -> np.ndarray:
    """The lengths of a mask's runs, column after column: background first, then foreground, in turn."""
    groups = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - _ASCII_OFFSET
    lasts = np.flatnonzero(groups < _MORE)
    lengths = np.diff(lasts, prepend=-1)
    starts = lasts - lengths + 1
    shifts = _BITS * (np.arange(len(groups)) - np.repeat(starts, lengths))
    run_lengths = np.add.reduceat((groups & _VALUE) << shifts, starts)
    negative = groups[lasts] >= _SIGN
    run_lengths[negative] -= 1 << (_BITS * lengths[negative])
    run_lengths[1::2] = np.cumsum(run_lengths[1::2])
    run_lengths[2::2] = np.cumsum(run_lengths[2::2])
    return run_lengths


def _paint(run_lengths: np.ndarray, height: int, width: int) -> np.ndarray:
    foreground = np.arange(len(run_lengths)) % 2 == 1
    return np.repeat(foreground, run_lengths).reshape(width, height).T
