"""COCO's rules for pairing detections with labels, and the average precision that follows from the pairs."""

from typing import NamedTuple

import numpy as np

from pipeline.evaluation.rows import ranks_in_runs

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


class Pairs(NamedTuple):
    """Detections and labels that overlap, as parallel arrays."""

    detection: np.ndarray
    label: np.ndarray
    overlap: np.ndarray


def match(pairs: Pairs, image: np.ndarray, counted: np.ndarray, crowd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair the detections of one class with its labels, for S object sizes and T thresholds at once.

    Each detection in turn takes the free label that it overlaps most, and the last of those that tie. It takes a label
    that does not count only if no other reaches the threshold. A crowd always stays free. Images do not affect each
    other, so the first detections of all images choose together, then the second ones, and so on.

    Args:
        pairs: all that reach the lowest threshold.
        image: [D], each detection's image, in rising order. Within an image the best score comes first.
        counted: bool [L,S], whether a label counts for a size.
        crowd: bool [L].

    Returns:
        The N detections that are in a pair, in rising order, and INT32 [N,S,T]: the label that each takes, or -1.
    """
    choosers, chooser = np.unique(pairs.detection, return_inverse=True)
    turn = ranks_in_runs(image[choosers])[chooser]
    order = np.lexsort((pairs.label, pairs.overlap, chooser, turn))  # a detection's favourite comes last
    settings = (counted.shape[1], len(IOU_THRESHOLDS))
    matched = np.full((len(choosers), *settings), -1, np.int32)
    free = np.ones((len(crowd), *settings), bool)
    for own in np.split(order, np.bincount(turn).cumsum())[:-1]:
        labels = pairs.label[own]
        available = free[labels] & (pairs.overlap[own, None, None] >= IOU_THRESHOLDS)
        # A pair's preference is its place from 1, raised above all others if its label counts.
        preference = np.arange(1, len(own) + 1)[:, None] + len(own) * counted[labels]
        starts = np.flatnonzero(np.diff(chooser[own], prepend=-1))
        best = np.maximum.reduceat(available * preference[..., None].astype(np.int32), starts)
        index, size, threshold = np.nonzero(best)
        taken = labels[(best[index, size, threshold] - 1) % len(own)]
        matched[chooser[own[starts]][index], size, threshold] = taken
        free[taken, size, threshold] = crowd[taken]
    return choosers, matched


def precision_curve(ranks: np.ndarray, labels: int) -> np.ndarray:
    """For each of `RECALLS`, the best precision at that recall or a higher one. Its mean is the average precision.

    Args:
        ranks: rising from 1, the place of each correct detection among all that count, with the best score first.
        labels: how many labels count; at least one.
    """
    hits = np.arange(1, len(ranks) + 1)
    best_from_here = np.zeros(len(ranks) + 1)  # the last is for the recalls that are never reached
    best_from_here[:-1] = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
    return best_from_here[(hits / labels).searchsorted(RECALLS)]
