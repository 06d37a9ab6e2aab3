"""Rewrites that keep a network's function and make its engine faster.

TensorRT copies a tensor into a Concat if anything else reads it, and out of a Split. Those copies take several times
as long as a 1x1 convolution of the same tensor. Narrow and odd channel counts waste its tensor cores.

Each function here takes a model that ends at the candidates, and returns a new one.
"""

from collections.abc import Callable
from functools import partial

import onnx

from pipeline.build.rewrites.channels import pad_channels
from pipeline.build.rewrites.concats import copy_by_convolution, distribute_convolutions, fold_residuals
from pipeline.build.rewrites.folding import fold_pixels
from pipeline.build.rewrites.ranking import rank_in_two_passes
from pipeline.build.rewrites.siblings import prevent_sibling_fusion
from pipeline.build.rewrites.splits import divide_convolutions, rejoin_splits
from pipeline.graph.ops import Graph, to_graph, to_model


def for_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply the rewrites that speed up an FP16 engine."""
    return _apply(
        model,
        rejoin_splits,
        partial(fold_pixels, int8=False),
        partial(pad_channels, max_growth=1.3),
        fold_residuals,
        distribute_convolutions,
        prevent_sibling_fusion,
    )


def for_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply the rewrites that speed up an INT8 engine. They come before calibration."""
    return _apply(
        model,
        rejoin_splits,
        partial(fold_pixels, int8=True),
        fold_residuals,
        divide_convolutions,
        partial(pad_channels, max_growth=2),  # INT8 is stored in groups of 32 channels, so padding to that is free
        copy_by_convolution,
    )


def for_many_candidates(model: onnx.ModelProto) -> onnx.ModelProto:
    """Speed up the choice of more than 2,048 candidates. With fewer, the graph stays as it is.

    Apply it after the other rewrites, and never save the result: its number of candidates can no longer be changed.
    """
    return _apply(model, rank_in_two_passes)


def _apply(model: onnx.ModelProto, *rewrites: Callable[[Graph], None]) -> onnx.ModelProto:
    """Run each rewrite on a graph that is sorted and has its shapes freshly inferred."""
    for rewrite in rewrites:
        graph = to_graph(model)
        rewrite(graph)
        model = to_model(graph)
    return model
