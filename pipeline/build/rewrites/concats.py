"""Rewrites of a Concat that convolutions read. They are linear, so work can move from one side to the other."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from pipeline.build.rewrites.maps import channel_count, is_channel_concat, is_channel_split
from pipeline.graph.ops import Graph, Node, Ops, Tensor, gs, producer, replace
from pipeline.graph.patterns import conv_geometry, conv_weights, is_plain_convolution, set_conv_weights

# The values of a Resize's coordinate_transformation_mode and nearest_mode with which doubling just repeats pixels.
_REPEATING_MODES = {
    ("asymmetric", "floor"),
    ("asymmetric", "round_prefer_floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


def fold_residuals(graph: Graph) -> None:
    """Turn conv(concat(a, a + b)) into a convolution of concat(a, b), so that the sum needs no layer of its own."""
    ops = Ops(graph)
    for concat, conv in _convolved_concats(graph):
        total = concat.inputs[-1]
        add = producer(total, "Add")
        if add is None or len(total.outputs) > 1:
            continue
        if any(channel_count(term) != channel_count(total) for term in add.inputs):
            continue
        joined = _channels_by_name(concat)
        for shortcut, branch in (add.inputs, add.inputs[::-1]):
            if shortcut.name in joined and branch.name not in joined and branch.shape[2:] == shortcut.shape[2:]:
                kernel, bias = conv_weights(conv)
                kernel[:, joined[shortcut.name]] += kernel[:, joined[total.name]]
                set_conv_weights(ops, conv, kernel, bias)
                concat.inputs[-1] = branch
                break


def distribute_convolutions(graph: Graph) -> None:
    """Turn a 1x1 convolution of a Concat into a sum of convolutions, so that parts which would be copied are not.

    A part that is upsampled first gets one transposed convolution for both steps.
    """
    ops = Ops(graph)
    for concat, conv in _convolved_concats(graph):
        geometry = conv_geometry(conv)
        if geometry.kernel == [1, 1] and geometry.strides == [1, 1] and not any(geometry.pads):
            _distribute(ops, concat, conv)


def _distribute(ops: Ops, concat: Node, conv: Node) -> None:
    kernel, bias = conv_weights(conv)
    terms = []
    remaining_parts = []
    remaining_kernels = []
    for part, channels in zip(concat.inputs, _channel_ranges(concat.inputs), strict=True):
        part_kernel = kernel[:, channels]
        small = _upsampled_from(part)
        if small is not None:
            repeated = np.tile(part_kernel.swapaxes(0, 1), (2, 2))
            terms.append(ops("ConvTranspose", small, repeated, kernel_shape=[2, 2], strides=[2, 2]))
        elif any(reader.op == "Split" for reader in part.outputs):
            terms.append(ops("Conv", part, part_kernel, **conv.attrs))
        else:
            remaining_parts.append(part)
            remaining_kernels.append(part_kernel)
    if not terms or not remaining_parts:
        return

    remainder = ops.concat(remaining_parts, axis=1)
    total = ops("Conv", remainder, np.concatenate(remaining_kernels, axis=1), bias, **conv.attrs)
    total.inputs[0].name = f"{conv.name}.rest"
    for term in terms:
        total = ops("Add", total, term)
    # The sum may be a part of the next Concat, whose channels must then be known.
    total.dtype = np.float32
    total.shape = conv.outputs[0].shape
    replace(conv.outputs[0], total)


def copy_by_convolution(graph: Graph) -> None:
    """Where TensorRT would copy a part into a Concat, let a convolution do it: in INT8 that is four times as fast."""
    ops = Ops(graph)
    for concat in _channel_concats(graph):
        readers = concat.outputs[0].outputs
        if not readers or not all(map(is_plain_convolution, readers)):
            continue
        for index, part in enumerate(list(concat.inputs)):
            if _would_be_copied(part):
                identity = np.eye(channel_count(part))[:, :, None, None]
                copy = ops("Conv", part, identity, kernel_shape=[1, 1])
                copy.inputs[0].name = f"{concat.name}.copy{index}"
                concat.inputs[index] = copy


def _would_be_copied(part: Tensor) -> bool:
    """Whether TensorRT cannot have this input of a Concat written straight into the Concat's memory."""
    if any(reader.op not in ("Conv", "Concat") for reader in part.outputs):
        return True
    return any(node.op in ("Resize", "MaxPool") for node in part.inputs)


def _channel_concats(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if is_channel_concat(node)]


def _convolved_concats(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each Concat of channels that only one plain convolution reads, with that convolution."""
    for concat in _channel_concats(graph):
        readers = concat.outputs[0].outputs
        if len(readers) == 1 and is_plain_convolution(readers[0]):
            yield concat, readers[0]


def _channel_ranges(tensors: list[Tensor], start: int = 0) -> list[slice]:
    """The channels that each of these tensors takes when they are joined, counted from `start`."""
    edges = accumulate(map(channel_count, tensors), initial=start)
    return [slice(first, stop) for first, stop in pairwise(edges)]


def _channels_by_name(concat: Node) -> dict[str, slice]:
    """Where in a Concat's output each input lies, and each part that a Split makes of an input."""
    ranges = _channel_ranges(concat.inputs)
    by_name = {tensor.name: channels for tensor, channels in zip(concat.inputs, ranges, strict=True)}
    for tensor, channels in zip(concat.inputs, ranges, strict=True):
        for split in filter(is_channel_split, tensor.outputs):
            names = [part.name for part in split.outputs]
            by_name.update(zip(names, _channel_ranges(split.outputs, channels.start), strict=True))
    return by_name


def _upsampled_from(tensor: Tensor) -> Tensor | None:
    """The map whose pixels a Resize repeats 2x2 times to make `tensor`, if `tensor` has only one reader."""
    resize = producer(tensor, "Resize")
    if resize is None or len(resize.inputs) != 3 or len(tensor.outputs) > 1:
        return None
    small, _, scales = resize.inputs
    if not isinstance(scales, gs.Constant) or scales.values.tolist() != [1, 1, 2, 2]:
        return None
    coordinates = resize.attrs.get("coordinate_transformation_mode", "half_pixel")
    rounding = resize.attrs.get("nearest_mode", "round_prefer_floor")
    if resize.attrs.get("mode", "nearest") != "nearest" or (coordinates, rounding) not in _REPEATING_MODES:
        return None
    return small
