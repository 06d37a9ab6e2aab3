"""Rewrites of a Concat that convolutions read. They are linear, so work can move from one side to the other."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from pipeline.build.rewrites.patterns import (
    channels,
    doubling,
    is_dense,
    joins_channels,
    set_weights,
    weights,
)
from pipeline.graph.ops import Graph, Node, Ops, Tensor, geometry, producer, replace


def fold_residuals(graph: Graph) -> None:
    """conv(concat(a, a + b)) is a convolution of concat(a, b): the sum needs no layer of its own."""
    ops = Ops(graph)
    for concat, conv, columns in _read_once(graph):
        places = dict(zip((tensor.name for tensor in concat.inputs), columns, strict=True))
        for tensor, own in zip(concat.inputs, columns, strict=True):
            for split in (node for node in tensor.outputs if node.op == "Split" and node.attrs.get("axis") == 1):
                places.update(
                    zip((part.name for part in split.outputs), _columns(split.outputs, own.start), strict=True)
                )
        total = concat.inputs[-1]
        add = producer(total, "Add")
        if not add or len(total.outputs) > 1 or any(channels(term) != channels(total) for term in add.inputs):
            continue
        for known, other in (add.inputs, add.inputs[::-1]):
            if known.name in places and other.name not in places and other.shape[2:] == known.shape[2:]:
                kernel, bias = weights(conv)
                kernel[:, places[known.name]] += kernel[:, columns[-1]]
                set_weights(ops, conv, kernel, bias)
                concat.inputs[-1] = other
                break


def distribute_convolutions(graph: Graph) -> None:
    """A 1x1 convolution of a Concat is a sum of convolutions, so parts that would be copied can stay where they are.

    A part that is enlarged first gets one transposed convolution for both steps.
    """
    ops = Ops(graph)
    for concat, conv, columns in _read_once(graph):
        if geometry(conv)[:3] != ([1, 1], [1, 1], [0, 0, 0, 0]):
            continue
        (kernel, bias), terms, rest = weights(conv), [], []
        for tensor, own in zip(concat.inputs, columns, strict=True):
            if resize := doubling(tensor):
                spread = np.tile(kernel[:, own].swapaxes(0, 1), (2, 2))
                terms.append(ops("ConvTranspose", resize.inputs[0], spread, kernel_shape=[2, 2], strides=[2, 2]))
            elif any(node.op == "Split" for node in tensor.outputs):
                terms.append(ops("Conv", tensor, kernel[:, own], **conv.attrs))
            else:
                rest.append((tensor, kernel[:, own]))
        if terms and rest:
            tensors, kernels = map(list, zip(*rest, strict=True))
            total = ops("Conv", ops.concat(tensors, axis=1), np.concatenate(kernels, axis=1), bias, **conv.attrs)
            total.inputs[0].name = f"{conv.name}.rest"
            for term in terms:
                total = ops("Add", total, term)
            total.dtype, total.shape = np.float32, conv.outputs[0].shape  # it may be a part of the next Concat
            replace(conv.outputs[0], total)


def copy_by_convolution(graph: Graph) -> None:
    """Where TensorRT would copy a part into a Concat, let a convolution do it: in INT8 that is four times as fast."""
    ops = Ops(graph)
    for concat in list(filter(joins_channels, graph.nodes)):
        if not (concat.outputs[0].outputs and all(map(is_dense, concat.outputs[0].outputs))):
            continue
        for index, part in enumerate(list(concat.inputs)):
            shared = any(node.op not in ("Conv", "Concat") for node in part.outputs)
            if shared or producer(part, "Resize") or producer(part, "MaxPool"):
                concat.inputs[index] = ops("Conv", part, np.eye(part.shape[1])[:, :, None, None], kernel_shape=[1, 1])
                concat.inputs[index].inputs[0].name = f"{concat.name}.copy{index}"


def _read_once(graph: Graph) -> Iterator[tuple[Node, Node, list[slice]]]:
    """Each such Concat, its convolution, and the channels of each of its inputs."""
    for concat in list(filter(joins_channels, graph.nodes)):
        readers = concat.outputs[0].outputs
        if len(readers) == 1 and is_dense(readers[0]):
            yield concat, readers[0], _columns(concat.inputs, 0)


def _columns(tensors: list[Tensor], start: int) -> list[slice]:
    edges = list(accumulate((channels(tensor) or 0 for tensor in tensors), initial=start))
    return list(map(slice, edges, edges[1:]))
