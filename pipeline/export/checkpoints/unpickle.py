"""The first half of loading: a checkpoint as inert records.

A pickle is a program that looks up names and calls them. Here no name is looked up, not even one of torch's: each
becomes a `Record`, and calling or filling a record only takes notes. So whatever a file holds, reading it runs nothing.
"""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import torch

from pipeline.errors import PipelineError
from pipeline.files import refuse_lfs_pointer

# Nothing that a trainer saves needs these. They would do no harm here, but they would in any other program.
_COMMAND_MODULES = {"os", "posix", "nt", "sys", "subprocess"}
_COMMAND_FUNCTIONS = {"builtins.eval", "builtins.exec"}

_STORAGE_TYPES = {
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ShortStorage": torch.int16,
}


class Record:
    """What the file says about one object: the name that makes it, and what it is given."""

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name = name
        self.arguments = arguments  # None for the class or function itself
        self.state: Any = None  # usually the object's attributes
        self.entries: dict[Any, Any] = {}  # if it is a kind of dict

    def __call__(self, *arguments: Any) -> "Record":
        if self.name == "dill._dill._load_type":  # dill's way to name a built-in type
            return Record(f"builtins.{arguments[0]:s}")
        return Record(self.name, arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        """Accept the elements of a kind of list. No layer holds one, so they are not kept."""


class _CommandError(Exception):
    """The pickle names something that runs commands. The message is that name."""


class _InertUnpickler(pickle._Unpickler):
    """The standard library's unpickler in its Python form, which lets us replace the instructions that make objects."""

    def find_class(self, module: str, name: str) -> Record:
        if module == "__builtin__":  # torch.save writes Python 2's names
            module = "builtins"
        full_name = f"{module}.{name}"
        if module in _COMMAND_MODULES or full_name in _COMMAND_FUNCTIONS:
            raise _CommandError(shown_name(full_name))
        return Record(full_name)

    def persistent_load(self, identifier: Any) -> Record:
        _, storage_type, key, *_ = identifier
        return Record("storage", (storage_type, key))

    def _new_object(self: Any) -> None:
        self.load_reduce()

    def _new_object_with_keywords(self: Any) -> None:
        self.stack.pop()
        self.load_reduce()

    def _registered_object(self) -> None:
        raise pickle.UnpicklingError("it uses an extension code")  # pickle may answer those without `find_class`

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        pickle.NEWOBJ[0]: _new_object,
        pickle.NEWOBJ_EX[0]: _new_object_with_keywords,
        pickle.EXT1[0]: _registered_object,
        pickle.EXT2[0]: _registered_object,
        pickle.EXT4[0]: _registered_object,
    }


class Archive:
    """A file written by `torch.save`: a zip archive with one pickle, and the numbers of its tensors beside that.

    Attributes:
        content: what was saved, as numbers, text, lists, tuples, dicts and records.
    """

    def __init__(self, path: Path) -> None:
        _check_container(path)
        self._path = path
        self._storages: dict[tuple[str, str], torch.Tensor] = {}
        try:
            self._reader = torch.PyTorchFileReader(io.BytesIO(path.read_bytes()))
            if "byteorder" in self._reader.get_all_records() and self._reader.get_record("byteorder") != b"little":
                raise ValueError("its numbers are not little-endian")
            self.content = _InertUnpickler(io.BytesIO(self._reader.get_record("data.pkl")), encoding="utf-8").load()
        except _CommandError as error:
            raise PipelineError(
                f"{path} needs {error}, which reaches the operating system. No trainer saves that. "
                "Nothing was run here; do not open the file with another program."
            ) from None
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can fail in any way
            raise self._damaged(error) from error

    def tensor(self, arguments: tuple[Any, ...]) -> torch.Tensor:
        """The tensor for the arguments of `_rebuild_tensor_v2`. torch checks that it lies within its storage."""
        try:
            storage, offset, shape, strides, *_ = arguments
            storage_type, key = storage.arguments
            return self._storage(storage_type.name, key).as_strided(shape, strides, offset)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise self._damaged(error) from error

    def _storage(self, storage_type: str, key: str) -> torch.Tensor:
        if (storage_type, key) not in self._storages:
            dtype = _STORAGE_TYPES[storage_type]
            data = bytearray(self._reader.get_record(f"data/{key:s}"))
            numbers = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            self._storages[storage_type, key] = numbers
        return self._storages[storage_type, key]

    def _damaged(self, error: Exception) -> PipelineError:
        return PipelineError(f"{self._path} is damaged ({error!r:.200}). Copy or save it again.")


def shown_name(name: str) -> str:
    """A name from a file, short and without control codes."""
    return ascii(name[:80])[1:-1]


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
