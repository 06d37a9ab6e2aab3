"""Rewrites that keep a network's function and make its engine faster.

TensorRT copies a tensor into a Concat if anything else reads it, and out of a Split. Those copies take several times
as long as a 1x1 convolution of the same tensor. Narrow and odd channel counts waste its tensor cores.
"""

from collections.abc import Callable
from functools import partial

import onnx

from pipeline.build.rewrites.channels import fold_stem, pad_channels
from pipeline.build.rewrites.concats import distribute_convolutions, fold_residuals
from pipeline.build.rewrites.splits import divide_convolutions, read_whole, rejoin_splits
from pipeline.graph import Graph, to_graph, to_model


def for_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    return _apply(model, fold_stem, partial(pad_channels, growth=1.3), fold_residuals, distribute_convolutions)


def for_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Before calibration. INT8 tensors are stored in groups of 32 channels, so padding to that is free."""
    return _apply(model, fold_residuals, read_whole, divide_convolutions, partial(pad_channels, growth=2))


def _apply(model: onnx.ModelProto, *rewrites: Callable[[Graph], None]) -> onnx.ModelProto:
    for rewrite in (rejoin_splits, *rewrites):
        rewrite(graph := to_graph(model))
        model = to_model(graph)
    return model
