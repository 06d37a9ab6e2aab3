"""Skipping work on the CPU: a head's branches for boxes, keypoints and masks matter only where something scores.

Each of them gets the rectangle of its map that holds the candidates above the threshold. Those candidates come out as
before; the others, which nothing uses, do not.
"""

import numpy as np
import onnx

from pipeline.graph.ops import Node, Ops, Tensor, activated_convolution, geometry, gs, producer, to_graph, to_model

MIN_SCORE = "min_score"  # the input that takes the threshold: FP32 [1]


def crop_branches(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` ends at the candidates. It gains the input `MIN_SCORE`, which only a head like YOLOv8's uses."""
    graph = to_graph(model)
    min_score = gs.Variable(MIN_SCORE, np.float32, [1])
    graph.inputs.append(min_score)
    sigmoid = _upstream(graph.outputs[1], "Identity", "Sigmoid")
    if sigmoid is None or (top := producer(sigmoid.inputs[0], "TopK")) is None:
        return to_model(graph)
    ops, index = Ops(graph), top.outputs[1]
    passing = ops("Greater", graph.outputs[1], min_score)
    picks = [pick for add in index.outputs if add.op == "Add" for pick in add.outputs[0].outputs if pick.op == "Gather"]
    for pick in picks:
        branches = [_branch(level) for level in _maps(pick.inputs[0])]
        cell = index
        for nodes in branches if all(branches) else ():
            size = ops.slice(ops("Shape", nodes[0].inputs[0]), 2, 4, axis=0)
            area = ops("ReduceProd", size)
            own = ops("And", passing, ops("And", ops("Greater", cell, -1), ops("Less", cell, area)))
            _crop(ops, nodes, size, ops("Compress", cell, ops("Reshape", own, [-1])))
            cell = ops("Sub", cell, area)
    return to_model(graph)


def _crop(ops: Ops, nodes: list[Node], size: Tensor, cells: Tensor) -> None:
    """Run `nodes` around `cells`, which count row by row in a map of `size`, and fill the rest with zeros."""
    margin, width = sum(max(geometry(node)[2]) for node in nodes), ops.slice(size, 1, 2)
    places = ops("Reshape", ops.concat([ops("Div", cells, width), ops("Mod", cells, width)]), [2, -1])
    # The added column keeps the rectangle from being empty.
    last = ops.reduce("ReduceMax", ops.concat([places, np.zeros((2, 1), np.int64)]), 1)
    first = ops.reduce("ReduceMin", ops.concat([places, ops("Unsqueeze", last, [1])]), 1)
    start, stop = ops("Max", ops("Sub", first, margin), 0), ops("Min", ops("Add", last, margin + 1), size)
    nodes[0].inputs[0] = ops("Slice", nodes[0].inputs[0], start, stop, [2, 3])
    whole, part = nodes[-1].outputs[0], gs.Variable(ops.name("part"))
    nodes[-1].outputs[0] = part
    padded = ops("Pad", part, ops.concat([[0, 0], start, [0, 0], ops("Sub", size, stop)]))
    padded.inputs[0].outputs[0] = whole


def _maps(rows: Tensor) -> list[Tensor]:
    """The maps [B,C,H,W] whose cells, level by level, are the rows [B*A,C]."""
    joined = _upstream(rows, "Reshape", "Concat")
    turns = [_upstream(part, "Reshape", "Transpose") for part in joined.inputs] if joined else []
    maps = [turn.inputs[0] for turn in turns if turn and turn.attrs.get("perm") == [0, 2, 3, 1]]
    whole = len(maps) == len(turns) and all(level.shape and level.shape[1] == rows.shape[1] for level in maps)
    return maps if whole else []


def _branch(level: Tensor) -> list[Node]:
    """The convolutions that keep a map's size and serve only `level`, first to last."""
    found: list[Node] = []
    conv = producer(level, "Conv") if sum(node.op != "Shape" for node in level.outputs) == 1 else None
    while conv and _keeps_size(conv) and (not found or _feeds_only(conv, found[0])):
        found.insert(0, conv)
        conv = activated_convolution(conv.inputs[0])
    return found


def _feeds_only(node: Node, target: Node) -> bool:
    """Whether every way on from `node` leads into `target`, with no convolution between."""
    readers = [reader for reader in node.outputs[0].outputs if reader is not target]
    return bool(node.outputs[0].outputs) and all(r.op != "Conv" and _feeds_only(r, target) for r in readers)


def _keeps_size(node: Node) -> bool:
    if node.attrs.get("auto_pad", "NOTSET") != "NOTSET" or node.inputs[1].shape is None:
        return False
    size, strides, pads, dilations = geometry(node)
    return strides == dilations == [1, 1] and [2 * pad + 1 for pad in pads] == size * 2


def _upstream(tensor: Tensor, *kinds: str) -> Node | None:
    """The far end of a chain of nodes of these kinds that makes `tensor`, if nothing branches off it."""
    node = None
    for kind in kinds:
        if len(tensor.outputs) > 1 or (node := producer(tensor, kind)) is None:
            return None
        tensor = node.inputs[0]
    return node
