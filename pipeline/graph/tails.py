"""The end of a graph: from the candidates to `num_dets`, `det_boxes`, `det_scores` and `det_classes`."""

from dataclasses import replace

import numpy as np
import onnx

from pipeline import spec as specs
from pipeline.graph.ops import Ops, Tensor, gs, to_model
from pipeline.spec import Spec

PLUGIN = "EfficientNMS_TRT"


def attach_tail(model: onnx.ModelProto, spec: Spec, for_engine: bool = False) -> onnx.ModelProto:
    """Append `spec.tail` to a graph that ends at the candidates.

    `for_engine` settles ties by rank, and makes the last score -1 where the candidates ran out before the detections
    did. That row is padding in just this case, so the flag needs no fifth output, which plain clients would not bind.
    """
    if spec.tail == "runtime":
        return model
    graph = gs.import_onnx(model)
    ops, (boxes, scores, classes), limit = Ops(graph), graph.outputs, spec.thresholds.max_det
    plugin = _plugin_by_rank if for_engine else _plugin
    tail = _cut if spec.end_to_end else plugin if spec.tail == "efficient" else _standard
    outputs = tail(ops, spec, boxes, scores, classes)
    if for_engine and spec.candidates < spec.anchors:
        full = ops("Greater", ops.slice(scores, spec.candidates - 1, spec.candidates), float(spec.thresholds.conf))
        short = ops("Less", outputs[0], np.int32(limit))
        last = (np.arange(limit) == limit - 1).astype(np.float32)
        outputs[2].dtype = np.float32
        outputs[2] = ops("Sub", outputs[2], ops("Mul", ops.cast(ops("And", full, short), np.float32), last[None]))
    layouts = ((np.int32, [1]), (np.float32, [limit, 4]), (np.float32, [limit]), (np.int32, [limit]))
    for output, name, (dtype, shape) in zip(outputs, specs.DETECTIONS, layouts, strict=True):
        output.name, output.dtype, output.shape = name, dtype, [spec.fixed_batch or "batch", *shape]
    graph.outputs = outputs
    return to_model(graph)


def _per_class(ops: Ops, spec: Spec, scores: Tensor, classes: Tensor) -> Tensor:
    """[B,K,classes] with each candidate's score under its own class, and 0 elsewhere: NMS nodes are multi-label."""
    own = ops("Equal", ops("Unsqueeze", classes, [2]), np.arange(len(spec.names), dtype=np.int32)[None, None])
    return ops("Mul", ops.cast(own, np.float32), ops("Unsqueeze", scores, [2]))


def _plugin(ops: Ops, spec: Spec, boxes: Tensor, scores: Tensor, classes: Tensor) -> list[Tensor]:
    return ops(
        PLUGIN,
        boxes,
        _per_class(ops, spec, scores, classes),
        outputs=4,
        plugin_version="1",
        score_threshold=float(spec.thresholds.conf),
        iou_threshold=_plugin_iou(spec.thresholds.iou),
        max_output_boxes=spec.thresholds.max_det,
        background_class=-1,
        score_activation=0,
        box_coding=0,
        class_agnostic=int(spec.thresholds.agnostic),  # always set: the plugin's creator keeps the last value
    )


def _plugin_iou(iou: float) -> float:
    """The next FP32 number above `iou`: the plugin suppresses at its threshold, and we only above ours.

    The plugin refuses 0, and a GPU may read a subnormal number as 0, so the result is never one of those.
    """
    above = np.nextafter(np.float32(iou), np.float32(np.inf))
    return float(max(above, np.finfo(np.float32).smallest_normal))


def _plugin_by_rank(ops: Ops, spec: Spec, boxes: Tensor, scores: Tensor, classes: Tensor) -> list[Tensor]:
    """The plugin orders equal scores by chance. So it gets a mark for each rank, which then leads back to the score."""
    ranks = np.arange(spec.candidates)
    marks = (np.float16(1024).view(np.int16) + ranks[::-1]).astype(np.int16).view(np.float16)  # all whole numbers
    rank_of = np.zeros(int(marks[0]) + 1, np.int32)
    rank_of[marks.astype(int)] = ranks
    passing = ops.cast(ops("Greater", scores, float(spec.thresholds.conf)), np.float32)
    any_mark = replace(spec, thresholds=replace(spec.thresholds, conf=0.5))
    count, boxes, kept, classes = _plugin(ops, any_mark, boxes, ops("Mul", passing, marks[None].astype("f4")), classes)
    scores = ops("GatherElements", scores, ops("Gather", rank_of, ops.cast(kept, np.int32)), axis=1)
    return [count, boxes, ops("Min", kept, scores), classes]  # padding has the mark 0


def _standard(ops: Ops, spec: Spec, boxes: Tensor, scores: Tensor, classes: Tensor) -> list[Tensor]:
    """NonMaxSuppression, whose list of survivors is scattered back to a fixed shape."""
    limits = spec.thresholds
    if limits.agnostic:
        table = ops("Unsqueeze", scores, [1])
    else:
        table = ops("Transpose", _per_class(ops, spec, scores, classes), perm=[0, 2, 1])
    kept = ops("NonMaxSuppression", boxes, table, [limits.max_det], [float(limits.iou)], [float(limits.conf)])
    where = ops("Gather", kept, [0, 2], axis=1)
    survivors = ops("ScatterND", ops("Mul", scores, 0.0), where, ops("GatherND", scores, where))
    best, order = ops("TopK", survivors, [min(limits.max_det, spec.candidates)], axis=1, outputs=2)
    boxes = ops("GatherElements", boxes, ops("Tile", ops("Unsqueeze", order, [2]), [1, 1, 4]), axis=1)
    return _cut(ops, spec, boxes, best, ops("GatherElements", classes, order, axis=1))


def _cut(ops: Ops, spec: Spec, boxes: Tensor, scores: Tensor, classes: Tensor) -> list[Tensor]:
    """The first `max_det` of rows that are in order, with zeros in those that do not pass the threshold."""
    rank = np.arange(spec.thresholds.max_det)
    boxes, scores, classes = (
        ops("Gather", tensor, np.minimum(rank, spec.candidates - 1), axis=1) for tensor in (boxes, scores, classes)
    )
    floor = np.where(rank < spec.candidates, spec.thresholds.conf, 2).astype(np.float32)
    valid = ops.cast(ops("Greater", scores, floor[None]), np.float32)
    return [
        ops.cast(ops.reduce("ReduceSum", valid, 1, keepdims=True), np.int32),
        ops("Mul", boxes, ops("Unsqueeze", valid, [2])),
        ops("Mul", scores, valid),
        ops("Mul", classes, ops.cast(valid, np.int32)),
    ]
