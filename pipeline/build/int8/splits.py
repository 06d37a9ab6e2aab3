"""A rewrite that pays only in INT8, where TensorRT's copies take several times as long as its 1x1 convolutions."""

import numpy as np
import onnx

from pipeline.build.int8.placement import activated_convolution
from pipeline.graph import Ops, gs, producer, replace, to_graph, to_model


def divide_convolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make a convolution whose channels are split into one for each part, which writes straight into its Concat."""
    graph = to_graph(model)
    ops = Ops(graph)
    for split in [node for node in graph.nodes if node.op == "Split" and node.attrs.get("axis") == 1]:
        whole = split.inputs[0]
        conv, last = activated_convolution(whole), producer(whole)
        joins = [node for node in whole.outputs if node is not split]
        if (
            conv is None
            or last is None
            or conv.attrs.get("group", 1) != 1
            or not all(isinstance(tensor, gs.Constant) for tensor in (*conv.inputs[1:], *split.inputs[1:]))
            or not all(node.op == "Concat" and node.attrs["axis"] == 1 for node in joins)
        ):
            continue
        cuts = np.cumsum(split.inputs[1].values)[:-1] if split.inputs[1:] else len(split.outputs)
        parts = []
        for number, weights in enumerate(zip(*(np.split(w.values, cuts) for w in conv.inputs[1:]), strict=True)):
            part = ops("Conv", conv.inputs[0], *weights, **conv.attrs)
            part.inputs[0].name = f"{conv.name or conv.outputs[0].name}.part{number}"
            if last.op == "Mul":
                part = ops("Mul", part, ops("Sigmoid", part))
            elif last is not conv:
                part = ops(last.op, part, **last.attrs)
            replace(split.outputs[number], part)
            parts.append(part)
        for join in joins:
            join.inputs = [part for tensor in join.inputs for part in (parts if tensor is whole else [tensor])]
    return to_model(graph)
