"""Comparing tracks and boxes within each of several sequences, in one pass over all of them."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np

from pipeline.geometry import box_iou

# Boxes overlap if x1, y1, -x2, -y2 of one are each less than x2, y2, -x1, -y1 of the other.
_SIGNS = np.array([[1.0], [1.0], [-1.0], [-1.0]])
_FAR_CORNER_FIRST = np.array([2, 3, 0, 1])


def spans(sequences: np.ndarray, sequence_count: int) -> list[slice]:
    """Where each sequence's number stands in an ascending array. NumPy's own ways would release the GIL."""
    numbers = sequences.tolist()
    starts = [bisect_left(numbers, number) for number in range(sequence_count + 1)]
    return [slice(start, stop) for start, stop in pairwise(starts)]


class Pairs:
    """Rows and columns that can be paired if they are of the same sequence.

    Args:
        row_sequences, column_sequences: the sequence of each row and of each column, in ascending order.
        sequence_count: how many sequences there are.
    """

    def __init__(self, row_sequences: np.ndarray, column_sequences: np.ndarray, sequence_count: int) -> None:
        self._row_sequences = row_sequences
        self._column_sequences = column_sequences
        self._row_spans = spans(row_sequences, sequence_count)
        column_spans = spans(column_sequences, sequence_count)
        self._widths = [span.stop - span.start for span in column_spans]
        self._first_columns = np.array([span.start for span in column_spans])
        # Each sequence's columns get the places from 0 on, in a table as wide as the most that any has.
        self._places = np.arange(len(column_sequences)) - self._first_columns[column_sequences]
        self._table_width = max(self._widths)

    def all(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of all pairs."""
        is_column = np.arange(self._table_width) < np.array(self._widths)[self._row_sequences, None]
        return self._as_pairs(np.flatnonzero(is_column))

    def overlapping(self, row_boxes: np.ndarray, column_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, columns and IoUs of the pairs whose boxes, [4,rows] and [4,columns], overlap."""
        limits = np.full((4, len(self._widths), self._table_width), -np.inf)
        limits[:, self._column_sequences, self._places] = column_boxes[_FAR_CORNER_FIRST] * _SIGNS
        is_within = (row_boxes * _SIGNS)[:, :, None] < limits.take(self._row_sequences, axis=1)
        rows, columns = self._as_pairs(np.flatnonzero(is_within.all(axis=0)))
        return rows, columns, box_iou(row_boxes.take(rows, axis=1).T, column_boxes.take(columns, axis=1).T)

    def best(self, rows: np.ndarray, columns: np.ndarray, affinity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of these pairs, those that have the most `affinity` together. 0 rules a pair out."""
        from scipy.optimize import linear_sum_assignment  # takes half a second, which only tracking should cost

        cells = np.zeros(len(self._row_sequences) * self._table_width)
        cells[rows * self._table_width + self._places[columns]] = affinity
        table = cells.reshape(len(self._row_sequences), self._table_width)
        assigned = [rows[:0]]
        for span, width in zip(self._row_spans, self._widths, strict=True):
            if width and span.stop > span.start:
                own_rows, places = linear_sum_assignment(table[span, :width], maximize=True)
                assigned.append((span.start + own_rows) * self._table_width + places)
        chosen = np.concatenate(assigned)
        return self._as_pairs(chosen[cells[chosen] > 0])

    def _as_pairs(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of these indices into the flattened table."""
        rows, places = np.divmod(cells, self._table_width)
        return rows, self._first_columns[self._row_sequences[rows]] + places
