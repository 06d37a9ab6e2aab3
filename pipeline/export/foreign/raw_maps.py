"""Cutting the head of YOLOv8 and its kin at its last convolutions, so that the export is that of its checkpoint.

The file decodes every anchor into a table. Our own head decodes only the candidates, and lets the rest run in FP16.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

import onnx

from pipeline.errors import PipelineError
from pipeline.export.candidates import add_candidates
from pipeline.export.check import Reference, check
from pipeline.export.foreign.anatomy import RESHAPING, last_operator
from pipeline.export.heads.base import Head, Network
from pipeline.export.heads.distances import DistanceHead
from pipeline.export.heads.pairs import OneToOneHead
from pipeline.export.heads.tables import TableHead
from pipeline.export.heads.tasks import AngleHead, KeypointHead, MaskHead
from pipeline.graph.ops import Graph, Node, Tensor, producer, to_graph, to_model
from pipeline.spec import Canvas, Origin, Thresholds

# No threshold or limit is among them: one that the test pictures do not reach would be lost unseen.
_DECODING = RESHAPING | {"Concat", "Split", "Slice", "Add", "Sub", "Mul", "Div", "Sigmoid", "Softmax", "Cos", "Sin"}


def cut_at_raw_maps(network: Network, table: TableHead, reference: Reference) -> None:
    """Give `network` our head, on the maps from which `table` is decoded.

    The maps do not say how they are decoded, so each of Ultralytics' ways is tried. If none gives the results of
    `reference`, as with a head that somebody has changed, the network stays as it is.
    """
    is_plain = table.objectness is None and table.background < 0 and table.coding.limit is None
    if not is_plain or table.end_to_end != table.keeps_pairs:
        return
    model = _ending_at_maps(network.graph, table)
    if model is None:
        return

    graph = to_graph(model)
    for number, head in enumerate(_possible_heads(graph, table, network.canvas)):
        copy = to_graph(model)  # a trial uses its graph up
        trial = replace(network, graph=copy, head=_possible_heads(copy, table, network.canvas)[number])
        if _gives_results_of(reference, trial):
            network.graph = graph
            network.head = head
            return


def _ending_at_maps(whole: Graph, table: TableHead) -> onnx.ModelProto | None:
    """The model with these outputs: the box maps, the class maps, the task's maps, and any mask prototypes."""
    graph = whole.copy()
    outputs = {tensor.name: tensor for tensor in graph.outputs}
    protos = [outputs.pop(table.protos)] if table.protos else []
    by_size = defaultdict(list)
    for tensor in _last_maps(list(outputs.values())):
        by_size[tuple(tensor.shape[2:])].append(tensor)
    levels = list(by_size.values())
    if {len(level) for level in levels} != {3 if table.further else 2}:
        return None
    box_maps, *others = zip(*levels, strict=True)
    if table.task == "obb":  # the boxes take the angles, before the table takes the classes
        others.reverse()
    graph.outputs = [*box_maps, *chain(*others), *protos]
    return to_model(graph)


def _last_maps(tables: list[Tensor]) -> list[Tensor]:
    """The last convolutions' outputs, in the order in which the tables take them. Empty for an unusual decoding."""
    maps = []
    seen = set()
    waiting = tables[::-1]
    while waiting:
        tensor = waiting.pop()
        node = producer(tensor)
        if node is None or tensor.name in seen:
            continue
        seen.add(tensor.name)
        if node.op in _DECODING or _is_mean_of_bins(node):
            waiting.extend(reversed(node.inputs))
        elif node.op == "Conv" and tensor.shape and all(isinstance(length, int) for length in tensor.shape[1:]):
            maps.append(tensor)
        else:
            return []
    return maps


def _is_mean_of_bins(node: Node) -> bool:
    """Whether a node is the fixed convolution that turns a distribution over bins into a distance."""
    return node.op == "Conv" and last_operator(node.inputs[0], skipping=RESHAPING) == "Softmax"


def _possible_heads(graph: Graph, table: TableHead, canvas: Canvas) -> list[Head]:
    """The heads that fit the outputs of `_ending_at_maps`."""
    levels = len(graph.outputs) // (3 if table.further else 2)
    box_maps = graph.outputs[:levels]
    class_maps = graph.outputs[levels : 2 * levels]
    maps = graph.outputs[2 * levels : 3 * levels]
    classes = table.scores.columns
    bins = box_maps[0].shape[1] // 4
    strides = [canvas.height // level.shape[2] for level in box_maps]
    boxes = DistanceHead(box_maps, class_maps, strides, classes, bins, canvas)
    channels = [4 * bins] * levels + [classes] * levels + [table.further.columns if table.further else 0] * len(maps)
    if [level.shape[1] for level in (*box_maps, *class_maps, *maps)] != channels:
        return []
    if boxes.anchors(canvas.height, canvas.width) != table.boxes.rows:
        return []

    heads: list[Head] = [boxes]
    if table.task == "segment":
        heads = [MaskHead(boxes, maps, graph.outputs[-1])]
    elif table.task == "pose":
        points = table.extras // 3
        columns = 2 if table.flat_points else 3
        heads = [KeypointHead(boxes, maps, points, columns, gain, shift) for gain, shift in ((2.0, -0.5), (1.0, 0.0))]
    elif table.task == "obb":
        heads = [AngleHead(boxes, maps, in_radians) for in_radians in (False, True)]
    if table.end_to_end:
        return [OneToOneHead(head, class_maps, classes) for head in heads]
    return heads


def _gives_results_of(reference: Reference, network: Network) -> bool:
    model, spec = add_candidates(network, Thresholds(), "runtime", Origin("", ""))
    try:
        check(model, spec, reference)
    except PipelineError:
        return False
    return True
