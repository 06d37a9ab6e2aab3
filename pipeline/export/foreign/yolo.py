"""YOLO heads, whose one table holds boxes and scores. They are told apart by the arithmetic that fills it."""

from typing import NamedTuple

import numpy as np

from pipeline.errors import PipelineError, option
from pipeline.export.foreign.anatomy import RESHAPING, Anatomy, last_operator
from pipeline.export.foreign.box_coding import coding_of, with_units
from pipeline.export.foreign.families import FAMILIES
from pipeline.export.foreign.focus import find_focus
from pipeline.export.foreign.options import FamilyName, ForeignOptions
from pipeline.export.heads.base import cell_table
from pipeline.export.heads.tables import Coding, Piece, Table, TableHead
from pipeline.graph.ops import Node, Tensor
from pipeline.graph.patterns import QUANTIZING
from pipeline.spec import Canvas, Task

_YOLOX_STRIDES = [8, 16, 32]


class ColumnConcat(NamedTuple):
    """A Concat that puts a table's columns side by side, boxes first."""

    node: Node
    widths: list[int]  # the columns of each input
    rank: int


class _TaskColumns(NamedTuple):
    task: Task
    columns: int  # how many follow the class scores


def possible_families(anatomy: Anatomy, tensor: Tensor) -> list[FamilyName]:
    """The families whose exporters build this table: none, one, or several that cannot be told apart."""
    if len(anatomy.shape(tensor)) != 3:
        return []
    if _yolox_levels(anatomy, tensor):
        if find_focus(anatomy.graph):
            return ["yolox"]
        return ["yolox", "yolov6"]  # YOLOv6's first release has this head too, but other preprocessing
    if _fits_ultralytics_metadata(anatomy, tensor):
        return ["yolov8"]

    decoding = anatomy.decoding(tensor)
    operators = {node.op for node in decoding}
    if "Sigmoid" not in operators or "Exp" in operators:
        return []
    has_anchor_axis = any(len(anatomy.shape(node.outputs[0])) == 5 for node in decoding)
    if has_anchor_axis and any(map(_is_square, decoding)):
        if anatomy.file.literal("stride"):  # which YOLOv7's exporter does not note
            return ["yolov5"]
        return ["yolov5", "yolov7"]

    concats = _column_concats(anatomy, tensor)
    if not concats or concats[0].rank != 3:
        return []
    if _has_constant_objectness(anatomy, concats[0]):
        return ["yolov6"]
    if _joins_like_yolov8(anatomy, concats[0]):
        return ["yolov8"]
    return []


def own_table(anatomy: Anatomy, tensor: Tensor) -> Tensor:
    """The head's own decoded table, if the graph goes on to make `tensor` of it. Else `tensor`.

    Such steps make corners or shares of the boxes, split the table, or pad it, and the result still looks like a head.
    """
    for table in reversed(anatomy.tables_behind([tensor])):
        if possible_families(anatomy, table) and not _holds_yolox_offsets(anatomy, table):
            steps = {node.op for node in anatomy.ancestors([tensor], stop_at={table.name})}
            return tensor if steps <= RESHAPING | QUANTIZING else table
    return tensor


def read_head(
    anatomy: Anatomy, tensor: Tensor, outputs: list[Tensor], family: FamilyName, asked: ForeignOptions
) -> TableHead:
    """Describe the table in `tensor` as one of `family`. Mask prototypes are looked for among `outputs`."""
    file = anatomy.file
    unused = asked.given("activation", "anchors", "anchor_scale", "variances")
    if unused:
        raise PipelineError(f"{', '.join(unused)}: a {FAMILIES[family].title} head has no use for that. Leave it out.")

    leading = FAMILIES[family].leading_columns
    table = _whole_table(anatomy, tensor, usually_planar=family == "yolov8")
    protos = [output for output in outputs if _holds_prototypes(anatomy, output, tensor)]
    task, task_columns = _task_columns(anatomy, protos)
    scores_stop = table.width - task_columns
    if scores_stop <= leading:
        raise PipelineError(
            f"{file.path} yields {table.width} numbers for each box, too few for {option('head', family)}"
        )
    concats = _column_concats(anatomy, tensor)
    if task == "detect" and family == "yolov8" and concats and len(concats[0].widths) > 2:
        raise PipelineError(
            f"{file.path} yields keypoints or angles, but has lost the metadata that says which. Export it again."
        )

    head = TableHead(
        boxes=table.part(0, 4),
        scores=table.part(leading, scores_stop),
        coding=_box_coding(anatomy, tensor, table.rows, family, task, asked),
        task=task,
        further=table.part(scores_stop, table.width) if task_columns else None,
        flat_points=task == "pose" and file.literal("kpt_shape")[1] == 2,
        protos=protos[0].name if task == "segment" else None,
    )
    sample = file.sample(table, file.probe_batch())
    if not are_probabilities(sample[:, 4:scores_stop]):
        raise PipelineError(
            f"{file.path} is built like {FAMILIES[family].title}, but its scores do not lie between 0 and 1. "
            "It may yield keypoints or logits among them. Export it with only boxes and their scores."
        )
    if head.coding.anchors is None:
        head.coding = with_units(head.coding, file, sample[:, :4])
    if task in ("pose", "obb") and head.coding.scale != (1, 1):
        raise PipelineError(f"{file.path} yields shares of its input size. Export this {task} model with pixels.")
    if family == "yolov7" and head.scores.columns == 1:
        head.scores = table.part(4, 5)  # it never trains the score of an only class, so objectness is the score
    elif leading == 5:
        head.objectness = table.part(4, 5)
    if asked.background is not None:
        head.background = asked.background
    return head


def are_probabilities(values: np.ndarray) -> bool:
    """Whether numbers lie between 0 and 1, but for rounding."""
    return not (values.min() < -1e-3 or values.max() > 1 + 1e-3)


def joined_width(anatomy: Anatomy, tensor: Tensor) -> int | None:
    """How many columns a table has, if a Concat shows it."""
    concats = _column_concats(anatomy, tensor)
    return sum(concats[0].widths) if concats else None


def _fits_ultralytics_metadata(anatomy: Anatomy, tensor: Tensor) -> bool:
    """Whether a tensor is an output of Ultralytics' exporter, with four box columns and one for each name."""
    names = anatomy.file.literal("names")
    if not (anatomy.file.is_from_ultralytics and isinstance(names, dict)):
        return False
    is_output = any(tensor is output for output in anatomy.graph.outputs)
    return is_output and anatomy.shape(tensor)[1] == 4 + len(names)


def _is_square(node: Node) -> bool:
    return node.op == "Pow" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _has_constant_objectness(anatomy: Anatomy, concat: ColumnConcat) -> bool:
    return sum(concat.widths[:-1]) == 5 and concat.node.inputs[-2].name not in anatomy.from_pixels


def _joins_like_yolov8(anatomy: Anatomy, concat: ColumnConcat) -> bool:
    """Whether boxes that are made from distances, and then scores, are joined as planes: [B,4+classes,A]."""
    parts = concat.node.inputs
    return (
        concat.widths[0] == 4
        and concat.node.attrs["axis"] in (1, -2)
        and _computed_by(parts[1]) == "Sigmoid"
        and _form_of_boxes(anatomy, parts[0]) is not None
    )


def _whole_table(anatomy: Anatomy, tensor: Tensor, usually_planar: bool) -> Table:
    """Read [B,A,columns] or, planar, [B,columns,A]. Where no Concat shows which, the family's habit decides."""
    _, first, second = anatomy.shape(tensor)
    width = joined_width(anatomy, tensor)
    planar = usually_planar
    if width is not None and first != second:
        planar = first == width
    if planar:
        return Table((Piece(tensor.name, rows=second, planes=first),), first, 0, first)
    return Table((Piece(tensor.name, rows=first),), second, 0, second)


def _holds_prototypes(anatomy: Anatomy, output: Tensor, table: Tensor) -> bool:
    """Whether an output is finer than any level of the head, unlike raw maps that an exporter left beside the table."""
    shape = anatomy.shape(output)
    if len(shape) != 4:
        return False
    _, channels, height, _ = shape
    columns = min(anatomy.shape(table)[1:])
    return 4 * height >= anatomy.file.size[0] and channels < columns - 4


def _task_columns(anatomy: Anatomy, protos: list[Tensor]) -> _TaskColumns:
    file = anatomy.file
    task = file.metadata.get("task")
    if task == "pose":
        match file.literal("kpt_shape"):
            case [int(points), 2 | 3 as values]:
                return _TaskColumns("pose", points * values)
        raise PipelineError(f"{file.path} is a pose model whose metadata lacks kpt_shape. Export it again.")
    if task == "obb":
        return _TaskColumns("obb", 1)
    if len(protos) == 1:
        return _TaskColumns("segment", anatomy.shape(protos[0])[1])
    if task == "segment":
        raise PipelineError(f"{file.path} is a segmentation model without its mask prototypes. Export it again.")
    return _TaskColumns("detect", 0)


def _box_coding(
    anatomy: Anatomy, tensor: Tensor, rows: int, family: FamilyName, task: Task, asked: ForeignOptions
) -> Coding:
    levels = _yolox_levels(anatomy, tensor)
    if (levels or family == "yolox") and not _decodes_sizes(anatomy, tensor):
        if asked.boxes:
            raise PipelineError(
                f"{option('boxes')}: {anatomy.file.path} yields offsets from YOLOX's own grid. Leave it out."
            )
        return Coding(centred=True, anchors=_yolox_anchors(anatomy, levels, rows))
    if asked.boxes:
        return coding_of(asked.boxes)
    concats = _column_concats(anatomy, tensor)
    if family == "yolov8" and task != "obb" and concats:
        return Coding(centred=_form_of_boxes(anatomy, concats[0].node.inputs[0]) != "corners")
    return Coding(centred=True)


def _decodes_sizes(anatomy: Anatomy, tensor: Tensor) -> bool:
    return any(node.op == "Exp" for node in anatomy.decoding(tensor))


def _holds_yolox_offsets(anatomy: Anatomy, tensor: Tensor) -> bool:
    return bool(_yolox_levels(anatomy, tensor)) and not _decodes_sizes(anatomy, tensor)


def _yolox_anchors(anatomy: Anatomy, levels: list[Tensor], rows: int) -> np.ndarray:
    """YOLOX's grid as anchors [A,4]: each cell's top left corner, and its stride as width and height."""
    height, width = anatomy.file.size
    strides = [height // anatomy.shape(level)[2] for level in levels] or _YOLOX_STRIDES
    cells = np.concatenate([cell_table(Canvas(height, width), stride).reshape(-1, 3) for stride in strides])
    if len(cells) != rows:
        raise PipelineError(f"{anatomy.file.path} has {rows} predictions, but YOLOX's grid has {len(cells)} cells")
    column, row, stride = cells.T
    return np.stack([column * stride, row * stride, stride, stride], axis=1)


def _column_concats(anatomy: Anatomy, tensor: Tensor) -> list[ColumnConcat]:
    """The Concats that join the columns of a table, nearest first."""
    concats = []
    for node in anatomy.decoding(tensor):
        if node.op != "Concat":
            continue
        shape = anatomy.shape(node.outputs[0])
        total = shape[node.attrs["axis"]]
        if total not in anatomy.shape(tensor)[1:]:
            continue
        widths = _input_widths(anatomy, node, total)
        if widths[0] in (2, 4) and sum(widths) == total:
            concats.append(ColumnConcat(node, widths, len(shape)))
    return concats


def _input_widths(anatomy: Anatomy, concat: Node, total: int) -> list[int]:
    """The length of each input along a Concat's axis. A constant, whose shape is not measured, takes what is left."""
    axis = concat.attrs["axis"]
    shapes = [anatomy.shape(part) for part in concat.inputs]
    left = total - sum(shape[axis] for shape in shapes if shape)
    return [shape[axis] if shape else left for shape in shapes]


def _yolox_levels(anatomy: Anatomy, tensor: Tensor) -> list[Tensor]:
    """The maps of four raw offsets, objectness and class probabilities, largest first as in the table."""
    levels = []
    for concat in _column_concats(anatomy, tensor):
        activated = [_computed_by(part) == "Sigmoid" for part in concat.node.inputs]
        if concat.rank == 4 and concat.widths[:2] == [4, 1] and activated == [False, True, True]:
            levels.append(concat.node.outputs[0])
    return sorted(levels, key=anatomy.size_per_image, reverse=True)


def _computed_by(tensor: Tensor) -> str:
    """The last operator that computed anything of a tensor."""
    return last_operator(tensor, skipping=RESHAPING | QUANTIZING)


def _form_of_boxes(anatomy: Anatomy, boxes: Tensor) -> str | None:
    """Whether boxes that are made from distances are "corners" or "centred". None if they are not made so.

    Corners are a cell's centre less and plus two distances. A size is a difference, or for rotated boxes a sum.
    """
    concats = [node for node in anatomy.decoding(boxes) if node.op == "Concat"]
    if not concats or len(concats[0].inputs) != 2:
        return None
    first, second = map(_computed_by, concats[0].inputs)
    if second not in ("Add", "Sub"):
        return None
    return "corners" if (first, second) == ("Sub", "Add") else "centred"
