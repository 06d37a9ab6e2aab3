"""Which detections, made in different views of a picture, are of one object.

Two views are compared only in the part of the picture that both show. There, one object has much the same box in
each, however little of it a tile holds, and its neighbour has another.
"""

from typing import NamedTuple

import numpy as np

from pipeline.geometry import box_iou
from pipeline.tiling.pairs import intersecting_pairs
from pipeline.tiling.rotated import iou_within

OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # the direction in which each side of a box moves as it grows

_MIN_IOU = 0.5
_MIN_IOU_IF_CUT = 0.3  # the box around a part of an object is not that part of the object's box


class Sightings(NamedTuple):
    """The N detections of all views of a picture, best score first, in the picture's pixels."""

    view: np.ndarray  # [N]: 0 for the whole picture, else a tile's number
    view_box: np.ndarray  # [N,4]
    box: np.ndarray  # [N,4]
    score: np.ndarray  # [N]
    kind: np.ndarray  # [N]: equal for those that may be one object
    cut: np.ndarray  # bool [N,4]: this side is at its tile's edge, and the picture goes on beyond it
    corners: np.ndarray | None  # [N,4,2], of rotated boxes


def match(sightings: Sightings, margin: float) -> np.ndarray:
    """For each sighting, the index of the best one of its object. No view has two sightings of one object.

    `margin` is the distance from a tile's edge, in pixels, within which a box counts as cut.
    """
    reaching = np.where(sightings.cut, sightings.view_box + OUTWARD * margin, sightings.box)
    first, second = intersecting_pairs(reaching, sightings.kind)
    across_views = sightings.view[first] != sightings.view[second]
    first = first[across_views]
    second = second[across_views]

    is_cut = np.logical_or.reduce(sightings.cut, axis=1)
    iou = _shared_iou(sightings, first, second, margin)
    alike = np.flatnonzero(iou > np.where(is_cut[first] | is_cut[second], _MIN_IOU_IF_CUT, _MIN_IOU))
    # Scores count too, or a faint duplicate could take the place of the detection that it duplicates.
    strength = iou**4 * sightings.score[first] * sightings.score[second]
    strongest_first = alike[np.argsort(-strength[alike], kind="stable")]
    return _join(first[strongest_first], second[strongest_first], sightings.view, (sightings.view > 0) & ~is_cut)


def _shared_iou(sightings: Sightings, first: np.ndarray, second: np.ndarray, margin: float) -> np.ndarray:
    """The IoU of each pair within the rectangle that its two views share."""
    shared = np.minimum(sightings.view_box[first] * OUTWARD, sightings.view_box[second] * OUTWARD) * OUTWARD
    low = shared[:, [0, 1, 0, 1]]
    high = shared[:, [2, 3, 2, 3]]
    too_thin = high - low < margin  # tiles that barely overlap are compared along their seam alone

    def within(boxes: np.ndarray) -> np.ndarray:
        return np.where(too_thin, OUTWARD, np.minimum(np.maximum(boxes, low), high))

    iou = box_iou(within(sightings.box[first]), within(sightings.box[second]))
    if sightings.corners is not None:
        pairs = np.flatnonzero((iou > 0) & ~too_thin.any(axis=1))
        iou[pairs] = iou_within(sightings.corners[first[pairs]], sightings.corners[second[pairs]], shared[pairs])
    return iou


def _join(first: np.ndarray, second: np.ndarray, view: np.ndarray, is_uncut: np.ndarray) -> np.ndarray:
    """Union-find over pairs, in their order. Returns the lowest index in each sighting's set."""
    parent = list(range(len(view)))
    views = [{number} for number in view.tolist()]
    has_uncut = is_uncut.tolist()
    both_uncut = is_uncut[first] & is_uncut[second]
    for one, other, is_direct in zip(first.tolist(), second.tolist(), both_uncut.tolist(), strict=True):
        while parent[one] != one:
            one = parent[one]
        while parent[other] != other:
            other = parent[other]
        if not views[one].isdisjoint(views[other]):
            continue
        if has_uncut[one] and has_uncut[other] and not is_direct:
            continue  # such as two neighbours that the shrunken picture shows as one
        root = min(one, other)
        child = max(one, other)
        parent[child] = root
        views[root] |= views[child]
        has_uncut[root] |= has_uncut[child]

    roots = np.array(parent)
    while (roots != roots[roots]).any():
        roots = roots[roots]
    return roots
