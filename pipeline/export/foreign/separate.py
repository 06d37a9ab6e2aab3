"""Heads that yield boxes and scores apart: YOLO-NAS, PP-YOLOE, the DETRs, SSD, EfficientDet and any other."""

from dataclasses import replace
from typing import Literal

import numpy as np

from pipeline.errors import PipelineError, option
from pipeline.export.foreign import detr
from pipeline.export.foreign.anatomy import Anatomy
from pipeline.export.foreign.box_coding import infer_coding
from pipeline.export.foreign.families import FAMILIES
from pipeline.export.foreign.nms import NmsSettings
from pipeline.export.foreign.options import NO_BACKGROUND, Activation, FamilyName, ForeignOptions
from pipeline.export.foreign.pairing import BoxesAndScores, table_computed_by
from pipeline.export.foreign.yolo import are_probabilities
from pipeline.export.heads.tables import TableHead

_BINS = 17  # YOLO-NAS and PP-YOLOE predict each side of a box as a distribution over this many
_OPERATORS: dict[Activation, Literal["Sigmoid", "Softmax"]] = {"sigmoid": "Sigmoid", "softmax": "Softmax"}


def possible_families(anatomy: Anatomy, tables: BoxesAndScores) -> list[FamilyName]:
    """The families that build such a head. "generic" among them means that the structure settles nothing."""
    operators = {node.op for node in anatomy.nodes}
    if anatomy.file.is_from_ultralytics and "GridSample" in operators:
        return ["rtdetr"]
    if detr.has_queries(anatomy, tables.scores):
        return detr.possible_families(anatomy, tables.boxes)
    softmax_shapes = [anatomy.shape(node.outputs[0]) for node in anatomy.nodes if node.op == "Softmax"]
    has_bins = any(_BINS in shape and 4 in shape for shape in softmax_shapes)
    if not has_bins or table_computed_by(anatomy, tables.scores) != "Sigmoid":
        return ["ssd", "efficientdet", "generic"]
    if operators & {"GlobalAveragePool", "ReduceMean", "AveragePool"}:  # PP-YOLOE pools for attention
        return ["ppyoloe", "ppyoloe+"]
    if "ConvTranspose" in operators:  # YOLO-NAS learns to upsample
        return ["yolo-nas"]
    return ["yolo-nas", "generic"]


def read_head(
    anatomy: Anatomy,
    tables: BoxesAndScores,
    family: FamilyName,
    asked: ForeignOptions,
    nms: NmsSettings | None,
    images: np.ndarray,
) -> TableHead:
    """Describe two tables as the head of `family`.

    `images` is a test batch in the file's own units. What the graph makes of it shows whether scores are logits, and
    which units boxes have.
    """
    file = anatomy.file
    options = asked.over(FAMILIES[family].defaults)
    boxes = file.sample(tables.boxes, images)
    scores = file.sample(tables.scores, images)
    scores_operator = table_computed_by(anatomy, tables.scores)

    activation: Activation | None = None
    if nms and nms.takes_logits:
        activation = "sigmoid"
    elif scores_operator == "Conv" or not are_probabilities(scores):
        activation = options.activation
        if activation is None:
            choices = f"{option('activation', 'sigmoid')} or {option('activation', 'softmax')}"
            raise PipelineError(f"{file.path} yields logits. Say what makes scores of them: {choices}.")
    if asked.activation and asked.activation != activation:
        raise PipelineError(f"{option('activation')}: {file.path} applies its own. Leave it out.")

    background = options.background
    if background is None and FAMILIES[family].has_no_object_class:
        background = tables.scores.columns - 1
    if asked.background is None and nms and nms.background is not None:
        background = nms.background
    if background is None and (activation == "softmax" or scores_operator == "Softmax"):
        raise PipelineError(
            f"the scores of {file.path} add up to 1, so one class probably means no object. Name it: "
            f"{option('background', 0)}, {option('background', tables.scores.columns - 1)} "
            f"or {option('background', 'none')}."
        )

    if family in detr.QUERY_FAMILIES and not asked.boxes:
        asked = replace(asked, boxes=detr.box_order(anatomy, tables.boxes))
    from_convolution = table_computed_by(anatomy, tables.boxes) == "Conv"
    return TableHead(
        boxes=tables.boxes,
        scores=tables.scores,
        coding=infer_coding(file, boxes, tables.boxes.rows, from_convolution, family, asked, nms),
        activation=_OPERATORS[activation] if activation else None,
        background=NO_BACKGROUND if background is None else background,
        end_to_end=not FAMILIES[family].needs_nms,
        best_class_only=FAMILIES[family].has_no_object_class,
    )
