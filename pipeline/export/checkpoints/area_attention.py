"""The attention of the YOLOv12 authors' "turbo" models, which has the class name of Ultralytics' but other parts."""

from typing import Any

import torch


def merge_projections(model: Any) -> None:
    """Rearrange the authors' attention layers, in place, into Ultralytics' with the same function.

    The authors have one convolution, `qk`, for all queries and then all keys, and another, `v`, for the values.
    Ultralytics has a single one, `qkv`, that yields the query, key and value of each head in turn.
    """
    for layer in list(model.modules()):
        if type(layer).__name__ == "AAttn" and hasattr(layer, "qk"):
            _merge(layer)


def _merge(attention: Any) -> None:
    merged = attention.qk
    value_tensors = attention.v.state_dict()
    for name, tensor in merged.state_dict(keep_vars=True).items():
        if tensor.ndim == 0:  # the batch norm's count of batches
            continue
        stacked = torch.cat([tensor, value_tensors[name]])
        by_head = stacked.unflatten(0, (3, attention.num_heads, -1)).transpose(0, 1)
        tensor.data = by_head.flatten(0, 2)
    merged.conv.out_channels = len(merged.conv.weight)
    attention.qkv = merged
    del attention.qk
    del attention.v
