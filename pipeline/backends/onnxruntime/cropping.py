"""Skipping work on the CPU: a head's branches for boxes, keypoints and masks matter only where something scores.

Each of them gets the rectangle of its map that holds the candidates above the threshold. Those candidates come out as
before; the others, which nothing uses, do not.
"""

import numpy as np
import onnx

from pipeline.graph.ops import Node, Ops, Tensor, gs, producer, to_graph, to_model
from pipeline.graph.patterns import activated_convolution, conv_geometry, has_explicit_padding

MIN_SCORE = "min_score"  # the input that takes the threshold: FP32 [1]

Branch = list[Node]  # convolutions in a row, first to last


def crop_branches(model: onnx.ModelProto) -> onnx.ModelProto:
    """Crop the branches of a model that ends at the candidates.

    The model gains the input `MIN_SCORE`. A head that is not laid out as YOLOv8's stays whole and ignores it.
    """
    graph = to_graph(model)
    min_score = gs.Variable(MIN_SCORE, np.float32, [1])
    graph.inputs.append(min_score)
    scores = graph.outputs[1]
    anchors = _candidate_anchors(scores)
    if anchors is None:
        return to_model(graph)

    ops = Ops(graph)
    passing = ops("Greater", scores, min_score)
    for table in _tables_gathered_at(anchors):
        branches = [_branch(level) for level in _maps(table)]
        if all(branches):
            _crop_levels(ops, branches, anchors, passing)
    return to_model(graph)


def _candidate_anchors(scores: Tensor) -> Tensor | None:
    """The anchor of each candidate, [B,K], if the scores are just the sigmoid of a TopK's values."""
    sigmoid = _chain_start(scores, "Identity", "Sigmoid")
    if sigmoid is None:
        return None
    top_k = producer(sigmoid.inputs[0], "TopK")
    return None if top_k is None else top_k.outputs[1]


def _tables_gathered_at(anchors: Tensor) -> list[Tensor]:
    """The tables [B*A,C] from which the candidates' rows are taken, once each image's offset is added to `anchors`."""
    row_numbers = [node.outputs[0] for node in anchors.outputs if node.op == "Add"]
    return [node.inputs[0] for rows in row_numbers for node in rows.outputs if node.op == "Gather"]


def _crop_levels(ops: Ops, branches: list[Branch], anchors: Tensor, passing: Tensor) -> None:
    """Crop the branch of each level to the passing candidates on that level."""
    cells = anchors  # counted from the first cell of the current level
    for branch in branches:
        size = ops.slice(ops("Shape", branch[0].inputs[0]), 2, 4, axis=0)
        area = ops("ReduceProd", size)
        on_level = ops("And", ops("Greater", cells, -1), ops("Less", cells, area))
        wanted = ops("Reshape", ops("And", passing, on_level), [-1])
        _crop(ops, branch, size, ops("Compress", cells, wanted))
        cells = ops("Sub", cells, area)


def _crop(ops: Ops, branch: Branch, size: Tensor, cells: Tensor) -> None:
    """Run a branch only around `cells`, which count row by row in a map of `size`, and fill the rest with zeros."""
    margin = sum(max(conv_geometry(conv).pads) for conv in branch)
    width = ops.slice(size, 1, 2)
    rows = ops("Div", cells, width)
    columns = ops("Mod", cells, width)
    positions = ops("Reshape", ops.concat([rows, columns]), [2, -1])
    # One more position keeps the reductions, and the rectangle, from being empty.
    last = ops.reduce("ReduceMax", ops.concat([positions, np.zeros((2, 1), np.int64)]), 1)
    first = ops.reduce("ReduceMin", ops.concat([positions, ops("Unsqueeze", last, [1])]), 1)
    start = ops("Max", ops("Sub", first, margin), 0)
    stop = ops("Min", ops("Add", last, margin + 1), size)
    branch[0].inputs[0] = ops("Slice", branch[0].inputs[0], start, stop, [2, 3])

    # A Pad takes over the branch's output, so that its readers need no change.
    whole = branch[-1].outputs[0]
    cropped = gs.Variable(ops.name("part"))
    branch[-1].outputs[0] = cropped
    pads = ops.concat([[0, 0], start, [0, 0], ops("Sub", size, stop)])
    pad = ops("Pad", cropped, pads).inputs[0]
    pad.outputs[0] = whole


def _maps(table: Tensor) -> list[Tensor]:
    """The maps [B,C,H,W] whose cells, level by level, are the rows of a table [B*A,C]. Empty if there are none."""
    concat = _chain_start(table, "Reshape", "Concat")
    if concat is None:
        return []
    maps = []
    for part in concat.inputs:
        transpose = _chain_start(part, "Reshape", "Transpose")
        if transpose is None or transpose.attrs.get("perm") != [0, 2, 3, 1]:
            return []
        level = transpose.inputs[0]
        if not level.shape or level.shape[1] != table.shape[1]:
            return []
        maps.append(level)
    return maps


def _branch(level: Tensor) -> Branch:
    """The convolutions that keep a map's size and serve only to make `level`."""
    readers = [node for node in level.outputs if node.op != "Shape"]
    if len(readers) != 1:
        return []
    branch: Branch = []
    conv = producer(level, "Conv")
    while conv is not None and _keeps_size(conv):
        if branch and not _feeds_only(conv, branch[0]):
            break
        branch.insert(0, conv)
        conv = activated_convolution(conv.inputs[0])
    return branch


def _feeds_only(node: Node, target: Node) -> bool:
    """Whether every path from `node` leads into `target`, with no convolution between."""
    readers = node.outputs[0].outputs
    others = [reader for reader in readers if reader is not target]
    return bool(readers) and all(other.op != "Conv" and _feeds_only(other, target) for other in others)


def _keeps_size(conv: Node) -> bool:
    if not has_explicit_padding(conv) or conv.inputs[1].shape is None:
        return False
    geometry = conv_geometry(conv)
    is_centred = [2 * pad + 1 for pad in geometry.pads] == geometry.kernel * 2
    return is_centred and geometry.strides == [1, 1] and geometry.dilations == [1, 1]


def _chain_start(tensor: Tensor, *operators: str) -> Node | None:
    """Go back from `tensor` through nodes of these operators. Returns the last reached, if nothing branches off."""
    node = None
    for operator in operators:
        node = producer(tensor, operator)
        if node is None or len(tensor.outputs) > 1:
            return None
        tensor = node.inputs[0]
    return node
