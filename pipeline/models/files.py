"""Model files: telling their kinds apart, and reading an engine with its sidecar."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import spec as specs
from pipeline.errors import PipelineError, command
from pipeline.files import refuse_lfs_pointer
from pipeline.spec import Sidecar, sidecar_path

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
CHECKPOINT_SUFFIXES = (".pt", ".pth")


def is_engine(path: Path) -> bool:
    """True for an engine and False for an ONNX file. Anything else is refused."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise PipelineError(
            f"{path} is a folder. Name the model's file." if path.is_dir() else f"there is no file {path}"
        )
    if suffix in CHECKPOINT_SUFFIXES:
        raise PipelineError(f"{path} is a checkpoint. Export it first: {command('export', path)}")
    if suffix not in (".onnx", *ENGINE_SUFFIXES):
        raise PipelineError(f"{path} is no model: the name must end in .onnx or {', '.join(ENGINE_SUFFIXES)}")
    return suffix != ".onnx"


def read_sidecar(engine: Path) -> Sidecar:
    path = sidecar_path(engine)
    if not path.exists():
        raise PipelineError(f"{engine} has no {path.name} beside it. Copy that too, or run: {command('build')}")
    return specs.loads(Sidecar, path.read_bytes(), path, f"Build the engine again: {command('build')}")


def export_again(model: Path, *flags: object) -> str:
    """The command that gives a model another tail. It starts from the ONNX file, which knows its size and names."""
    built = model.suffix.lower() != ".onnx" and sidecar_path(model).exists()
    graph = model.with_name(read_sidecar(model).origin.name) if built else model.with_suffix(".onnx")
    return command("export", graph, *flags)


@dataclass(frozen=True)
class EngineFile:
    path: Path
    plan: bytes
    sidecar: Sidecar | None  # None if another tool built it
    header: dict[str, Any] | None  # what Ultralytics puts in front of a plan

    @classmethod
    def read(cls, path: Path) -> "EngineFile":
        refuse_lfs_pointer(path)
        data = path.read_bytes()
        if sidecar_path(path).exists():
            file = cls(path, data, sidecar := read_sidecar(path), None)
            if len(data) < sidecar.size:
                raise file.unusable(f"it is truncated to {len(data)} of {sidecar.size} bytes")
            if hashlib.sha256(data).hexdigest() != sidecar.sha256:
                raise file.unusable(f"it is damaged, or {sidecar_path(path).name} belongs to another engine")
            return file
        end = 4 + int.from_bytes(data[:4], "little")
        if data[4:5] != b"{" or end >= len(data):
            return cls(path, data, None, None)
        try:
            return cls(path, data[end:], None, json.loads(data[4:end]))
        except (ValueError, RecursionError):
            raise cls(path, data, None, None).unusable("its header is damaged") from None

    def unusable(self, cause: str) -> PipelineError:
        """The one message for an engine that cannot be loaded, with the command that makes it anew."""
        words: list[object] = ["MODEL.onnx", "-o", self.path]
        if made := self.sidecar:
            words = [self.path.with_name(made.origin.name), "-o", self.path, f"--{made.precision}"]
            words += ["--batch", made.batch] if made.spec else []
        return PipelineError(f"cannot use {self.path}: {cause}. Rebuild it on this machine: {command('build', *words)}")
