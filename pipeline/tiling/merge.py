"""From the detections in all views of a picture to its objects: each once, and whole."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.results import BatchResult, ImageRows
from pipeline.tiling.grid import Grid
from pipeline.tiling.masks import join_masks
from pipeline.tiling.matching import OUTWARD, Sightings, match
from pipeline.tiling.pairs import expand_ranges
from pipeline.tiling.rotated import enclose

_MARGIN = 1 / 64  # of a tile's longer side: a box that ends this near to the tile's edge counts as cut
_SMALL = 1 / 2  # of a tile's longer side: on smaller objects, a tile's word counts against the shrunken picture's


class _Objects(NamedTuple):
    """M objects, best first, and the P sightings that give them their shapes: one each, or several pieces."""

    box: np.ndarray  # [M,4]
    best: np.ndarray  # [M]: the sighting that gives the score and the class
    pieces: np.ndarray  # [P]: sightings, in the order of their objects, and the best first
    owners: np.ndarray  # [P]: the object of each


def merge_views(found: BatchResult, views: Sequence[ImageRows], grid: Grid, agnostic: bool) -> BatchResult:
    """The result of one picture.

    Args:
        found: has the detections of each of the grid's views, in that view's pixels.
        views: their rows in `found`, in the grid's order.
        agnostic: detections of different classes may be one object.
    """
    view, rows = expand_ranges(np.array([own.start for own in views]), np.array([own.stop for own in views]))
    best_first = np.argsort(-found.confidence[rows], kind="stable")
    view = view[best_first]
    rows = rows[best_first]
    margin = _MARGIN * max(grid.tile_size)
    sightings = _sightings(found, rows, view, grid, margin, agnostic)
    if len(views) > 1 and len(rows):
        objects = _objects(sightings, grid, margin)
    else:
        each = np.arange(len(rows))
        objects = _Objects(sightings.box, each, each, each)

    width, height = grid.views[0, 2:].tolist()
    truncated = any(own.truncated for own in views)
    result = BatchResult(
        found.names,
        [ImageRows(0, len(objects.best), width, height, truncated)],
        xyxy=objects.box,
        confidence=sightings.score[objects.best],
        class_id=found.class_id[rows[objects.best]],
    )
    if sightings.corners is not None:
        result.corners = _corners(sightings.corners, objects)
        enclosing = np.hstack([result.corners.min(axis=1), result.corners.max(axis=1)])
        result.xyxy = np.clip(enclosing, 0, [width, height, width, height], dtype=np.float32)
    if found.keypoints is not None:
        result.keypoints = _keypoints(found.keypoints[rows[objects.pieces]], sightings, objects, margin)
    if found.rle is not None:
        pieces = [found.rle[row] for row in rows[objects.pieces].tolist()]
        if len(views) > 1 and pieces:
            pieces = join_masks(pieces, grid.views[view[objects.pieces]], objects.owners, width, height)
        result.rle = pieces
    return result


def _sightings(
    found: BatchResult, rows: np.ndarray, view: np.ndarray, grid: Grid, margin: float, agnostic: bool
) -> Sightings:
    view_box = grid.views.astype(np.float32)[view]
    box = found.xyxy[rows] + view_box[:, [0, 1, 0, 1]]
    cut = (np.abs(box - view_box) < margin) & (view_box != grid.views[0])
    kind = np.zeros_like(rows) if agnostic else found.class_id[rows]
    corners = None
    if found.corners is not None:
        corners = found.corners[rows] + view_box[:, None, :2]
    return Sightings(view, view_box, box, found.confidence[rows], kind, cut, corners)


def _objects(sightings: Sightings, grid: Grid, margin: float) -> _Objects:
    """Match the sightings, and give each object the best shape that there is.

    That is, in this order: that of the best tile that holds all of it; its pieces together, if none is missing; that
    in the whole picture; and the pieces that there are.
    """
    root = match(sightings, margin)
    by_object = root.argsort(kind="stable")
    root = root[by_object]
    is_root = root == by_object
    firsts = np.flatnonzero(is_root)
    owner = is_root.cumsum() - 1
    in_tile = sightings.view[by_object] > 0
    cut = sightings.cut[by_object]
    reach = sightings.box[by_object] * OUTWARD  # so that on all four sides, more is farther out

    def farthest(counted: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(np.where(counted, reach, -np.inf), firsts)

    def best_of(counted: np.ndarray) -> np.ndarray:
        """The place of each object's best sighting among those counted, or a place past the end."""
        return np.minimum.reduceat(np.where(counted, np.arange(len(owner)), len(owner)), firsts)

    extent = farthest(in_tile[:, None])
    is_open = extent > farthest(in_tile[:, None] & ~cut) + margin  # on this side, no tile saw where the object ends
    view_reach = sightings.view_box[by_object] * OUTWARD
    holds_all = in_tile & ~cut.any(axis=1) & (extent[owner] <= view_reach + margin).all(axis=1)
    complete = best_of(holds_all)
    in_whole = best_of(~in_tile)
    has_complete = complete < len(owner)
    has_whole = in_whole < len(owner)
    only_whole = np.isinf(extent[:, 0])
    lacks_piece = is_open.any(axis=1) & ~has_complete

    from_pieces = ~has_complete & ~only_whole & ~(lacks_piece & has_whole)
    source = np.where(from_pieces, firsts, np.where(has_complete, complete, in_whole))
    box = np.where(from_pieces[:, None], extent, reach[source]) * OUTWARD
    best = by_object[np.where(has_complete, np.minimum(complete, in_whole), firsts)]

    # A loose piece, or a small thing in the shrunken picture, is no object if a tile with a better view saw none.
    is_small = (box[:, 2:] - box[:, :2]).max(axis=1) < _SMALL * max(grid.tile_size)
    doubtful = (lacks_piece & ~has_whole) | (only_whole & is_small)
    with_surroundings = box + OUTWARD * is_open * (2 * margin)
    kept = np.flatnonzero(~(doubtful & grid.fit_into_a_tile(with_surroundings)))
    kept = kept[best[kept].argsort()]

    stops = np.where(from_pieces, np.append(firsts[1:], len(owner)), source + 1)
    owners, places = expand_ranges(source[kept], stops[kept])
    used = in_tile[places] | ~from_pieces[kept[owners]]
    return _Objects(box[kept], best[kept], by_object[places[used]], owners[used])


def _piece_ranges(objects: _Objects) -> tuple[np.ndarray, np.ndarray]:
    """Where each object's pieces start among all, and how many it has."""
    counts = np.bincount(objects.owners, minlength=len(objects.best))
    return counts.cumsum() - counts, counts


def _corners(corners: np.ndarray, objects: _Objects) -> np.ndarray:
    """Each object's rotated box, from those of all sightings."""
    pieces = corners[objects.pieces]
    starts, counts = _piece_ranges(objects)
    joined = pieces[starts]
    for index in np.flatnonzero(counts > 1):
        joined[index] = enclose(pieces[starts[index] : starts[index] + counts[index]])
    return joined


def _keypoints(points: np.ndarray, sightings: Sightings, objects: _Objects, margin: float) -> np.ndarray:
    """Each keypoint from the piece that is surest of it. `points` [P,K,3] are those of the pieces, in their views."""
    view_box = sightings.view_box[objects.pieces, None]
    points[..., :2] += view_box[..., :2]
    # A point beyond a tile's edge is a guess, and has been clipped to that edge.
    at_cut = (np.abs(points[..., [0, 1, 0, 1]] - view_box) < margin) & sightings.cut[objects.pieces, None]
    sureness = points[..., 2] - at_cut.any(axis=2)
    starts, counts = _piece_ranges(objects)
    joined = points[starts]
    for index in np.flatnonzero(counts > 1):
        surest = starts[index] + sureness[starts[index] : starts[index] + counts[index]].argmax(axis=0)
        joined[index] = points[surest, np.arange(len(surest))]
    return joined
