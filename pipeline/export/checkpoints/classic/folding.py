"""Turning classic layers that were shaped for training into plain convolutions with the same function."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline.export.checkpoints.classic.layers import Conv, Focus, IDetect, ReOrg, RepConv


def fold(layers: Any) -> Any:
    """Fold a model's sequence of layers in place, and return it. Batch norms are left to the ONNX exporter."""
    for layer in list(layers.modules()):
        if isinstance(layer, RepConv) and not hasattr(layer, "rbr_reparam"):
            layer.rbr_reparam = _merge_branches(layer)
    first, second = layers[:2]
    if type(first) is Focus:
        _absorb_slicing(first.conv.conv)
        layers[0] = first.conv
    elif type(first) is ReOrg and type(second) is Conv and _only_the_next_reads_the_first(layers):
        _absorb_slicing(second.conv)
        layers[0] = nn.Identity()
    layers[0].f = -1
    return layers


def head_convolutions(head: Any, columns: slice) -> nn.ModuleList:
    """The part of each level's last convolution that yields these columns of every anchor."""
    parts = nn.ModuleList()
    for level, conv in enumerate(head.m):
        weight = conv.weight
        bias = conv.bias
        if head.forward.__func__ is IDetect.forward:
            shift = head.ia[level].implicit.flatten()
            gain = head.im[level].implicit.flatten()
            bias = (bias + weight.flatten(1) @ shift) * gain
            weight = weight * gain.view(-1, 1, 1, 1)
        channels = torch.arange(len(bias)).view(head.na, -1)[:, columns].flatten()
        parts.append(_with_weights(deepcopy(conv), weight[channels], bias[channels]))
    return parts


def _with_weights(conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> nn.Conv2d:
    conv.weight = nn.Parameter(weight)
    conv.bias = None if bias is None else nn.Parameter(bias)
    return conv


def _only_the_next_reads_the_first(layers: Any) -> bool:
    readers = []
    for index, layer in enumerate(layers[1:], 1):
        inputs = layer.f if isinstance(layer.f, list) else [layer.f]
        if 0 in inputs or -index in inputs:  # negative numbers count back from the layer
            readers.append(index)
    return readers == [1]


def _merge_branches(layer: RepConv) -> nn.Conv2d:
    """One 3x3 convolution that equals the sum of the layer's branches."""
    dense: Any = fuse_conv_bn_eval(*layer.rbr_dense)
    pointwise: list[Any] = [fuse_conv_bn_eval(*layer.rbr_1x1)]
    if layer.rbr_identity is not None:
        identity = nn.init.dirac_(torch.empty_like(pointwise[0].weight), dense.groups)
        pointwise.append(fuse_conv_bn_eval(_with_weights(deepcopy(pointwise[0]), identity, None), layer.rbr_identity))
    weight = dense.weight + sum(nn.functional.pad(conv.weight, (1, 1, 1, 1)) for conv in pointwise)
    return _with_weights(dense, weight, dense.bias + sum(conv.bias for conv in pointwise))


def _absorb_slicing(conv: Any) -> None:
    """Make a convolution that reads `ReOrg`'s output read the pixels, with twice the kernel, stride and padding."""
    outputs, inputs, height, width = conv.weight.shape
    weight = torch.empty(outputs, inputs // 4, 2 * height, 2 * width)
    for (row, column), part in zip(ReOrg.CORNERS, conv.weight.chunk(4, 1), strict=True):
        weight[:, :, row::2, column::2] = part
    conv.stride = tuple(2 * side for side in conv.stride)
    conv.padding = tuple(2 * side for side in conv.padding)
    _with_weights(conv, weight, conv.bias)
