"""Telling which of a graph's tensors hold the boxes and which the scores, by their shapes."""

import math
from collections import defaultdict
from typing import NamedTuple

from pipeline.errors import PipelineError, option
from pipeline.export.foreign import detr
from pipeline.export.foreign.anatomy import RESHAPING, Anatomy, last_operator
from pipeline.export.foreign.yolo import joined_width
from pipeline.export.heads.tables import Piece, Table
from pipeline.graph.ops import Tensor


class BoxesAndScores(NamedTuple):
    boxes: Table
    scores: Table


def find_boxes_and_scores(anatomy: Anatomy, tensors: list[Tensor], boxes_first: bool) -> BoxesAndScores | None:
    """Read tensors as one joined table, as two tables, or as two maps for each level. None if they are none of those.

    With `boxes_first`, boxes are known to come before their scores. Else both orders are tried.
    """
    shapes = [anatomy.squeezed_shape(tensor) for tensor in tensors]
    if len(tensors) == 1 and len(shapes[0]) == 2 and min(shapes[0]) > 4:
        return _from_joined_table(anatomy, tensors[0])
    if len(tensors) > 2 or any(len(shape) == 3 for shape in shapes):
        return _from_maps(anatomy, tensors, boxes_first)
    if len(tensors) == 2:
        return _from_two_tables(anatomy, tensors, boxes_first)
    return None


def table_computed_by(anatomy: Anatomy, table: Table) -> str:
    """The last operator that computed anything in a table."""
    tensor = anatomy.tensors[table.pieces[0].name]
    return last_operator(tensor, skipping=RESHAPING | {"Concat", "Slice", "Split"})


def _from_joined_table(anatomy: Anatomy, tensor: Tensor) -> BoxesAndScores:
    shape = anatomy.squeezed_shape(tensor)
    width = joined_width(anatomy, tensor) or min(shape)
    whole = _table(anatomy, tensor, rows=math.prod(shape) // width)
    return BoxesAndScores(whole.part(0, 4), whole.part(4, whole.width))


def _from_two_tables(anatomy: Anatomy, tensors: list[Tensor], boxes_first: bool) -> BoxesAndScores | None:
    orders = [tensors] if boxes_first else [tensors, tensors[::-1]]
    readings = []
    for boxes, scores in orders:
        rows = anatomy.size_per_image(boxes) // 4
        score_shape = anatomy.squeezed_shape(scores)
        if anatomy.squeezed_shape(boxes) in ((rows, 4), (4, rows)) and rows in score_shape and len(score_shape) <= 2:
            readings.append(BoxesAndScores(_table(anatomy, boxes, rows), _table(anatomy, scores, rows)))
    if len(readings) == 2:  # four classes, so only an activation can show which is which
        readings = _with_likely_scores(anatomy, readings)
        if len(readings) != 1:
            raise _ambiguous(anatomy, tensors)
    return readings[0] if readings else None


def _with_likely_scores(anatomy: Anatomy, readings: list[BoxesAndScores]) -> list[BoxesAndScores]:
    """The readings whose scores come from an activation. In a DETR the boxes do, and the scores may be logits."""
    if detr.has_queries(anatomy, readings[0].scores):
        with_logits = [pair for pair in readings if detr.holds_logits(anatomy, pair.scores)]
        if with_logits:
            return with_logits
    return [pair for pair in readings if table_computed_by(anatomy, pair.scores) in ("Sigmoid", "Softmax")]


def _table(anatomy: Anatomy, tensor: Tensor, rows: int) -> Table:
    """A whole tensor as a table of this many rows, which may be its first axis or its last."""
    shape = anatomy.squeezed_shape(tensor)
    width = math.prod(shape) // rows
    planes = 0 if shape[0] == rows else width
    return Table((Piece(tensor.name, rows, planes),), width, 0, width)


def _from_maps(anatomy: Anatomy, tensors: list[Tensor], boxes_first: bool) -> BoxesAndScores | None:
    """Read a map of box offsets and one of class logits for each level, as the last convolutions leave them."""
    if any(len(anatomy.shape(tensor)) != 4 for tensor in tensors):
        return None
    for channels_first in (True, False):
        levels = _group_by_level(anatomy, tensors, channels_first)
        if any(len(maps) != 2 for maps in levels):
            continue
        orders = [levels]
        if not boxes_first:
            orders.append([maps[::-1] for maps in levels])
        attempts = [_read_levels(anatomy, order, channels_first) for order in orders]
        readings = [reading for reading in attempts if reading is not None]
        if len(readings) == 2:
            raise _ambiguous(anatomy, tensors)
        if readings:
            return readings[0]
    return None


def _group_by_level(anatomy: Anatomy, maps: list[Tensor], channels_first: bool) -> list[list[Tensor]]:
    """The maps of each size, largest first."""
    by_size = defaultdict(list)
    for tensor in maps:
        shape = anatomy.shape(tensor)
        size = shape[2:] if channels_first else shape[1:3]
        by_size[size].append(tensor)
    return [by_size[size] for size in sorted(by_size, reverse=True)]


def _read_levels(anatomy: Anatomy, levels: list[list[Tensor]], channels_first: bool) -> BoxesAndScores | None:
    """Read each level as (boxes, scores). None unless that gives all levels the same whole number of classes."""
    axis = 1 if channels_first else 3
    box_pieces = []
    score_pieces = []
    class_counts = set()
    for boxes, scores in levels:
        box_channels = anatomy.shape(boxes)[axis]
        score_channels = anatomy.shape(scores)[axis]
        anchors_per_cell = box_channels // 4
        if box_channels % 4 or score_channels % anchors_per_cell:
            return None
        class_counts.add(score_channels // anchors_per_cell)
        rows = math.prod(anatomy.shape(boxes)[1:]) // 4
        box_pieces.append(Piece(boxes.name, rows, box_channels if channels_first else 0))
        score_pieces.append(Piece(scores.name, rows, score_channels if channels_first else 0))
    if len(class_counts) != 1:
        return None
    classes = class_counts.pop()
    return BoxesAndScores(Table(tuple(box_pieces), 4, 0, 4), Table(tuple(score_pieces), classes, 0, classes))


def _ambiguous(anatomy: Anatomy, tensors: list[Tensor]) -> PipelineError:
    return PipelineError(
        f"in {anatomy.file.path}, boxes and scores cannot be told apart by their shapes. "
        f"List {', '.join(tensor.name for tensor in tensors)} with {option('outputs')}, boxes first."
    )
