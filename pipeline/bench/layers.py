"""Time per layer, and the share of it that only moves data about."""

import re
from typing import Any

# TensorRT's layer types and ONNX Runtime's operators. TensorRT makes its copies for Concat and Split "Reformat".
_OVERHEAD = {
    "reformat": re.compile(r"reformat|reorder|^concat|^cast$", re.IGNORECASE),
    "slice": re.compile(r"^(slice|split)", re.IGNORECASE),
    "resize": re.compile(r"^(resize|upsample)", re.IGNORECASE),
}


def layer_report(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """From a list of `name`, `type`, `precision` and `ms`."""
    total = sum(layer["ms"] for layer in layers)
    shares = {
        kind: sum(layer["ms"] for layer in layers if pattern.search(layer["type"])) / total
        for kind, pattern in _OVERHEAD.items()
    }
    return {"layers": layers, "overhead_share": {**shares, "total": sum(shares.values())}}
