"""Stand-ins for an engine on the CPU: FP16's rounding, and the faults that verification has to catch."""

from dataclasses import replace

import numpy as np

from pipeline.backends.base import BackendOptions
from pipeline.backends.onnxruntime.backend import OnnxBackend
from pipeline.build.precision import to_half
from pipeline.graph import onnxfile
from pipeline.graph.ops import Ops, gs, to_graph, to_model


def candidates(path):
    model, spec = onnxfile.load(path)
    return onnxfile.detach_tail(model, spec), spec


def rounded_to_half(model):
    """The FP32 graph with FP16 weights, and each tensor of the FP16 part rounded. `to_half` says which those are.

    On that function's own graph, ONNX Runtime would compute in FP32 from the first layer to the last.
    """
    typed = to_graph(to_half(model)).tensors()
    graph = to_graph(model)
    ops = Ops(graph)
    for node in list(graph.nodes):
        output = node.outputs[0]
        if output.name not in typed or typed[output.name].dtype != np.float16 or node.op == "TopK":
            continue
        if node.op in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
            for tensor in node.inputs:
                if isinstance(tensor, gs.Constant):
                    tensor.values = tensor.values.astype(np.float16).astype(np.float32)
        elif node.op not in (
            "Add",
            "Mul",
            "Div",
            "Sub",
            "Sigmoid",
            "Softmax",
            "LayerNormalization",
            "DequantizeLinear",
        ):
            continue
        node.outputs[0] = gs.Variable(ops.name("unrounded"))
        ops.cast(ops.cast(node.outputs[0], np.float16), np.float32).inputs[0].outputs[0] = output
    return to_model(graph)


def _convolution(graph, share):
    """The convolution at this share of the way through the network."""
    convolutions = [node for node in graph.nodes if node.op == "Conv" and isinstance(node.inputs[1], gs.Constant)]
    return convolutions[int(share * len(convolutions))]


def with_corrupted_weight(model, share=0.2):
    """One number of one convolution is 20 times the largest of the others."""
    graph = to_graph(model)
    weights = _convolution(graph, share).inputs[1]
    values = weights.values.copy()
    values.flat[values.size // 3] = 20 * abs(values).max()
    weights.values = values
    return to_model(graph)


def with_wrong_rewrite(model, share=0.3):
    """One convolution takes the halves of its input in the wrong order, as after a mistake with a Concat."""
    graph = to_graph(model)
    weights = _convolution(graph, share).inputs[1]
    axis = 1 if weights.shape[1] > 1 else 0
    weights.values = np.roll(weights.values, weights.shape[axis] // 2, axis=axis)
    return to_model(graph)


def with_overflow(model, share=0.2):
    """The same function in FP32, but one tensor is scaled far past FP16's range and back."""
    graph = to_graph(model)
    ops = Ops(graph)
    convolution = _convolution(graph, share)
    output = convolution.outputs[0]
    channels = convolution.inputs[1].shape[0]
    convolution.outputs[0] = scaled = gs.Variable(ops.name("unscaled"))
    identity = np.eye(channels, dtype=np.float32)[..., None, None]
    for factor in (2.0**10, 2.0**10, 2.0**-10, 2.0**-10):
        # The Max keeps an optimiser from merging the factors, and changes nothing.
        scaled = ops("Conv", ops("Max", scaled, ops("Neg", ops("Abs", scaled))), identity * factor, kernel_shape=[1, 1])
    scaled.inputs[0].outputs[0] = output
    return to_model(graph)


def as_engine(model, spec, path, batch=2):
    """A graph that ends at the candidates, loaded as a back end that keeps to the thresholds that `spec` bakes in."""
    onnxfile.save(model, spec, path)
    backend = OnnxBackend(path, BackendOptions(batch=spec.fixed_batch or batch))
    backend.spec = replace(backend.spec, tail=spec.tail)
    return backend
