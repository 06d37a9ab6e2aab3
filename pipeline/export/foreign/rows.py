"""YOLO heads, whose one table holds boxes and scores. They are told apart by the arithmetic that fills it."""

from dataclasses import dataclass

import numpy as np

from pipeline.errors import PipelineError
from pipeline.export.foreign.anatomy import RESHAPING, Anatomy
from pipeline.export.foreign.options import FAMILIES, Options
from pipeline.export.foreign.stem import find_focus
from pipeline.export.heads.base import cell_table
from pipeline.export.heads.tables import Coding, Piece, Table, TableHead
from pipeline.graph.ops import QUANTIZING, Node, Tensor, producer
from pipeline.spec import Canvas, Task


@dataclass(frozen=True)
class Join:
    """The Concat that puts a table's columns side by side."""

    node: Node
    widths: tuple[int, ...]
    rank: int


def families(anatomy: Anatomy, tensor: Tensor) -> list[str]:
    """The families whose exporters build this table: none, one, or several that cannot be told apart."""
    if len(anatomy.shape(tensor)) != 3:
        return []
    nodes, joins = anatomy.decoding(tensor), _joins(anatomy, tensor)
    ops = {node.op for node in nodes}
    if _yolox_levels(anatomy, tensor):  # YOLOv6's first release has this head too, but other preprocessing
        return ["yolox"] if find_focus(anatomy.graph) else ["yolox", "yolov6"]
    source = anatomy.source
    if source.metadata.get("author") == "Ultralytics" and isinstance(names := source.note("names"), dict):
        plain = anatomy.shape(tensor)[1] == 4 + len(names)
        if plain and any(tensor is output for output in anatomy.graph.outputs):
            return ["yolov8"]
    if "Sigmoid" not in ops or "Exp" in ops:
        return []
    squares = "Pow" in ops or any(node.op == "Mul" and node.inputs[0] is node.inputs[1] for node in nodes)
    if squares and any(len(anatomy.shape(node.outputs[0])) == 5 for node in nodes):
        return ["yolov5"] if source.note("stride") else ["yolov5", "yolov7"]
    if not joins or joins[0].rank != 3:
        return []
    parts = joins[0].node.inputs
    if sum(joins[0].widths[:-1]) == 5 and parts[-2].name not in anatomy.live:  # its objectness is a constant
        return ["yolov6"]
    if joins[0].widths[0] == 4 and _made_by(parts[1], "Sigmoid") and _is_centred(anatomy, parts[0]) is not None:
        # Only YOLOv8 and its kin join the columns as planes, [B,4+classes,A].
        return ["yolov8"] if joins[0].node.attrs["axis"] % 3 == 1 else []
    return []


def read(anatomy: Anatomy, tensor: Tensor, protos: list[Tensor], family: str, options: Options) -> TableHead:
    source, lead = anatomy.source, FAMILIES[family].columns
    if unused := options.given("activation", "anchors", "anchor_scale", "variances"):
        raise PipelineError(f"{', '.join(unused)}: a {FAMILIES[family].title} head has no use for that. Leave it out.")
    joins = _joins(anatomy, tensor)
    _, first, second = anatomy.shape(tensor)
    # Without a Concat to go by, the family's habit decides: YOLOv8's columns come first.
    width = joined_width(anatomy, tensor) or (first if lead == 4 else second)
    planes = first == width and (second != width or lead == 4)
    table = Table((Piece(tensor.name, second if planes else first, width * planes),), width, 0, width)
    task, further = _task(anatomy, protos)
    if width - further <= lead:
        raise PipelineError(f"{source.path} yields {width} numbers for each box, too few for --head {family}")
    if task == "detect" and family == "yolov8" and joins and len(joins[0].widths) > 2:
        raise PipelineError(
            f"{source.path} yields keypoints or angles, but has lost the metadata that says which. Export it again."
        )

    head = TableHead(
        boxes=table.part(0, 4),
        scores=table.part(lead, width - further),
        coding=_coding(anatomy, tensor, table, family, task, options),
        objectness=table.part(4, 5) if lead == 5 else None,
        task=task,
        further=table.part(width - further, width) if further else None,
        flat_points=task == "pose" and source.note("kpt_shape")[1] == 2,
        protos=protos[0].name if task == "segment" else None,
    )
    if family == "yolov7" and head.scores.columns == 1:  # it never trains the score of an only class
        head.scores, head.objectness = table.part(4, 5), None
    return head


def _task(anatomy: Anatomy, protos: list[Tensor]) -> tuple[Task, int]:
    """The task, and the columns that it adds."""
    source = anatomy.source
    task, points = source.metadata.get("task"), source.note("kpt_shape")
    if task == "pose":
        if not (isinstance(points, list | tuple) and len(points) == 2 and points[1] in (2, 3)):
            raise PipelineError(f"{source.path} is a pose model whose metadata lacks kpt_shape. Export it again.")
        return "pose", points[0] * points[1]
    if task == "obb":
        return "obb", 1
    if task == "segment" and len(protos) != 1:
        raise PipelineError(f"{source.path} is a segmentation model without its mask prototypes. Export it again.")
    return ("segment", anatomy.shape(protos[0])[1]) if len(protos) == 1 else ("detect", 0)


def _coding(anatomy: Anatomy, tensor: Tensor, table: Table, family: str, task: Task, options: Options) -> Coding:
    source, joins = anatomy.source, _joins(anatomy, tensor)
    levels = _yolox_levels(anatomy, tensor)
    if (levels or family == "yolox") and not any(node.op == "Exp" for node in anatomy.decoding(tensor)):
        if options.boxes:
            raise PipelineError(f"--boxes: {source.path} yields offsets from YOLOX's own grid. Leave it out.")
        strides = [source.size[0] // anatomy.shape(level)[2] for level in levels] or [8, 16, 32]
        cells = np.concatenate([cell_table(Canvas(*source.size), stride).reshape(-1, 3) for stride in strides])
        if len(cells) != table.rows:
            raise PipelineError(f"{source.path} has {table.rows} predictions, but YOLOX's grid has {len(cells)} cells")
        return Coding(True, anchors=np.concatenate([cells[:, :2] * cells[:, 2:], cells[:, [2, 2]]], axis=1))
    if options.boxes:
        return Coding(options.boxes[0] == "c", options.boxes in ("yxyx", "cycxhw"))
    corners = family == "yolov8" and task != "obb" and joins and _is_centred(anatomy, joins[0].node.inputs[0]) is False
    return Coding(not corners)


def joined_width(anatomy: Anatomy, tensor: Tensor) -> int | None:
    """How many columns a table has, if a Concat shows it."""
    return next((sum(join.widths) for join in _joins(anatomy, tensor)), None)


def _joins(anatomy: Anatomy, tensor: Tensor) -> list[Join]:
    """Nearest first."""
    joins = []
    for node in anatomy.decoding(tensor):
        shape = anatomy.shape(node.outputs[0])
        if node.op == "Concat" and shape[axis := node.attrs["axis"]] in anatomy.shape(tensor)[1:]:
            widths = [(anatomy.shape(part) or [0] * len(shape))[axis] for part in node.inputs]
            widths = [width or shape[axis] - sum(widths) for width in widths]  # a constant takes what is left
            if widths[0] in (2, 4) and sum(widths) == shape[axis]:
                joins.append(Join(node, tuple(widths), len(shape)))
    return joins


def _yolox_levels(anatomy: Anatomy, tensor: Tensor) -> list[Tensor]:
    """Maps of four raw offsets, objectness and class probabilities, in the table's order."""
    return [
        join.node.outputs[0]
        for join in sorted(_joins(anatomy, tensor), key=lambda join: -anatomy.count(join.node.outputs[0]))
        if (join.rank, join.widths[:2], len(join.widths)) == (4, (4, 1), 3)
        and [bool(_made_by(part, "Sigmoid")) for part in join.node.inputs] == [False, True, True]
    ]


def _made_by(tensor: Tensor, *kinds: str) -> Node | None:
    """The last node that computed anything of `tensor`, if it is one of these."""
    while (node := producer(tensor)) and node.op in RESHAPING | QUANTIZING:
        tensor = node.inputs[0]
    return node if node and node.op in kinds else None


def _is_centred(anatomy: Anatomy, boxes: Tensor) -> bool | None:
    """Corners are a cell's centre less and plus two distances; a size is a difference, or for rotated boxes a sum."""
    join = next((node for node in anatomy.decoding(boxes) if node.op == "Concat"), None)
    if join is None or len(join.inputs) != 2 or not _made_by(join.inputs[1], "Add", "Sub"):
        return None
    return not (_made_by(join.inputs[0], "Sub") and _made_by(join.inputs[1], "Add"))
