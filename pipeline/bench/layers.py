"""Time per layer, and the share of it that only moves data about."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# TensorRT's layer types and ONNX Runtime's operators. TensorRT calls its copies for Concat and Split "Reformat".
_OVERHEAD = {
    "reformat": re.compile(r"reformat|reorder|^concat|^cast$", re.IGNORECASE),
    "slice": re.compile(r"^(slice|split)", re.IGNORECASE),
    "resize": re.compile(r"^(resize|upsample)", re.IGNORECASE),
}
_DATA_TYPE = re.compile(r"int8|int32|int64|fp8|fp16|fp32|bf16|bfloat16|float16|half|float|bool")
_PRECISIONS = {"half": "fp16", "float16": "fp16", "bfloat16": "bf16", "float": "fp32"}


@dataclass(frozen=True)
class Layer:
    """One layer of an engine, or one operator of an ONNX graph, and its time for a batch."""

    name: str
    type: str
    precision: str
    ms: float


def overhead_share(layers: Sequence[Layer]) -> dict[str, float]:
    """The shares of the time that go to "reformat", "slice" and "resize" layers, and their "total"."""
    total_ms = sum(layer.ms for layer in layers)
    shares = {}
    for kind, pattern in _OVERHEAD.items():
        kind_ms = sum(layer.ms for layer in layers if pattern.search(layer.type))
        shares[kind] = kind_ms / total_ms if total_ms else 0.0
    shares["total"] = sum(shares.values())
    return shares


def precision_named(text: str) -> str:
    """Our name for the first data type that a runtime's text mentions, or "unknown"."""
    match = _DATA_TYPE.search(text.lower())
    if not match:
        return "unknown"
    return _PRECISIONS.get(match[0], match[0])


def engine_layer(name: str, description: Mapping[str, Any], ms: float) -> Layer:
    """A layer as TensorRT's engine inspector describes it. Engines that other tools built mostly keep only names."""
    tensors = description.get("Inputs") or description.get("Outputs") or [{}]
    data_types = [
        tensors[0].get("Datatype"),  # TensorRT 11 gives it apart from the format
        tensors[0].get("Format/Datatype"),
        description.get("Weights", {}).get("Type"),
    ]
    precision = precision_named(" ".join(filter(None, data_types)))
    return Layer(name, description.get("LayerType", "unknown"), precision, ms)
