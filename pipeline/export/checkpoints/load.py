"""The second half of loading: from inert records to layers of known classes.

A layer gets plain data, tensors and other layers, and nothing else. No constructor runs, hooks are left out, and
no class or function from the file ends up where a layer could call it.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.errors import PipelineError
from pipeline.export.checkpoints import classic, modern, records
from pipeline.export.checkpoints.unpickle import Archive, Record, shown_name

EXPORT_IT_YOURSELF = "Export it to ONNX with the code that trained it, and give that file to this command."

_TORCH_NAMES = """
    AdaptiveAvgPool2d AdaptiveMaxPool2d AvgPool2d BatchNorm2d Conv2d ConvTranspose2d Dropout ELU Embedding Flatten
    GELU GroupNorm Hardsigmoid Hardswish Identity LayerNorm LeakyReLU Linear MaxPool2d Mish ModuleList
    MultiheadAttention PReLU ReLU ReLU6 Sequential SiLU Sigmoid Softmax Tanh Upsample ZeroPad2d
"""
_TORCH_CLASSES = [getattr(nn, name) for name in _TORCH_NAMES.split()]
_TORCH_CLASSES.append(nn.modules.linear.NonDynamicallyQuantizableLinear)
_TORCH_LAYERS = {f"{layer.__module__}.{layer.__name__}": layer for layer in _TORCH_CLASSES}
_TORCH_LAYERS["torch.nn.modules.batchnorm.SyncBatchNorm"] = nn.BatchNorm2d  # they differ only in training

_CLASSIFIER = re.compile(r"\.(Classify|ClassificationModel)$|^(torchvision\.models|timm)\.(?!detection)")
_NAMES_SHOWN = 6


@dataclass
class Checkpoint:
    model: Any  # an nn.Module, in FP32 and evaluation mode
    trained_size: object  # whatever the trainer noted


def load(path: Path) -> Checkpoint:
    """The model in a checkpoint, with its averaged weights if it has them.

    Raises:
        PipelineError: the file is damaged or holds no detector, or the model needs a name that is not known.
    """
    archive = Archive(path)
    saved = {"model": archive.content} if _is_object(archive.content) else records.as_mapping(archive.content)
    record = next((saved[key] for key in ("ema", "model") if _is_object(saved.get(key))), None)
    if record is None:
        raise PipelineError(
            f"{path} holds no model, at most its weights (a state dict), which do not say how the layers connect. "
            f"Use the trainer's best.pt or last.pt. For other families: {EXPORT_IT_YOURSELF}"
        )
    if saved.get("modelopt"):
        raise PipelineError(f"{path} was trained with quantisers, which would be lost. Export the float checkpoint.")
    _refuse_unknown_names(path, record)
    model = _Rebuilder(archive).rebuild(record)
    if not isinstance(getattr(model, "model", None), nn.Sequential):
        raise PipelineError(f"{path} holds a network that is no YOLO or RT-DETR model. {EXPORT_IT_YOURSELF}")
    settings = saved.get("train_args") or saved.get("opt")
    return Checkpoint(model.eval(), records.setting(settings, "imgsz"))


def _is_object(value: Any) -> bool:
    """Whether `value` is an object of some class, and no kind of dict."""
    return isinstance(value, Record) and not value.entries and value.name not in records.MAPPINGS


def _layer_class(name: str) -> type[nn.Module] | None:
    if name.startswith("ultralytics.nn."):
        return modern.layer_class(name)
    return classic.LAYERS.get(name) or _TORCH_LAYERS.get(name)


def _refuse_unknown_names(path: Path, model: Record) -> None:
    names = sorted(_unknown_names(model))
    if any(_CLASSIFIER.search(name) for name in names):
        raise PipelineError(f"{path} is an image classifier, which finds no boxes. Use a detection checkpoint.")
    if names:
        listed = ", ".join(map(shown_name, names[:_NAMES_SHOWN]))
        more = " and more" if len(names) > _NAMES_SHOWN else ""
        raise PipelineError(
            f"{path} needs {listed}{more}, which is not among the known layers, and code in a checkpoint is never "
            f"run. If you trust the file: {EXPORT_IT_YOURSELF}"
        )


def _unknown_names(model: Record) -> set[str]:
    """The names that could change what the model computes, and that we do not know."""
    if _layer_class(model.name) is None:
        return {model.name}
    # Trainers hang their settings and their loss on the model. Only its layers, hooks and `forward` compute.
    attributes = records.as_mapping(model.state)
    pending = [value for key, value in attributes.items() if "forward" in str(key)]
    pending += [layer for key, layer in records.as_mapping(attributes.get("_modules")).items() if key != "criterion"]
    unknown = set()
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Record) and not records.is_plain(value):
            if value.name in (*records.MAPPINGS, *records.SEQUENCES) or _layer_class(value.name):
                pending += [value.state, value.entries]
            else:
                unknown.add(value.name)
    return unknown


class _Rebuilder:
    """Makes clean copies of an archive's values. Whatever is no plain data, tensor or known layer becomes None."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._copies: dict[int, Any] = {}  # by id; the archive keeps the originals alive

    def rebuild(self, value: Any) -> Any:
        """What the file shares stays shared, so the work is bounded by the file's size."""
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value)
        return self._copies[id(value)]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, list | tuple | set):
            return type(value)(map(self.rebuild, value))
        if isinstance(value, dict):
            return {self.rebuild(key): self.rebuild(item) for key, item in value.items()}
        if not isinstance(value, Record) or value.arguments is None:
            return None
        if value.name in records.MAPPINGS:
            return self.rebuild(value.entries)
        if value.name in records.SEQUENCES:
            return records.SEQUENCES[value.name](*map(self.rebuild, value.arguments))
        if value.name in records.NUMPY_SCALARS:
            return records.numpy_scalar(value)
        if value.name in records.PARAMETERS:
            return nn.Parameter(self.rebuild(value.arguments[0]), requires_grad=False)
        if value.name == records.TENSOR_WITH_ATTRIBUTES:
            return self._tensor(value.arguments[2])
        if value.name == records.TENSOR:
            return self._tensor(value.arguments)
        layer_class = _layer_class(value.name)
        return None if layer_class is None else self._layer(layer_class, records.as_mapping(value.state))

    def _tensor(self, arguments: tuple[Any, ...]) -> torch.Tensor:
        tensor = self._archive.tensor(arguments)
        return tensor.float() if tensor.is_floating_point() else tensor

    def _layer(self, layer_class: type[nn.Module], state: dict[str, Any]) -> nn.Module:
        layer = layer_class.__new__(layer_class)
        nn.Module.__init__(layer)
        attributes = {}
        for key, value in state.items():
            replaces_method = callable(getattr(layer_class, key, None))
            if "hook" not in key and not replaces_method:
                attributes[key] = self.rebuild(value)
        layer.__setstate__(attributes)
        forward = records.forward_method(state.get("forward"))
        if forward is not None:
            layer.forward = getattr(layer, forward)
        if isinstance(layer, nn.Upsample):
            layer.recompute_scale_factor = None  # absent before torch 1.11
        if isinstance(layer, nn.Hardswish):
            layer.inplace = False  # absent before torch 1.7
        return layer
