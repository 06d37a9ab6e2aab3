"""Rewrites that keep a network's function and make its engine faster.

TensorRT copies a tensor into a Concat if anything else reads it, and out of a Split. Those copies take several times
as long as a 1x1 convolution of the same tensor. Narrow and odd channel counts waste its tensor cores.
"""

from collections.abc import Callable
from functools import partial

import onnx

from pipeline.build.rewrites.channels import pad_channels
from pipeline.build.rewrites.concats import copy_by_convolution, distribute_convolutions, fold_residuals
from pipeline.build.rewrites.folding import fold_pixels
from pipeline.build.rewrites.ranking import rank_in_two_passes
from pipeline.build.rewrites.siblings import keep_apart
from pipeline.build.rewrites.splits import divide_convolutions, rejoin_splits
from pipeline.graph.ops import Graph, to_graph, to_model


def for_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    pad = partial(pad_channels, growth=1.3)
    return _apply(
        model, rejoin_splits, partial(fold_pixels, int8=False), pad, fold_residuals, distribute_convolutions, keep_apart
    )


def for_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Before calibration. INT8 tensors are stored in groups of 32 channels, so padding to that is free."""
    pad = partial(pad_channels, growth=2)
    return _apply(
        model,
        rejoin_splits,
        partial(fold_pixels, int8=True),
        fold_residuals,
        divide_convolutions,
        pad,
        copy_by_convolution,
    )


def for_runtime_tail(model: onnx.ModelProto) -> onnx.ModelProto:
    """After the others, and never saved: it fixes the number of candidates."""
    return _apply(model, rank_in_two_passes)


def _apply(model: onnx.ModelProto, *rewrites: Callable[[Graph], None]) -> onnx.ModelProto:
    for rewrite in rewrites:
        rewrite(graph := to_graph(model))
        model = to_model(graph)
    return model
