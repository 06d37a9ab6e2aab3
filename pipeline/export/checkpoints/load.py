"""The second half of loading: from inert records to layers of known classes.

A layer gets plain data, tensors and other layers, and nothing else. No constructor runs, hooks are left out, and
no class or function from the file ends up where a layer could call it.
"""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.errors import PipelineError
from pipeline.export.checkpoints import classic, modern
from pipeline.export.checkpoints.unpickle import EXPORT_IT_YOURSELF, Forward, Record, unpickle

_TORCH_NAMES = """
    AdaptiveAvgPool2d AdaptiveMaxPool2d AvgPool2d BatchNorm2d Conv2d ConvTranspose2d Dropout ELU Embedding Flatten
    GELU GroupNorm Hardsigmoid Hardswish Identity LayerNorm LeakyReLU Linear MaxPool2d Mish ModuleList
    MultiheadAttention PReLU ReLU ReLU6 Sequential SiLU Sigmoid Softmax Tanh Upsample ZeroPad2d
"""
_TORCH_LAYERS = {
    f"{layer.__module__}.{layer.__name__}": layer
    for layer in (*(getattr(nn, n) for n in _TORCH_NAMES.split()), nn.modules.linear.NonDynamicallyQuantizableLinear)
}
_TORCH_LAYERS["torch.nn.modules.batchnorm.SyncBatchNorm"] = nn.BatchNorm2d  # they differ only in training


@dataclass
class Checkpoint:
    model: Any  # an nn.Module, in FP32 and evaluation mode
    trained_size: object  # whatever the trainer noted


def load(path: Path) -> Checkpoint:
    content = unpickle(path, lambda name: _layer_class(name) is not None)
    saved = content if isinstance(content, dict) else {"model": content}
    record = next((saved[key] for key in ("ema", "model") if isinstance(saved.get(key), Record)), None)
    if record is None:
        raise PipelineError(
            f"{path} holds no model, at most its weights (a state dict), which do not say how the layers connect. "
            f"Use the trainer's best.pt or last.pt. For other families: {EXPORT_IT_YOURSELF}"
        )
    if saved.get("modelopt"):
        raise PipelineError(f"{path} was trained with quantisers, which would be lost. Export the float checkpoint.")
    model = _revive(record, {})
    if not isinstance(getattr(model, "model", None), nn.Sequential):
        raise PipelineError(f"{path} holds a network that is no YOLO or RT-DETR model. {EXPORT_IT_YOURSELF}")
    settings = saved.get("train_args") or saved.get("opt")
    settings = settings.state if isinstance(settings, Record) else settings
    return Checkpoint(model.eval(), settings.get("imgsz") if isinstance(settings, dict) else None)


def _layer_class(name: str) -> type[nn.Module] | None:
    if name.startswith("ultralytics."):
        return modern.layer_class(name)
    return classic.LAYERS.get(name) or _TORCH_LAYERS.get(name)


def _revive(value: Any, done: dict[int, Any]) -> Any:
    """A clean copy of `value`. What the file shares stays shared, so the work is bounded by the file's size."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) not in done:
        done[id(value)] = value, _copy(value, done)  # holding `value` keeps its id from being reused
    return done[id(value)][1]


def _copy(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        tensor = torch.Tensor.detach(value)  # also sheds any attributes that were pickled with it
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        return nn.Parameter(tensor, requires_grad=False) if isinstance(value, nn.Parameter) else tensor
    if type(value) in (list, tuple, set, torch.Size):
        return type(value)([_revive(item, done) for item in value])
    if type(value) in (dict, OrderedDict):
        return {_revive(key, done): _revive(item, done) for key, item in dict.items(value)}
    if isinstance(value, Record) and (kind := _layer_class(type(value).pickled_as)):
        return _layer(kind, value.state, done)
    return None


def _layer(kind: type[nn.Module], state: dict[str, Any], done: dict[int, Any]) -> nn.Module:
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    fields = {key: value for key, value in state.items() if "hook" not in key and not callable(getattr(kind, key, 0))}
    layer.__setstate__(_revive(fields, done))
    if isinstance(forward := state.get("forward"), Forward):
        layer.forward = getattr(layer, forward.name)
    if isinstance(layer, nn.Upsample):
        layer.recompute_scale_factor = None  # absent before torch 1.11
    if isinstance(layer, nn.Hardswish):
        layer.inplace = False  # absent before torch 1.7
    return layer
