"""Freeing the batch size of a transformer, where the batch is not always a tensor's first axis.

Attention puts the queries before the batch, and merges the batch with its heads or windows into one axis. So the
batch is followed from the input through each node.
"""

import math
from typing import NamedTuple

import onnx

from pipeline.export.foreign.batch import free_resize, with_free_input
from pipeline.graph.ops import Node, Ops, Tensor, gs, to_graph
from pipeline.graph.patterns import constant_value

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Where", "MatMul", "And", "Or", "Greater", "Less"}
_NOT_BROADCASTING = {"Concat", "GatherElements", "GridSample"}  # their inputs must agree in the batch's axis


class _Place(NamedTuple):
    """Where the batch is in a tensor: along `axis`, which runs through the whole batch `rounds` times."""

    axis: int
    rounds: int = 1


class _LostBatchError(Exception):
    """The batch cannot be followed through a node."""


def follow_batch(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Rewrite a simplified model for any batch size. None if the batch cannot be followed.

    A batch of one leaves some places open to guessing, so only `gives_same_results` can tell if the result is right.
    """
    graph = to_graph(model).toposort()
    ops = Ops(graph)
    batch = graph.inputs[0].shape[0]
    places = {graph.inputs[0].name: _Place(0)}
    try:
        for node in list(graph.nodes):
            batched = [tensor for tensor in node.inputs if tensor.name in places]
            if not batched:
                continue
            data = batched[0]
            place = _place_after(node, data, places[data.name], batch)
            _free_node(ops, node, data, place, batch)
            places.update((output.name, place) for output in node.outputs)
    except _LostBatchError:
        return None
    return with_free_input(graph)


def _shape(tensor: Tensor) -> list[int]:
    if tensor.shape is None or not all(isinstance(length, int) for length in tensor.shape):
        raise _LostBatchError
    return list(tensor.shape)


def _place_after(node: Node, data: Tensor, place: _Place, batch: int) -> _Place:
    """The batch's place in a node's outputs, from its place in the input `data`."""
    before = _shape(data)
    after = _shape(node.outputs[0])
    axis = place.axis
    if node.op in ("Reshape", "Flatten"):
        return _place_in(node.outputs[0], math.prod(before[:axis]) * place.rounds, batch)
    if node.op == "Transpose":
        axis = list(node.attrs.get("perm", reversed(range(len(before))))).index(axis)
    elif node.op == "Unsqueeze":
        added = _axes(node, len(after))
        axis = [index for index in range(len(after)) if index not in added][axis]
    elif node.op == "Squeeze" or (node.op.startswith("Reduce") and len(after) < len(before)):
        axis -= sum(removed < axis for removed in _axes(node, len(before)))
    elif node.op == "Gather":
        gathered = node.attrs.get("axis", 0) % len(_shape(node.inputs[0]))
        if data is not node.inputs[0]:
            axis += gathered
        elif gathered < axis:
            axis += len(after) - len(before)
    elif len(after) > len(before):  # broadcasting adds axes in front
        axis += len(after) - len(before)
    if not 0 <= axis < len(after) or after[axis] % batch:
        raise _LostBatchError
    return _Place(axis, place.rounds)


def _axes(node: Node, rank: int) -> list[int]:
    """The axes that a node adds or removes, counted from the front."""
    axes = constant_value(node.inputs[1]) if len(node.inputs) > 1 else node.attrs.get("axes")
    if axes is None:
        raise _LostBatchError
    return [int(axis) % rank for axis in axes]


def _place_in(tensor: Tensor, rounds: int, batch: int) -> _Place:
    """The batch's place in a tensor whose elements, in their order, run through the whole batch `rounds` times.

    A batch of one fits on either side of a boundary between axes. It takes an axis of length one if there is one,
    else it leads the next axis, as in [batch * heads, ...]. It never joins the last axis, which holds the features.
    """
    shape = _shape(tensor)
    # Results of several layers are stacked along an axis of length one, or picked from it.
    readers = [node for node in tensor.outputs if node.op in ("Concat", "Gather")]
    stacking = {node.attrs.get("axis", 0) % len(shape) for node in readers}
    places = []
    for axis, length in enumerate(shape):
        rounds_here, rest = divmod(rounds, math.prod(shape[:axis]))
        if rest == 0 and length % (rounds_here * batch) == 0 and axis not in stacking:
            places.append(_Place(axis, rounds_here))
    if not places:
        raise _LostBatchError
    own_axes = [place for place in places if shape[place.axis] == batch]
    before_features = [place for place in places if place.axis < len(shape) - 1]
    if own_axes:
        return own_axes[0]
    return (before_features or places)[-1]


def _free_node(ops: Ops, node: Node, data: Tensor, place: _Place, batch: int) -> None:
    """Take the batch size out of a node's constants. `place` is the batch's in its output."""
    shape = _shape(node.outputs[0])
    if node.op in ("Reshape", "Flatten"):
        shape[place.axis] = -1
        node.op = "Reshape"
        node.attrs = {}
        node.inputs = [data, ops.constant(shape)]
    elif node.op == "Expand":
        shape[place.axis] = 1
        node.inputs[1] = ops.constant(shape)
    elif node.op == "Resize":
        free_resize(ops, node, data, shape)
    elif node.op in _BROADCASTING | _NOT_BROADCASTING:
        from_end = place.axis - len(shape)
        for index, tensor in enumerate(node.inputs):
            if isinstance(tensor, gs.Constant):
                node.inputs[index] = _for_any_batch(ops, node, tensor, data, from_end, batch)


def _for_any_batch(ops: Ops, node: Node, constant: Tensor, data: Tensor, axis: int, batch: int) -> Tensor:
    """A constant that fits `data` at any batch size. `axis` is the batch's, counted from the end."""
    values = constant.values
    is_weight = node.op == "MatMul" and axis >= -2
    if is_weight or values.ndim < -axis:
        return constant
    length = values.shape[axis]
    broadcasts = node.op in _BROADCASTING
    if broadcasts and length == 1:
        return constant

    share = values.take(range(length // batch), axis)
    first = values.take([0], axis)
    if (values == first).all():
        share = first
    if broadcasts and share.shape[axis] == 1:
        return ops.constant(share)
    wanted = ops("Gather", ops("Shape", data), [len(data.shape) + axis])
    repeats = [ops.constant([1]) for _ in values.shape]
    repeats[axis] = ops("Div", wanted, [share.shape[axis]])
    return ops("Tile", share, ops.concat(repeats, axis=0))
