"""The middle of every graph: from a network's raw outputs to the best boxes of each image."""

import numpy as np
import onnx

from pipeline.export.heads.base import Network, TopAnchors
from pipeline.graph.onnxfile import CANDIDATE_COUNT, detach_tail
from pipeline.graph.ops import Ops, gs, to_model
from pipeline.spec import MAX_CANDIDATES, Origin, Spec, Tail, Thresholds, output_layouts

_MIN_CANDIDATES = 1024
_LOW_CONF = 0.1  # below this, thousands of anchors pass
_ANCHORS_PER_OBJECT = 20  # an object lights up about ten; twice that leaves room for a crowd


def candidate_count(thresholds: Thresholds, tail: Tail, anchors: int, end_to_end: bool) -> int:
    """K: how many of an image's `anchors` are decoded and handed to the tail."""
    if tail == "runtime" or thresholds.conf < _LOW_CONF:  # a runtime tail may be given any threshold
        wanted = MAX_CANDIDATES
    elif end_to_end:
        wanted = thresholds.max_det
    else:
        wanted = _ANCHORS_PER_OBJECT * thresholds.max_det
    return min(max(wanted, _MIN_CANDIDATES), MAX_CANDIDATES, anchors)


def add_candidates(
    network: Network, thresholds: Thresholds, tail: Tail, origin: Origin
) -> tuple[onnx.ModelProto, Spec]:
    """The graph up to the boundary, and its description. Changes `network.graph`."""
    head = network.head
    canvas = network.canvas
    spec = Spec(
        family=network.family,
        names=network.names,
        canvas=canvas,
        candidates=candidate_count(thresholds, tail, head.anchors(*canvas.least), head.end_to_end),
        anchors=head.anchors(canvas.height, canvas.width),
        origin=origin,
        task=head.task,
        tail=tail,
        thresholds=thresholds,
        end_to_end=head.end_to_end,
        extras=head.extras,
        fixed_batch=network.fixed_batch,
    )

    ops = Ops(network.graph)
    count = gs.Constant(CANDIDATE_COUNT, np.array([spec.candidates], np.int64))
    found = head.decode(ops, TopAnchors(ops, head.rank(ops), count))
    tensors = (found.boxes, found.scores, ops.cast(found.classes, np.int32), found.extras, found.protos)
    outputs = []
    for tensor, (name, layout) in zip(tensors, output_layouts(spec, spec.boundary).items(), strict=False):
        output = ops("Identity", tensor)
        output.name = name
        output.dtype = np.dtype(layout.dtype)
        outputs.append(output)
    network.graph.outputs = outputs
    return detach_tail(to_model(network.graph), spec), spec
