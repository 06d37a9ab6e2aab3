"""COCO's rules for pairing detections with labels, and the average precision that follows from the pairs."""

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


def match(overlaps: np.ndarray, counted: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Pair the detections of one class in one image with its labels, for S object sizes and T thresholds at once.

    Each detection in turn takes the free label that it overlaps most, and the last of those that tie. It takes a label
    that does not count only if no other reaches the threshold. A crowd always stays free.

    Args:
        overlaps: [D,L], with the best score first.
        counted: bool [S,L], whether a label counts for a size.
        crowd: bool [L].

    Returns:
        INT32 [D,S,T]: the label of each detection, or -1.
    """
    detections, labels = overlaps.shape
    settings = (len(counted), len(IOU_THRESHOLDS))
    matched = np.full((detections, *settings), -1, np.int32)
    free = np.ones((*settings, labels), bool)
    preference = 1 + counted[:, None, :]
    near = overlaps >= IOU_THRESHOLDS[0]
    for detection in np.flatnonzero(near.any(axis=1)):
        candidates = np.flatnonzero(near[detection])
        candidates = candidates[np.argsort(overlaps[detection, candidates], kind="stable")[::-1]]
        available = free[..., candidates] & (overlaps[detection, candidates] >= IOU_THRESHOLDS[:, None])
        best = candidates[(available * preference[..., candidates]).argmax(axis=2)]
        size, threshold = np.nonzero(available.any(axis=2))
        label = best[size, threshold]
        matched[detection, size, threshold] = label
        free[size, threshold, label] = crowd[label]
    return matched


def average_precision(correct: np.ndarray, labels: int) -> float:
    """The mean, over 101 recalls from 0 to 1, of the best precision at that recall or a higher one.

    Args:
        correct: bool [N], whether each detection that counts has met a label, with the best score first.
        labels: how many labels count; at least one.
    """
    ranks = np.flatnonzero(correct) + 1  # precision is at its best just after a correct detection
    hits = np.arange(1, len(ranks) + 1)
    best_from_here = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
    reached_at = np.searchsorted(hits / labels, _RECALLS)
    return float(np.append(best_from_here, 0)[reached_at].mean())
