"""Comparing tracks and boxes within each of several sequences, in one pass over all of them."""

import numpy as np

from pipeline.geometry import box_iou

# Boxes overlap if x1, y1, -x2, -y2 of one are each less than x2, y2, -x1, -y1 of the other.
_SIGNS = np.array([[1.0], [1.0], [-1.0], [-1.0]])
_FAR_CORNER_FIRST = np.array([2, 3, 0, 1])


class Pairs:
    """Rows and columns that can be paired if they are of the same sequence.

    Args:
        row_sequences, column_sequences: the sequence of each row and of each column, in ascending order.
        sequence_count: how many sequences there are.
    """

    def __init__(self, row_sequences: np.ndarray, column_sequences: np.ndarray, sequence_count: int) -> None:
        self._row_sequences = row_sequences
        self._column_sequences = column_sequences
        self._widths = np.bincount(column_sequences, minlength=sequence_count)
        self._first_columns = np.add.accumulate(self._widths) - self._widths
        # Each sequence's columns get the places from 0 on, in a table as wide as the most that any has.
        self._places = np.arange(len(column_sequences)) - self._first_columns[column_sequences]
        self._table_width = max(self._widths.tolist())

    def all(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of all pairs."""
        return self._where(np.arange(self._table_width) < self._widths[self._row_sequences, None])

    def overlapping(self, row_boxes: np.ndarray, column_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, columns and IoUs of the pairs whose boxes, [4,rows] and [4,columns], overlap."""
        limits = np.full((4, len(self._widths), self._table_width), -np.inf)
        limits[:, self._column_sequences, self._places] = column_boxes[_FAR_CORNER_FIRST] * _SIGNS
        is_within = (row_boxes * _SIGNS)[:, :, None] < limits.take(self._row_sequences, axis=1)
        rows, columns = self._where(is_within.all(axis=0))
        return rows, columns, box_iou(row_boxes.take(rows, axis=1).T, column_boxes.take(columns, axis=1).T)

    def best(self, rows: np.ndarray, columns: np.ndarray, affinity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of these pairs, those that have the most `affinity` together. 0 rules a pair out."""
        from scipy.optimize import linear_sum_assignment  # takes half a second, which only tracking should cost

        table = np.zeros((len(self._row_sequences), self._table_width))
        table[rows, self._places[columns]] = affinity
        heights = np.bincount(self._row_sequences, minlength=len(self._widths))
        chosen_rows = [rows[:0]]
        chosen_places = [rows[:0]]
        start = 0
        for height, width in zip(heights.tolist(), self._widths.tolist(), strict=True):
            if height and width:
                own_rows, own_places = linear_sum_assignment(table[start : start + height, :width], maximize=True)
                chosen_rows.append(own_rows + start)
                chosen_places.append(own_places)
            start += height
        rows = np.concatenate(chosen_rows)
        places = np.concatenate(chosen_places)
        is_possible = table[rows, places] > 0
        return self._as_pairs(rows[is_possible], places[is_possible])

    def _where(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._as_pairs(*np.divmod(np.flatnonzero(table), self._table_width))

    def _as_pairs(self, rows: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rows, self._first_columns[self._row_sequences[rows]] + places
