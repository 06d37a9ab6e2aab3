"""The middle of every graph: from a network's raw outputs to the best boxes of each image."""

import numpy as np
import onnx

from pipeline import spec as specs
from pipeline.export.heads.base import Chosen, Network
from pipeline.graph.onnxfile import CANDIDATE_COUNT, detach_tail
from pipeline.graph.ops import Ops, gs, to_model
from pipeline.spec import MAX_CANDIDATES, Origin, Spec, Tail, Thresholds


def candidate_count(thresholds: Thresholds, tail: Tail, anchors: int, end_to_end: bool) -> int:
    """K. An object lights up about ten anchors, so twenty for each detection leave room for a crowd.

    A head that needs no NMS fires once for each object. Low thresholds let thousands of anchors through, and a
    runtime tail may be given any threshold.
    """
    per_detection = 1 if end_to_end else 20
    wanted = max(1024, per_detection * thresholds.max_det)
    if tail == "runtime" or thresholds.conf < 0.1:
        wanted = MAX_CANDIDATES
    return min(wanted, MAX_CANDIDATES, anchors)


def add_candidates(
    network: Network, thresholds: Thresholds, tail: Tail, origin: Origin
) -> tuple[onnx.ModelProto, Spec]:
    """The graph up to the boundary, and its description. Uses up `network.graph`."""
    graph, head, canvas = network.graph, network.head, network.canvas
    count = candidate_count(thresholds, tail, head.anchors(*canvas.least), head.end_to_end)
    spec = Spec(
        family=network.family,
        names=network.names,
        canvas=canvas,
        candidates=count,
        anchors=head.anchors(canvas.height, canvas.width),
        origin=origin,
        task=head.task,
        tail=tail,
        thresholds=thresholds,
        end_to_end=head.end_to_end,
        extras=head.extras,
        fixed_batch=network.fixed_batch,
    )

    ops = Ops(graph)
    found = head.decode(ops, Chosen(ops, head.rank(ops), gs.Constant(CANDIDATE_COUNT, np.array([count], np.int64))))
    tensors = (found.boxes, found.scores, ops.cast(found.classes, np.int32), found.extras, found.protos)
    graph.outputs = [ops("Identity", tensor) for tensor in tensors[: len(spec.boundary)]]
    for output, name in zip(graph.outputs, spec.boundary, strict=True):
        output.name, output.dtype = name, np.int32 if name == specs.CLASSES else np.float32
    return detach_tail(to_model(graph), spec), spec
