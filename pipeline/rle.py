"""COCO's compressed run-length masks.

A mask is read column by column as runs that alternate, starting with background. From the fourth on, a run is stored
as its difference to the run two before it. Each number is written in signed 5-bit groups, lowest first, with bit 5 set
on all groups but the last, and offset by 48 into ASCII.
"""

import numpy as np

_GROUPS = np.arange(7)  # 35 bits hold any run


def encode(edges: np.ndarray, counts: np.ndarray, areas: np.ndarray) -> list[str]:
    """Encode many masks at once.

    `edges` lists, mask after mask, the rising column-major positions below its area at which a mask's value changes;
    mask i has `counts[i]` of them and `areas[i]` pixels.
    """
    ends = np.cumsum(counts)
    positions = np.insert(edges.astype(np.int64), ends, areas)
    firsts = ends - counts + np.arange(len(counts))
    runs = np.diff(positions, prepend=0)
    runs[firsts] = positions[firsts]
    rank = np.arange(len(runs)) - np.repeat(firsts, counts + 1)
    values = np.where(rank > 2, runs - np.roll(runs, 2), runs)

    lengths = np.searchsorted(16 << 5 * _GROUPS, np.where(values < 0, ~values, values), side="right") + 1
    starts = np.cumsum(lengths) - lengths
    group = np.arange(lengths.sum()) - np.repeat(starts, lengths)
    letters = (np.repeat(values, lengths) >> 5 * group & 31) + 48 + 32
    letters[starts + lengths - 1] -= 32
    text = letters.astype(np.uint8).tobytes().decode()
    cuts = [*starts[firsts].tolist(), len(text)]
    return [text[cuts[i] : cuts[i + 1]] for i in range(len(counts))]


def decode(text: str, height: int, width: int) -> np.ndarray:
    """One mask as bool [height,width]."""
    letters = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(letters < 32)
    lengths = np.diff(lasts, prepend=-1)
    starts = lasts - lengths + 1
    group = np.arange(len(letters)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((letters & 31) << 5 * group, starts) - ((letters[lasts] >> 4) << 5 * lengths)
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
