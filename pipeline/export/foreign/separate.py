"""Heads that yield boxes and scores apart: YOLO-NAS, PP-YOLOE, RT-DETR, SSD, EfficientDet and any other."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.errors import PipelineError
from pipeline.export.foreign.anatomy import RESHAPING, Anatomy
from pipeline.export.foreign.cut import Suppression
from pipeline.export.foreign.options import FAMILIES, Options
from pipeline.export.foreign.rows import joined_width
from pipeline.export.heads.tables import Coding, Piece, Table, TableHead
from pipeline.export.sizes import Size
from pipeline.graph.ops import Tensor, producer

_SSD_VARIANCES = (0.1, 0.1, 0.2, 0.2)
_ASPECTS = ((1.0, 1.0), (0.7, 1.4), (1.4, 0.7))  # the height and width of EfficientDet's anchors
_LARGEST_SHARE = 4  # boxes whose typical number is below this are in shares of the canvas, not in pixels


def tables(anatomy: Anatomy, tensors: list[Tensor], ordered: bool) -> tuple[Table, Table] | None:
    """Boxes and scores, if these tensors can be that. With `ordered`, boxes are known to come first."""
    sides = [anatomy.sides(tensor) for tensor in tensors]
    if len(tensors) == 1 and len(sides[0]) == 2 and min(sides[0]) > 4:
        width = joined_width(anatomy, tensors[0]) or min(sides[0])
        whole = _table(tensors[0], sides[0], math.prod(sides[0]) // width)
        return whole.part(0, 4), whole.part(4, whole.width)
    if len(tensors) > 2 or any(len(side) == 3 for side in sides):
        return _maps(anatomy, tensors, ordered)
    readings = []
    for boxes, scores in [tensors, tensors[::-1]][: 2 - ordered] if len(tensors) == 2 else []:
        rows, box_sides, score_sides = anatomy.count(boxes) // 4, anatomy.sides(boxes), anatomy.sides(scores)
        if box_sides in ((rows, 4), (4, rows)) and rows in score_sides and len(score_sides) <= 2:
            readings.append((_table(boxes, box_sides, rows), _table(scores, score_sides, rows)))
    if len(readings) == 2:  # four classes
        readings = [pair for pair in readings if _last_op(anatomy, pair[1]) in ("Sigmoid", "Softmax")]
        if len(readings) != 1:
            raise _four_classes(anatomy, tensors)
    return readings[0] if readings else None


def _table(tensor: Tensor, sides: tuple[int, ...], rows: int) -> Table:
    width = math.prod(sides) // rows
    return Table((Piece(tensor.name, rows, 0 if sides[0] == rows else width),), width, 0, width)


def _maps(anatomy: Anatomy, tensors: list[Tensor], ordered: bool) -> tuple[Table, Table] | None:
    """A map of box offsets and one of class logits for each level, as the last convolutions leave them."""
    shapes = {tensor.name: anatomy.shape(tensor) for tensor in tensors}
    if len(tensors) % 2 or any(len(shape) != 4 for shape in shapes.values()):
        return None
    for axis in (1, 3):
        levels: dict[tuple[int, ...], list[str]] = {}
        for name, shape in shapes.items():
            levels.setdefault(shape[2:] if axis == 1 else shape[1:3], []).append(name)
        if any(len(names) != 2 for names in levels.values()):
            continue
        readings = []
        for boxes, scores in [(0, 1), (1, 0)][: 2 - ordered]:
            box_pieces, score_pieces, classes = [], [], set()
            for cells, names in sorted(levels.items(), reverse=True):
                offsets, logits = shapes[names[boxes]][axis], shapes[names[scores]][axis]
                classes.add(0 if offsets % 4 or 4 * logits % offsets else 4 * logits // offsets)
                rows = math.prod(cells) * offsets // 4
                box_pieces.append(Piece(names[boxes], rows, offsets * (axis == 1)))
                score_pieces.append(Piece(names[scores], rows, logits * (axis == 1)))
            if len(classes) == 1 and (count := classes.pop()):
                readings.append((Table(tuple(box_pieces), 4, 0, 4), Table(tuple(score_pieces), count, 0, count)))
        if len(readings) == 2:
            raise _four_classes(anatomy, tensors)
        if readings:
            return readings[0]
    return None


def _four_classes(anatomy: Anatomy, tensors: list[Tensor]) -> PipelineError:
    return PipelineError(
        f"in {anatomy.source.path}, boxes and scores cannot be told apart by their shapes. "
        f"List {', '.join(tensor.name for tensor in tensors)} with --outputs, boxes first."
    )


def _last_op(anatomy: Anatomy, table: Table) -> str:
    """The last operator that computed anything in a table."""
    node = producer(anatomy.tensors[table.pieces[0].name])
    while node and node.op in RESHAPING | {"Concat", "Slice", "Split"}:
        node = producer(node.inputs[0])
    return node.op if node else ""


def families(anatomy: Anatomy, scores: Table) -> list[str]:
    """The families that build such a pair. "generic" among them means that the structure settles nothing."""
    ops = {node.op for node in anatomy.nodes}
    if anatomy.source.metadata.get("author") == "Ultralytics" and "GridSample" in ops:
        return ["rtdetr"]
    spreads = [anatomy.shape(node.outputs[0]) for node in anatomy.nodes if node.op == "Softmax"]
    if any(17 in shape and 4 in shape for shape in spreads) and _last_op(anatomy, scores) == "Sigmoid":
        # Each side of a box is a distribution over 17 bins. PP-YOLOE pools for attention; YOLO-NAS learns to upsample.
        if ops & {"GlobalAveragePool", "ReduceMean", "AveragePool"}:
            return ["ppyoloe", "ppyoloe+"]
        return ["yolo-nas"] if "ConvTranspose" in ops else ["yolo-nas", "generic"]
    return ["ssd", "efficientdet", "generic"]


def read(
    anatomy: Anatomy,
    pair: tuple[Table, Table],
    family: str,
    asked: Options,
    nms: Suppression | None,
    planes: np.ndarray,
) -> TableHead:
    """`planes` is a test picture in the file's own units: what the graph makes of it shows units and logits."""
    path, (boxes, scores) = anatomy.source.path, pair
    options = asked.over(FAMILIES[family].defaults)
    numbers, values = (_sample(anatomy, table, planes) for table in pair)

    logits = bool(nms and nms.logits) or values.min() < -1e-3 or values.max() > 1 + 1e-3
    logits |= _last_op(anatomy, scores) == "Conv"
    activation = "sigmoid" if nms and nms.logits else options.activation if logits else None
    if asked.activation and asked.activation != activation:
        raise PipelineError(f"--activation: {path} applies its own. Leave it out.")
    if logits and not activation:
        raise PipelineError(f"{path} yields logits. Say what makes scores of them: --activation sigmoid or softmax.")
    background = options.background
    if asked.background is None and nms and nms.background is not None:
        background = nms.background
    if background is None and (activation == "softmax" or _last_op(anatomy, scores) == "Softmax"):
        raise PipelineError(
            f"the scores of {path} add up to 1, so one class probably means no object. "
            f"Name it: --background 0, --background {scores.columns - 1} or --background none."
        )
    return TableHead(
        boxes,
        scores,
        _coding(anatomy, boxes, numbers, family, asked, nms),
        activation=None if not activation else "Softmax" if activation == "softmax" else "Sigmoid",
        background=-1 if background is None else background,
    )


def _sample(anatomy: Anatomy, table: Table, planes: np.ndarray) -> np.ndarray:
    """[rows,columns] of the first piece."""
    piece = table.pieces[0]
    values = anatomy.values([anatomy.tensors[piece.name]], planes)[0].reshape(len(planes), -1)[0]
    values = values.reshape(piece.planes, -1).T if piece.planes else values
    return values.reshape(-1, table.width)[:, table.start : table.stop]


def _coding(
    anatomy: Anatomy, boxes: Table, numbers: np.ndarray, family: str, asked: Options, nms: Suppression | None
) -> Coding:
    path, size = anatomy.source.path, anatomy.source.size
    order = asked.boxes or FAMILIES[family].defaults.boxes or ""
    coding = Coding(order[0] == "c", order in ("yxyx", "cycxhw"))
    small = np.median(abs(numbers)) < _LARGEST_SHARE
    # No decoded box has a negative size or ends left of the canvas.
    offsets = small and (_last_op(anatomy, boxes) == "Conv" or (numbers[:, 2:] < 0).mean() > 0.1)
    if nms:
        if asked.boxes and coding.centred != nms.centred:
            kind = "cxcywh or cycxhw" if nms.centred else "xyxy or yxyx"
            raise PipelineError(f"--boxes {order} contradicts the NMS in {path}, which reads {kind}")
        coding = replace(coding, centred=nms.centred, anchors=nms.anchors)
    if nms or not (offsets or (small and asked.anchors)):
        if unused := asked.given("anchors", "anchor_scale", "variances"):
            raise PipelineError(f"{', '.join(unused)}: {path} applies its own anchors. Leave that out.")
    else:
        coding = _anchored(coding, boxes.rows, family, asked, path, size)
    if coding.anchors is None and not coding.centred and (numbers[:, 2:] < numbers[:, :2]).mean() > 0.25:
        raise PipelineError(f"the boxes of {path} are not {order}: many end before they start. Try --boxes cxcywh.")
    shares = small if coding.anchors is None else np.median(abs(coding.anchors)) < _LARGEST_SHARE
    return replace(coding, scale=(size[1], size[0])) if shares else coding


def _anchored(coding: Coding, rows: int, family: str, asked: Options, path: Path, size: Size) -> Coding:
    """Offsets as SSD defined them: the centre's shift in anchor sizes, and the logarithm of the size's ratio."""
    if asked.anchor_scale and (asked.anchors or family != "efficientdet"):
        raise PipelineError(
            "--anchor-scale shapes the anchors of --head efficientdet, without --anchors. Leave it out."
        )
    if asked.anchors:
        anchors = _load_anchors(asked.anchors)
        if not coding.centred:
            anchors = np.concatenate([(anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2:] - anchors[:, :2]], axis=1)
        if (anchors[:, 2:] <= 0).any():
            raise PipelineError(f"some anchors in {asked.anchors} have no area. Say what they hold with --boxes.")
    elif family == "efficientdet":
        anchors = efficientdet_anchors(size, asked.anchor_scale or 4)
        anchors = anchors if coding.y_first else anchors[:, [1, 0, 3, 2]]
    else:
        raise PipelineError(
            f"{path} yields offsets from anchors that it does not hold. Give them with --anchors FILE.npy, "
            "or export the model together with its box decoding."
        )
    if len(anchors) != rows:
        raise PipelineError(f"{path} has {rows} predictions, not {len(anchors)}. Give its own anchors with --anchors.")
    variances = asked.variances or {"ssd": _SSD_VARIANCES, "efficientdet": (1, 1, 1, 1)}.get(family)
    if not variances:
        raise PipelineError("say what multiplies the offsets: --variances 0.1,0.1,0.2,0.2 (SSD) or --variances 1")
    limit = (size[1], size[0]) if family == "ssd" else None  # as torchvision does
    return replace(coding, centred=True, anchors=anchors, variances=variances, limit=limit)


def _load_anchors(path: Path) -> np.ndarray:
    fix = "Save an [A,4] array with numpy.save."
    try:
        anchors = np.asarray(np.load(path), np.float32)
    except (ValueError, EOFError) as error:
        raise PipelineError(f"{path} holds no array of numbers. {fix}") from error
    if anchors.shape[-1:] != (4,) or not np.isfinite(anchors).all():
        raise PipelineError(f"{path} has the shape {list(anchors.shape)}, or numbers that are not finite. {fix}")
    return anchors.reshape(-1, 4)


def efficientdet_anchors(size: Size, scale: float) -> np.ndarray:
    """[A,4] as y, x, height, width: three sizes of three shapes in each cell, at strides from 8 to 128."""
    shapes = np.array([(2 ** (step / 3) * y, 2 ** (step / 3) * x) for step in range(3) for y, x in _ASPECTS])
    levels = []
    for stride in (8, 16, 32, 64, 128):
        cells = -(-np.array(size) // stride)
        pitch = np.array(size) / cells
        centres = (np.indices(tuple(cells)).reshape(2, -1, 1).transpose(1, 2, 0) + 0.5) * pitch
        levels.append(np.concatenate(np.broadcast_arrays(centres, shapes * scale * pitch), axis=2).reshape(-1, 4))
    return np.concatenate(levels).astype(np.float32)
