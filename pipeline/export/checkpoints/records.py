"""What the records of a checkpoint stand for, other than layers: containers, tensors, numbers, methods and settings."""

import re
from typing import Any

import numpy as np

from pipeline.export.checkpoints.unpickle import Record

TENSOR = "torch._utils._rebuild_tensor_v2"
PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
TENSOR_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
MAPPINGS = ("collections.OrderedDict", "collections.Counter", "collections.defaultdict")
SEQUENCES: dict[str, Any] = {"builtins.set": set, "torch.Size": tuple}
NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")

_FORWARD_METHODS = ("forward", "forward_fuse", "forward_split", "fuseforward")

# What stock layers hold but never compute with. None of it is rebuilt.
_UNUSED = re.compile(
    r"numpy\.(dtype|ndarray|_?core\.multiarray\._reconstruct)|dill\._dill\._create_array"
    r"|argparse\.Namespace|types\.SimpleNamespace|pathlib\.(_local\.)?\w*Path"
    r"|builtins\.(range|slice|bytearray|complex)|_codecs\.encode"
    r"|torch\.(device|Tensor|bool|(b?float|u?int)\d+)|torch\.nn\.modules\.loss\.\w+"
    r"|ultralytics\.(yolo\.)?utils\.(IterableSimpleNamespace|(loss|tal)\.\w+)|ultralytics\.models\.utils\.\w+\.\w+"
)


def is_plain(record: Record) -> bool:
    """Whether a layer may hold this: it is a tensor, a number or a forward method, or it plays no part."""
    if record.name in (TENSOR, *PARAMETERS, TENSOR_WITH_ATTRIBUTES, *NUMPY_SCALARS):
        return True
    return forward_method(record) is not None or _UNUSED.fullmatch(record.name) is not None


def forward_method(value: Any) -> str | None:
    """The name of the forward method that `value` stands for, if it does. Fusing a layer replaces its `forward`."""
    match value:
        case Record(name="builtins.getattr", arguments=(_, name)):
            pass
        case Record(name="builtins.MethodType", arguments=(function, _)):  # from dill
            return forward_method(function)
        case Record(arguments=None) if value.name.startswith(("models.", "ultralytics.nn.")):  # from protocol 4 on
            name = value.name.rpartition(".")[2]
        case _:
            return None
    return name if name in _FORWARD_METHODS else None


def numpy_scalar(record: Record) -> bool | int | float | None:
    """A NumPy number as a Python one."""
    match record.arguments:
        case (Record(arguments=(str(code), *_)), data) if re.fullmatch(r"[biuf][1248]", code):
            if isinstance(data, Record) and data.arguments:  # before protocol 3, bytes are saved as Latin-1 text
                data = data.arguments[0].encode("latin-1")
            number: bool | int | float = np.frombuffer(data, code)[0].item()
            return number
    return None


def as_mapping(value: Any) -> dict[Any, Any]:
    """The entries of any kind of dict, or the attributes of an object. Empty for anything else."""
    if isinstance(value, Record):
        value = value.entries or value.state
    if isinstance(value, Record):
        value = value.entries
    return value if isinstance(value, dict) else {}


def setting(settings: Any, key: str) -> Any:
    """One of a trainer's settings, which may be in a dict, a namespace or an OmegaConf object. None if absent."""
    value = _unwrapped(as_mapping(_unwrapped(settings)).get(key))
    if isinstance(value, list | tuple):
        return [_unwrapped(element) for element in value]
    return value


def _unwrapped(value: Any) -> Any:
    """OmegaConf wraps each container and each value in an object of its own."""
    if isinstance(value, Record) and value.name.startswith("omegaconf."):
        attributes = as_mapping(value)
        return attributes.get("_content", attributes.get("_val"))
    return value
