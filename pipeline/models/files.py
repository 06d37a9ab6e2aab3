"""Model files: telling their kinds apart, and reading an engine with its sidecar."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import spec as specs
from pipeline.errors import PipelineError, command
from pipeline.files import refuse_lfs_pointer
from pipeline.models.store import models_folder
from pipeline.spec import Sidecar, sidecar_path

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
CHECKPOINT_SUFFIXES = (".pt", ".pth")
WEIGHTS = Path("weights")  # where a model is looked for if none is named, and where published ones are put


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in CHECKPOINT_SUFFIXES


def is_engine(path: Path) -> bool:
    """True for an engine and False for an ONNX file. Anything else is refused."""
    if path.is_dir():
        raise PipelineError(f"{path} is a folder. Name the model's file.")
    if not path.is_file():
        raise PipelineError(f"there is no file {path}")
    suffix = path.suffix.lower()
    if is_checkpoint(path):
        raise PipelineError(f"{path} is a checkpoint. Export it first: {command('export', path)}")
    if suffix not in (".onnx", *ENGINE_SUFFIXES):
        raise PipelineError(f"{path} is no model: the name must end in .pt, .onnx or {', '.join(ENGINE_SUFFIXES)}")
    return suffix != ".onnx"


def read_sidecar(engine: Path) -> Sidecar:
    """Read the JSON file beside an engine. Raises a `PipelineError` if it is missing or damaged."""
    path = sidecar_path(engine)
    rebuild = command("build", "MODEL.onnx", "-o", engine, "--overwrite")
    if not path.exists():
        raise PipelineError(f"{engine} has no {path.name} beside it. Copy that too, or run: {rebuild}")
    return specs.loads(Sidecar, path.read_bytes(), path, f"Build the engine again: {rebuild}")


def default_onnx_name(source: Path) -> Path:
    """Where `export` writes a checkpoint or an ONNX file if it is given no output."""
    return source.with_suffix(".e2e.onnx" if source.suffix.lower() == ".onnx" else ".onnx")


def export_again(model: Path, *flags: object) -> str:
    """The command that gives a model another tail. It starts from the ONNX file, which knows its size and names."""
    graph = model.with_suffix(".onnx")
    if model.suffix.lower() != ".onnx" and sidecar_path(model).exists():
        graph = model.with_name(read_sidecar(model).origin.name)
    return command("export", graph, *flags)


def rebuild_words(graph: Path, engine: Path, sidecar: Sidecar) -> list[object]:
    """The arguments of the `build` command that makes `engine` from `graph` as it was made before."""
    words: list[object] = [graph, "-o", engine, f"--{sidecar.precision}"]
    if sidecar.spec:
        words += ["--batch", sidecar.batch]
    if sidecar.portable:
        words.append("--portable")
    return words


@dataclass(frozen=True)
class EngineFile:
    """An engine's bytes, with whatever describes them."""

    path: Path
    plan: bytes
    sidecar: Sidecar | None  # None if another tool built it
    header: dict[str, Any] | None  # what Ultralytics puts in front of a plan

    @classmethod
    def read(cls, path: Path) -> "EngineFile":
        """Read an engine, and check it against its sidecar if it has one. Raises a `PipelineError` if it is damaged."""
        refuse_lfs_pointer(path)
        data = path.read_bytes()
        if not sidecar_path(path).exists():
            return cls._from_another_tool(path, data)
        sidecar = read_sidecar(path)
        file = cls(path, data, sidecar, None)
        if len(data) < sidecar.size:
            raise file.unusable(f"it is truncated to {len(data)} of {sidecar.size} bytes")
        if hashlib.sha256(data).hexdigest() != sidecar.sha256:
            raise file.unusable(f"it is damaged, or {sidecar_path(path).name} belongs to another engine")
        return file

    @classmethod
    def _from_another_tool(cls, path: Path, data: bytes) -> "EngineFile":
        """A plain plan, or Ultralytics' file: a length of four bytes, a JSON header of that length, and the plan."""
        plain = cls(path, data, None, None)
        header_end = 4 + int.from_bytes(data[:4], "little")
        if data[4:5] != b"{" or header_end >= len(data):
            return plain
        try:
            return cls(path, data[header_end:], None, json.loads(data[4:header_end]))
        except (ValueError, RecursionError):
            raise plain.unusable("its header is damaged") from None

    def unusable(self, cause: str) -> PipelineError:
        """The one message for an engine that cannot be loaded, with the command that makes it anew."""
        if self.path.is_relative_to(models_folder()):
            return PipelineError(f"cannot use {self.path}: {cause}. Delete its folder, and it is built anew.")
        words: list[object] = ["MODEL.onnx", "-o", self.path]
        if self.sidecar:
            words = rebuild_words(self.path.with_name(self.sidecar.origin.name), self.path, self.sidecar)
        rebuild = command("build", *words, "--overwrite")  # a damaged or copied engine is not known to be ours
        return PipelineError(f"cannot use {self.path}: {cause}. Rebuild it on this machine: {rebuild}")
