"""Which of the matched sightings are objects, and which of them give each object its shape and its score."""

from typing import NamedTuple

import numpy as np

from pipeline.geometry import box_iou
from pipeline.tiling.grid import Grid
from pipeline.tiling.matching import OUTWARD, Sightings, match
from pipeline.tiling.pairs import expand_ranges, intersecting_pairs

_SMALL = 1 / 4  # of a tile's longer side: a tile is the better judge of smaller objects
_LARGE = 1 / 10  # of the picture's longer side: the shrunken picture shows larger objects clearly
_SAME_PLACE_IOU = 0.6


class MergedObjects(NamedTuple):
    """M objects, best first, and the P sightings that give them their shapes: one each, or several pieces."""

    box: np.ndarray  # [M,4]
    best: np.ndarray  # [M]: the sighting that gives the score and the class
    pieces: np.ndarray  # [P]: sightings, in the order of their objects, and the best first
    owners: np.ndarray  # [P]: the object of each


def choose_objects(sightings: Sightings, grid: Grid, margin: float) -> MergedObjects:
    """Match at least one sighting, and give each object the best shape that there is.

    That is, in this order: that in the whole picture, if it is large there and no tile is surer of it; that in the
    best tile that holds all of it; its pieces together, if none is missing; that in the whole picture; and the pieces
    that there are. `margin` is as for `match`.
    """
    root = match(sightings, margin)
    by_object = root.argsort(kind="stable")  # a "place" is an index into this order
    is_root = root[by_object] == by_object
    firsts = np.flatnonzero(is_root)
    owner = is_root.cumsum() - 1
    nowhere = len(owner)
    in_tile = sightings.view[by_object] > 0
    cut = sightings.cut[by_object]
    boxes = sightings.box[by_object]
    reach = boxes * OUTWARD  # so that on all four sides, more is farther out

    def farthest(counted: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(np.where(counted, reach, -np.inf), firsts)

    def best_place(counted: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(np.where(counted, np.arange(nowhere), nowhere), firsts)

    extent = farthest(in_tile[:, None])
    is_open = extent > farthest(in_tile[:, None] & ~cut) + margin  # on this side, no tile saw where the object ends
    view_reach = sightings.view_box[by_object] * OUTWARD
    holds_all = in_tile & ~cut.any(axis=1) & (extent[owner] <= view_reach + margin).all(axis=1)
    complete = best_place(holds_all)
    in_whole = best_place(~in_tile)
    has_complete = complete < nowhere
    has_whole = in_whole < nowhere
    only_whole = np.isinf(extent[:, 0])
    lacks_piece = is_open.any(axis=1) & ~has_complete

    is_clear_in_whole = (in_whole == firsts) & (_longer_side(boxes[firsts]) > _LARGE * grid.views[0].max())
    from_whole = is_clear_in_whole | only_whole | (lacks_piece & has_whole)
    from_pieces = ~from_whole & ~has_complete
    source = np.where(from_whole, in_whole, np.where(from_pieces, firsts, complete))
    box = np.where(from_pieces[:, None], extent * OUTWARD, boxes[source])
    best = by_object[np.where(has_complete, np.minimum(complete, in_whole), firsts)]

    # A loose piece, or a small thing in the shrunken picture, is no object if a tile with a better view saw none.
    is_small = _longer_side(box) < _SMALL * max(grid.tile_size)
    doubtful = (lacks_piece & ~has_whole) | (only_whole & is_small)
    with_surroundings = box + OUTWARD * is_open * (2 * margin)
    refuted = doubtful & grid.fit_into_a_tile(with_surroundings)
    kept = np.flatnonzero(~refuted)
    kept = kept[best[kept].argsort()]
    if only_whole[kept].any():
        kept = np.delete(kept, _misnamed(box[kept], only_whole[kept]))

    stops = np.where(from_pieces, np.append(firsts[1:], nowhere), source + 1)
    owners, places = expand_ranges(source[kept], stops[kept])
    used = in_tile[places] | from_whole[kept[owners]]
    return MergedObjects(box[kept], best[kept], by_object[places[used]], owners[used])


def _misnamed(boxes: np.ndarray, only_whole: np.ndarray) -> np.ndarray:
    """The indices of the objects of the whole picture in whose place a tile saw a better one, of another class."""
    better, worse = intersecting_pairs(boxes, np.zeros(len(boxes), np.intp))
    rivals = only_whole[worse] & ~only_whole[better]
    better = better[rivals]
    worse = worse[rivals]
    return worse[box_iou(boxes[better], boxes[worse]) > _SAME_PLACE_IOU]


def _longer_side(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])
