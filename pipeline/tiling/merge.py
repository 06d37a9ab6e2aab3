"""From the detections in all views of a picture to its objects: each once, and whole."""

from collections.abc import Sequence

import numpy as np

from pipeline.results import BatchResult, ImageRows
from pipeline.tiling.grid import Grid
from pipeline.tiling.masks import join_masks
from pipeline.tiling.matching import Sightings
from pipeline.tiling.objects import MergedObjects, choose_objects
from pipeline.tiling.pairs import expand_ranges
from pipeline.tiling.rotated import enclose

_MARGIN = 1 / 64  # of a tile's longer side: a box that ends this near to the tile's edge counts as cut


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
        objects = choose_objects(sightings, grid, margin)
    else:
        each = np.arange(len(rows))
        objects = MergedObjects(sightings.box, each, each, each)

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


def _piece_ranges(objects: MergedObjects) -> tuple[np.ndarray, np.ndarray]:
    """Where each object's pieces start among all, and how many it has."""
    counts = np.bincount(objects.owners, minlength=len(objects.best))
    return counts.cumsum() - counts, counts


def _corners(corners: np.ndarray, objects: MergedObjects) -> np.ndarray:
    """Each object's rotated box, from those of all sightings."""
    pieces = corners[objects.pieces]
    starts, counts = _piece_ranges(objects)
    joined = pieces[starts]
    for index in np.flatnonzero(counts > 1):
        joined[index] = enclose(pieces[starts[index] : starts[index] + counts[index]])
    return joined


def _keypoints(points: np.ndarray, sightings: Sightings, objects: MergedObjects, margin: float) -> np.ndarray:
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
