"""What a model file was made from, and whether that has changed since.

An ONNX file names its checkpoint and an engine its ONNX file, each with a hash. A model is stale if a file of that name
lies beside it and has another hash. A source that is absent says nothing: models are deployed without theirs. Nor does
a file that only took over its source's name, as after `export theirs/best.onnx -o weights/best.onnx`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import PipelineError, command
from pipeline.files import sha256
from pipeline.models.files import ENGINE_SUFFIXES, default_onnx_name, read_sidecar, rebuild_words
from pipeline.spec import Origin, Sidecar, Spec, sidecar_path

_TAGS = (".int8", ".fp32", ".e2e")  # what `export` and `build` add to a source's name


@dataclass(frozen=True)
class ModelFile:
    """An ONNX file or an engine, with what it says of itself."""

    path: Path
    spec: Spec | None  # None for another tool's file, and for a graph that is no detector
    sidecar: Sidecar | None = None

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        """Raises a `PipelineError` if the ONNX file or the engine's sidecar is damaged."""
        if path.suffix.lower() not in ENGINE_SUFFIXES:
            from pipeline.graph import onnxfile  # slow to import, and an engine does not need it

            return cls(path, onnxfile.load(path)[1])
        if not sidecar_path(path).exists():
            return cls(path, None)
        sidecar = read_sidecar(path)
        return cls(path, sidecar.spec, sidecar)

    @property
    def is_engine(self) -> bool:
        return self.path.suffix.lower() in ENGINE_SUFFIXES

    @property
    def graphs(self) -> list[Origin]:
        """The ONNX files that it was built from: the float one, then any calibrated one."""
        origins = []
        if self.spec and self.spec.quantized_from:
            origins.append(self.spec.quantized_from)
        if self.sidecar and self.sidecar.origin not in origins:
            origins.append(self.sidecar.origin)
        return origins

    def beside(self, origin: Origin) -> Path:
        return self.path.with_name(Path(origin.name).name or self.path.name)


class Staleness(NamedTuple):
    changed: Path  # the source that is no longer what the model was made from
    renewal: list[str]  # the commands that make the model anew


def staleness(model: ModelFile) -> Staleness | None:
    """Why a model is stale and how to renew it. None if it is up to date."""
    for origin in model.graphs:
        if _has_changed(model, origin):
            graph = model.beside(origin)
            return Staleness(graph, [*_renewal_of(graph), _build_command(model, graph)])
    if model.spec is None or not _has_changed(model, model.spec.origin):
        return None

    checkpoint = model.beside(model.spec.origin)
    if not model.graphs:
        return Staleness(checkpoint, [_export_command(checkpoint, model.path)])
    graph = model.beside(model.graphs[0])
    return Staleness(checkpoint, [_export_command(checkpoint, graph), _build_command(model, graph)])


def is_named_after_its_source(model: ModelFile) -> bool:
    """Whether a model has the name that `export` or `build` gave it by default, as `best.int8.engine` has."""
    sources = model.graphs
    if model.spec:
        sources.append(model.spec.origin)
    return _base_name(model.path) in {_base_name(model.beside(origin)) for origin in sources}


def _base_name(path: Path) -> str:
    stem = Path(path.stem)
    while stem.suffix in _TAGS:
        stem = Path(stem.stem)
    return stem.name


def _has_changed(model: ModelFile, origin: Origin) -> bool:
    source = model.beside(origin)
    if source == model.path or not source.is_file():
        return False
    return sha256(source) != origin.sha256 and not _is_made_from(source, origin)


def _is_made_from(file: Path, origin: Origin) -> bool:
    if file.suffix.lower() != ".onnx":
        return False
    try:
        spec = ModelFile.read(file).spec
    except PipelineError:
        return False
    return spec is not None and origin in (spec.origin, spec.quantized_from)


def _renewal_of(graph: Path) -> list[str]:
    """The export that has to come first, if an engine's ONNX file is stale in its turn."""
    try:
        model = ModelFile.read(graph)
    except PipelineError:
        return []  # `build` will say what is wrong with it
    stale = None if model.graphs else staleness(model)
    return stale.renewal if stale else []


def _export_command(source: Path, graph: Path) -> str:
    if graph == default_onnx_name(source):
        return command("export", source)
    return command("export", source, "-o", graph)


def _build_command(model: ModelFile, graph: Path) -> str:
    if model.sidecar:
        return command("build", *rebuild_words(graph, model.path, model.sidecar))
    return command("build", graph, "-o", model.path, "--int8")
