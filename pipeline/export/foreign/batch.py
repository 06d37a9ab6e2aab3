"""Freeing the batch size of a graph that was exported for one."""

import numpy as np
import onnx

from pipeline.errors import PipelineError
from pipeline.export.check import probe_pictures
from pipeline.graph.inference import open_session
from pipeline.graph.ops import Node, Ops, Tensor, gs, to_graph, to_model
from pipeline.spec import INPUT


def freed(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model as it would be if the batch led every tensor's axes. Only `agrees` can tell if that is so."""
    graph = to_graph(model)
    ops, batch = Ops(graph), graph.inputs[0].shape[0]
    for node in list(graph.nodes):
        shape = node.outputs[0].shape
        if shape and all(isinstance(side, int) for side in shape):
            _free(ops, node, list(shape), batch)
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Variable):
            tensor.shape = ["batch", *tensor.shape[1:]] if tensor.name == INPUT else None
    return to_model(graph)


def _free(ops: Ops, node: Node, shape: list[int], batch: int) -> None:
    data = next((tensor for tensor in node.inputs if isinstance(tensor, gs.Variable) and tensor.name), None)
    if data is None:  # quantised weights
        return

    def sized(sides: list[int]) -> Tensor:
        return ops.concat([ops.slice(ops("Shape", data), 0, 1, axis=0), ops.constant(sides)], axis=0)

    if node.op == "Reshape":
        node.inputs[1] = ops.constant([-1, *shape[1:]])
    elif node.op == "Resize" and len(node.inputs) == 4 and data.shape and len(node.attrs.get("axes", shape)) == 4:
        scales = np.divide(shape, data.shape)
        if (scales % 1 == 0).all():
            node.inputs = [*node.inputs[:2], ops.constant(scales)]
        else:
            node.inputs[3] = sized(shape[1:])
    elif node.op == "Expand" and data.shape and len(data.shape) == len(shape) and data.shape[0] == shape[0]:
        node.inputs[1] = ops.constant([1, *shape[1:]])
    elif node.op in ("Concat", "Add", "Sub", "Mul", "Div") and shape[0] == batch:
        for index, tensor in enumerate(node.inputs):
            values = tensor.values if isinstance(tensor, gs.Constant) else None
            if values is not None and values.ndim == len(shape) and (values == values[:1]).all():
                one = ops.constant(values[:1])
                node.inputs[index] = ops("Expand", one, sized(list(values.shape[1:]))) if node.op == "Concat" else one


def agrees(free: onnx.ModelProto, fixed: onnx.ModelProto, batch: int, size: tuple[int, int]) -> bool:
    """Whether `free`, on batches of other sizes and in another order, gives each image what `fixed` gives it."""
    images = probe_pictures(max(batch, 2), *size)
    runner = open_session(fixed)
    runs = [runner.run(None, {INPUT: images[start : start + batch]}) for start in range(0, len(images), batch)]
    wanted = [np.concatenate(parts) for parts in zip(*runs, strict=True)]
    try:
        runner = open_session(free)
    except PipelineError:
        return False
    for picks in ([1, 0, 1], [0]):
        try:
            found = runner.run(None, {INPUT: images[picks]})
        except Exception:  # ONNX Runtime's errors share no narrower base
            return False
        for ours, theirs in zip(found, wanted, strict=True):
            if len(theirs) != len(images) or ours.shape != theirs[picks].shape:
                return False
            if not np.allclose(ours, theirs[picks], rtol=1e-3, atol=1e-5 * min(abs(theirs).max(), 100)):
                return False
    return True
