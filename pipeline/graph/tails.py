"""The end of a graph: from the candidates to `num_dets`, `det_boxes`, `det_scores` and `det_classes`."""

from typing import NamedTuple

import numpy as np
import onnx

from pipeline.graph.ops import Ops, Tensor, gs, to_model
from pipeline.spec import DETECTIONS, RAN_OUT, Spec, output_layouts

PLUGIN = "EfficientNMS_TRT"


class _Rows(NamedTuple):
    """The tensors that a tail reads: for each image, rows in the order of their scores."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor


class _Outputs(NamedTuple):
    """The tensors that a tail yields, in the order of `DETECTIONS`."""

    counts: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor


def attach_tail(model: onnx.ModelProto, spec: Spec, for_engine: bool = False) -> onnx.ModelProto:
    """Append `spec.tail` to a graph that ends at the candidates.

    `for_engine` settles ties by rank, and makes the last score `RAN_OUT` where the candidates ran out before the
    detections did. That row is padding in just this case, so no fifth output is needed, which plain clients would not
    bind.
    """
    if spec.tail == "runtime":
        return model
    graph = gs.import_onnx(model)
    ops = Ops(graph)
    candidates = _Rows(*graph.outputs)
    if spec.end_to_end:
        outputs = _cut(ops, spec, candidates)
    elif spec.tail == "onnx":
        outputs = _standard_nms(ops, spec, candidates)
    elif for_engine:
        outputs = _plugin_nms_by_rank(ops, spec, candidates)
    else:
        outputs = _plugin_nms(ops, spec, candidates, spec.thresholds.conf)
    if for_engine and spec.candidates < spec.anchors:
        outputs = _flag_running_out(ops, spec, candidates, outputs)
    for output, (name, layout) in zip(outputs, output_layouts(spec, DETECTIONS).items(), strict=True):
        output.name = name
        output.dtype = np.dtype(layout.dtype)
        output.shape = [spec.fixed_batch or "batch", *layout.shape]
    graph.outputs = list(outputs)
    return to_model(graph)


def _flag_running_out(ops: Ops, spec: Spec, candidates: _Rows, outputs: _Outputs) -> _Outputs:
    """Set an image's last score to `RAN_OUT` if even its worst candidate passed, and there was room for more."""
    max_det = spec.thresholds.max_det
    worst = ops.slice(candidates.scores, spec.candidates - 1, spec.candidates)
    all_passed = ops("Greater", worst, float(spec.thresholds.conf))
    has_room = ops("Less", outputs.counts, np.int32(max_det))
    ran_out = ops.cast(ops("And", all_passed, has_room), np.float32)
    drop = np.zeros((1, max_det), np.float32)
    drop[0, -1] = -RAN_OUT  # from the 0 of padding
    outputs.scores.dtype = np.float32  # shape inference knows nothing of a plugin's outputs
    return outputs._replace(scores=ops("Sub", outputs.scores, ops("Mul", ran_out, drop)))


def _scores_by_class(ops: Ops, spec: Spec, rows: _Rows) -> Tensor:
    """[B,K,classes] with each row's score under its own class, and 0 elsewhere: NMS nodes are multi-label."""
    class_ids = np.arange(len(spec.names), dtype=np.int32)[None, None]
    is_own_class = ops("Equal", ops("Unsqueeze", rows.classes, [2]), class_ids)
    return ops("Mul", ops.cast(is_own_class, np.float32), ops("Unsqueeze", rows.scores, [2]))


def _plugin_nms(ops: Ops, spec: Spec, rows: _Rows, score_threshold: float) -> _Outputs:
    outputs = ops(
        PLUGIN,
        rows.boxes,
        _scores_by_class(ops, spec, rows),
        outputs=4,
        plugin_version="1",
        score_threshold=float(score_threshold),
        iou_threshold=_plugin_iou(spec.thresholds.iou),
        max_output_boxes=spec.thresholds.max_det,
        background_class=-1,
        score_activation=0,
        box_coding=0,
        class_agnostic=int(spec.thresholds.agnostic),  # always set: the plugin's creator keeps the last value
    )
    return _Outputs(*outputs)


def _plugin_iou(iou: float) -> float:
    """The next FP32 number above `iou`: the plugin suppresses at its threshold, and we only above ours.

    The plugin refuses 0, and a GPU may read a subnormal number as 0, so the result is never one of those.
    """
    above = np.nextafter(np.float32(iou), np.float32(np.inf))
    return float(max(above, np.finfo(np.float32).smallest_normal))


def _plugin_nms_by_rank(ops: Ops, spec: Spec, candidates: _Rows) -> _Outputs:
    """The plugin, given sort keys in place of the scores, because it orders equal scores by chance.

    Each rank has a key of its own, and a candidate below the threshold has 0. The keys of the survivors lead back to
    their ranks, and so to their scores.
    """
    ranks = np.arange(spec.candidates)
    # Consecutive FP16 numbers from 1024 on: they stay distinct in either precision, and are whole, so they can index.
    key_bits = np.float16(1024).view(np.int16) + ranks[::-1]
    keys = key_bits.astype(np.int16).view(np.float16).astype(np.float32)
    rank_of_key = np.zeros(int(keys[0]) + 1, np.int32)
    rank_of_key[keys.astype(int)] = ranks

    passes = ops.cast(ops("Greater", candidates.scores, float(spec.thresholds.conf)), np.float32)
    keyed = candidates._replace(scores=ops("Mul", passes, keys[None]))
    kept = _plugin_nms(ops, spec, keyed, score_threshold=0.5)  # any key but 0
    kept_ranks = ops("Gather", rank_of_key, ops.cast(kept.scores, np.int32))
    scores = ops("GatherElements", candidates.scores, kept_ranks, axis=1)
    return kept._replace(scores=ops("Min", kept.scores, scores))  # padding has the key 0; any other key tops a score


def _standard_nms(ops: Ops, spec: Spec, candidates: _Rows) -> _Outputs:
    """NonMaxSuppression, whose list of survivors is scattered back to a fixed shape."""
    limits = spec.thresholds
    if limits.agnostic:
        table = ops("Unsqueeze", candidates.scores, [1])
    else:
        table = ops("Transpose", _scores_by_class(ops, spec, candidates), perm=[0, 2, 1])
    settings = ([limits.max_det], [float(limits.iou)], [float(limits.conf)])
    kept = ops("NonMaxSuppression", candidates.boxes, table, *settings)  # rows of image, class and candidate
    positions = ops("Gather", kept, [0, 2], axis=1)
    zeros = ops("Mul", candidates.scores, 0.0)
    surviving_scores = ops("ScatterND", zeros, positions, ops("GatherND", candidates.scores, positions))
    scores, order = ops("TopK", surviving_scores, [min(limits.max_det, spec.candidates)], axis=1, outputs=2)
    boxes = ops("GatherElements", candidates.boxes, ops("Tile", ops("Unsqueeze", order, [2]), [1, 1, 4]), axis=1)
    classes = ops("GatherElements", candidates.classes, order, axis=1)
    return _cut(ops, spec, _Rows(boxes, scores, classes))


def _cut(ops: Ops, spec: Spec, rows: _Rows) -> _Outputs:
    """The first `max_det` rows, with zeros in those that do not pass the threshold."""
    ranks = np.arange(spec.thresholds.max_det, dtype=np.int64)
    # Where there are fewer candidates than that, the last one is repeated, and faces a threshold that no score passes.
    index = np.minimum(ranks, spec.candidates - 1)
    thresholds = np.where(ranks < spec.candidates, spec.thresholds.conf, 2).astype(np.float32)
    first = _Rows(*(ops("Gather", tensor, index, axis=1) for tensor in rows))
    passes = ops.cast(ops("Greater", first.scores, thresholds[None]), np.float32)
    return _Outputs(
        counts=ops.cast(ops.reduce("ReduceSum", passes, 1, keepdims=True), np.int32),
        boxes=ops("Mul", first.boxes, ops("Unsqueeze", passes, [2])),
        scores=ops("Mul", first.scores, passes),
        classes=ops("Mul", first.classes, ops.cast(passes, np.int32)),
    )
