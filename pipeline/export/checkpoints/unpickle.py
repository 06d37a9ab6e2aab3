"""The first half of loading: a checkpoint as inert records.

torch's `weights_only` unpickler would still call the constructor of any class that it is told to allow, with
arguments from the file. So it never gets a real one: each allowed name is bound to a `Record` that only keeps data.
"""

import pickle
import re
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.errors import PipelineError
from pipeline.files import refuse_lfs_pointer

EXPORT_IT_YOURSELF = "Export it to ONNX with the code that trained it, and give that file to this command."

# What trainers save beside the layers: settings, paths, losses and arrays. None of it is ever rebuilt.
_BAGGAGE = re.compile(
    r"numpy\.(dtype|ndarray|_?core\.multiarray\._reconstruct)|argparse\.Namespace|types\.SimpleNamespace"
    r"|pathlib\.(_local\.)?\w*Path|torch\.nn\.modules\.loss\.\w+|dill\._dill\._create_array|builtins\.(range|slice)"
    r"|ultralytics\.(yolo\.)?utils\.(IterableSimpleNamespace|(loss|tal)\.\w+)|ultralytics\.models\.utils\.\w+\.\w+"
)
_FORWARDS = ("forward", "forward_fuse", "forward_split", "fuseforward")


class Record:
    """What the file says about one object."""

    pickled_as = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


@dataclass(frozen=True)
class Forward:
    """Stands for a layer's method. Fusing a layer replaces its `forward`, and pickle saves that as a `getattr`."""

    name: str


def unpickle(path: Path, is_layer: Callable[[str], bool]) -> Any:
    """The file's content, with a `Record` for each layer. A name that is neither layer nor baggage is refused."""
    _check_container(path)
    try:
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        unknown = [name for name in names if not (name in _STAND_INS or _BAGGAGE.fullmatch(name) or is_layer(name))]
        if unknown:
            raise _refusal(path, unknown)
        allowed: list[Any] = [(_STAND_INS.get(n) or type("Record", (Record,), {"pickled_as": n}), n) for n in names]
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except (PipelineError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        cause = (error.__context__ if isinstance(error, pickle.UnpicklingError) else None) or error
        raise PipelineError(
            f"{path} is damaged, or not saved by torch.save with its defaults ({cause!s:.200}). Copy or save it again."
        ) from error


def _refusal(path: Path, names: list[str]) -> PipelineError:
    if any(
        re.search(r"\.(Classify|ClassificationModel)$|^(torchvision\.models|timm)\.(?!detection)", n) for n in names
    ):
        return PipelineError(f"{path} is an image classifier, which finds no boxes. Use a detection checkpoint.")
    listed = ", ".join(ascii(name[:80])[1:-1] for name in names[:6]) + (" and more" if len(names) > 6 else "")
    return PipelineError(
        f"{path} needs {listed}, which is not among the known layers, and code in a checkpoint is never run. "
        f"If you trust the file: {EXPORT_IT_YOURSELF}"
    )


def _check_container(path: Path) -> None:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"\x80"):
        raise PipelineError(
            f"{path} is a plain pickle or from PyTorch before 1.6, and cannot be opened without running its code. "
            "If you trust it, load it where it was trained and save it again with a newer torch.save."
        )
    if start and not start.startswith(b"PK"):
        raise PipelineError(f"{path} is no PyTorch checkpoint. Give a .pt or an .onnx file, or download it again.")
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise PipelineError(f"{path} is empty or cut short. Download or copy it again.") from error
    if "constants.pkl" in members:
        raise PipelineError(f"{path} is TorchScript, which is code. Export the checkpoint that it was made from.")
    if "data.pkl" not in members:
        raise PipelineError(f"{path} is a zip archive, but no PyTorch checkpoint. Unpack it and give the .pt file.")


def _getattr(owner: object, name: str) -> Forward:
    if name not in _FORWARDS:
        raise ValueError(f"it asks for the attribute {name!r:.60}, which is never looked up")
    return Forward(name)


def _scalar(dtype: Record, data: bytes) -> Any:
    """A NumPy number as a Python one."""
    code = dtype.arguments[0]
    return np.frombuffer(data, code)[0].item() if re.fullmatch(r"[biuf][1248]", code) else None


def _dill_type(name: str) -> type:
    """Ultralytics used to save through dill where it was installed, and that spells `set` in this way."""
    if name != "set":
        raise ValueError(f"it asks for the type {name!r:.60}")
    return set


_STAND_INS: dict[str, Callable[..., Any]] = {
    "builtins.getattr": _getattr,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "dill._dill._load_type": _dill_type,
}
