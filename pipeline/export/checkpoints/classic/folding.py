"""Turning classic layers that were shaped for training into plain convolutions with the same function."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline.export.checkpoints.classic.layers import Conv, Focus, IDetect, ReOrg, RepConv


def fold(layers: Any) -> Any:
    """Changes and returns a model's sequence of layers. Batch norms are left to the ONNX exporter."""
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


def head_convolutions(head: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Each level's last convolution as two: one for box and objectness, and one for the classes."""
    boxes, classes = nn.ModuleList(), nn.ModuleList()
    for level, conv in enumerate(head.m):
        weight, bias = conv.weight, conv.bias
        if head.forward.__func__ is IDetect.forward:
            shift, gain = head.ia[level].implicit.flatten(), head.im[level].implicit.flatten()
            weight, bias = weight * gain.view(-1, 1, 1, 1), (bias + weight.flatten(1) @ shift) * gain
        channels = torch.arange(len(bias)).view(-1, 5 + head.nc)
        for branch, chosen in ((boxes, channels[:, :5].flatten()), (classes, channels[:, 5:].flatten())):
            branch.append(_with_weights(deepcopy(conv), weight[chosen], bias[chosen]))
    return boxes, classes


def _with_weights(conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> nn.Conv2d:
    conv.weight, conv.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return conv


def _only_the_next_reads_the_first(layers: Any) -> bool:
    sources = [layer.f if isinstance(layer.f, list) else [layer.f] for layer in layers]
    return [i for i, fed in enumerate(sources) if i and (0 in fed or -i in fed)] == [1]


def _merge_branches(layer: RepConv) -> nn.Conv2d:
    dense: Any = fuse_conv_bn_eval(*layer.rbr_dense)
    points: list[Any] = [fuse_conv_bn_eval(*layer.rbr_1x1)]
    if layer.rbr_identity is not None:
        identity = nn.init.dirac_(torch.empty_like(points[0].weight), dense.groups)
        points.append(fuse_conv_bn_eval(_with_weights(deepcopy(points[0]), identity, None), layer.rbr_identity))
    weight = dense.weight + sum(nn.functional.pad(point.weight, (1, 1, 1, 1)) for point in points)
    return _with_weights(dense, weight, dense.bias + sum(point.bias for point in points))


def _absorb_slicing(conv: Any) -> None:
    """A convolution over 2x2 blocks that were moved into channels is one of twice the reach over the pixels."""
    outputs, inputs, height, width = conv.weight.shape
    weight = torch.empty(outputs, inputs // 4, 2 * height, 2 * width)
    for (row, column), part in zip(ReOrg.CORNERS, conv.weight.chunk(4, 1), strict=True):
        weight[:, :, row::2, column::2] = part
    conv.stride, conv.padding = (tuple(2 * side for side in pair) for pair in (conv.stride, conv.padding))
    _with_weights(conv, weight, conv.bias)
