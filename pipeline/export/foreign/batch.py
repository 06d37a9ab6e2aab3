"""Freeing the batch size of a graph that was exported for one."""

import numpy as np
import onnx

from pipeline.graph.inference import open_session
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, to_graph, to_model
from pipeline.spec import INPUT

_TRIAL_BATCHES = ([1, 0, 1], [0])  # of test pictures, by their number: other sizes, and another order


def free_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite a model for any batch size, assuming that the batch is every tensor's first axis.

    Only `gives_same_results` can tell if that is so.
    """
    graph = to_graph(model)
    ops = Ops(graph)
    batch = graph.inputs[0].shape[0]
    for node in list(graph.nodes):
        shape = node.outputs[0].shape
        if shape and all(isinstance(length, int) for length in shape):
            _free_node(ops, node, list(shape), batch)
    return with_free_input(graph)


def with_free_input(graph: Graph) -> onnx.ModelProto:
    """The model of a graph, with any batch size declared for its input and no other shape."""
    for tensor in graph.tensors().values():
        if tensor.name == INPUT:
            tensor.shape = ["batch", *tensor.shape[1:]]
        elif isinstance(tensor, gs.Variable):
            tensor.shape = None
    return to_model(graph)


def _free_node(ops: Ops, node: Node, shape: list[int], batch: int) -> None:
    """Take the batch size out of the constants of a node whose output has `shape`."""
    computed = [tensor for tensor in node.inputs if isinstance(tensor, gs.Variable) and tensor.name]
    if not computed:  # quantised weights
        return
    data = computed[0]
    if node.op == "Reshape":
        node.inputs[1] = ops.constant([-1, *shape[1:]])
    elif node.op == "Resize":
        free_resize(ops, node, data, shape)
    elif node.op == "Expand":
        if data.shape and len(data.shape) == len(shape) and data.shape[0] == shape[0]:
            node.inputs[1] = ops.constant([1, *shape[1:]])
    elif node.op in ("Concat", "Add", "Sub", "Mul", "Div") and shape[0] == batch:
        _free_repeated_constants(ops, node, data, rank=len(shape))


def free_resize(ops: Ops, node: Node, data: Tensor, shape: list[int]) -> None:
    """Replace the sizes of a Resize by scales if those are whole, else by sizes that follow the batch."""
    has_sizes = len(node.inputs) == 4
    if not (has_sizes and data.shape and len(node.attrs.get("axes", shape)) == 4):
        return
    scales = np.divide(shape, data.shape)
    if (scales % 1 == 0).all():
        node.inputs = [*node.inputs[:2], ops.constant(scales)]
    else:
        node.inputs[3] = _batched_shape(ops, data, shape[1:])


def _free_repeated_constants(ops: Ops, node: Node, data: Tensor, rank: int) -> None:
    """Cut constants that repeat for each image down to one. Arithmetic broadcasts that; a Concat needs it expanded."""
    for index, tensor in enumerate(node.inputs):
        if not isinstance(tensor, gs.Constant):
            continue
        values = tensor.values
        if values.ndim != rank or not (values == values[:1]).all():
            continue
        replacement = ops.constant(values[:1])
        if node.op == "Concat":
            replacement = ops("Expand", replacement, _batched_shape(ops, data, list(values.shape[1:])))
        node.inputs[index] = replacement


def _batched_shape(ops: Ops, data: Tensor, per_image: list[int]) -> Tensor:
    """A shape that starts with the batch size of `data`."""
    batch = ops.slice(ops("Shape", data), 0, 1, axis=0)
    return ops.concat([batch, ops.constant(per_image)], axis=0)


def gives_same_results(
    free: onnx.ModelProto, fixed: onnx.ModelProto, batch: int, images: np.ndarray, any_row_order: bool = False
) -> bool:
    """Whether `free`, in batches of other sizes and in another order, gives each image what `fixed` gives it.

    `images` are whole batches of `fixed`, and at least two. `any_row_order` is for outputs [B,queries,...] whose
    queries are picked by rank, so that rounding can swap two.
    """
    session = open_session(fixed)
    runs = [session.run(None, {INPUT: part}) for part in np.split(images, len(images) // batch)]
    wanted = [np.concatenate(parts) for parts in zip(*runs, strict=True)]
    if any(len(output) != len(images) for output in wanted):
        return False
    try:
        session = open_session(free)
        trials = [session.run(None, {INPUT: images[numbers]}) for numbers in _TRIAL_BATCHES]
    except Exception:  # ONNX Runtime's errors share no narrower base
        return False
    for numbers, found in zip(_TRIAL_BATCHES, trials, strict=True):
        for ours, theirs in zip(found, wanted, strict=True):
            tolerance = 1e-5 * min(abs(theirs).max(), 100)
            expected = theirs[numbers]
            if ours.shape != expected.shape:
                return False
            if any_row_order:
                ours = np.sort(ours, axis=1)
                expected = np.sort(expected, axis=1)
            if not np.allclose(ours, expected, rtol=1e-3, atol=tolerance):
                return False
    return True
