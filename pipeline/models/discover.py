"""Which model file a command takes."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pipeline import demo
from pipeline.errors import PipelineError, command, option, quote
from pipeline.files import sha256
from pipeline.gpu.device import gpu_count
from pipeline.models.files import CHECKPOINT_SUFFIXES, ENGINE_SUFFIXES, WEIGHTS, is_checkpoint, read_sidecar
from pipeline.models.lineage import ModelFile, is_named_after_its_source, staleness
from pipeline.spec import Origin, sidecar_path

log = logging.getLogger("pipeline")

Verb = Literal["export", "build", "detect", "eval", "bench"]

# Where the YOLO trainers save their checkpoints, and so where those get exported.
_TRAINING_RUNS = ("runs/*/weights", "runs/*/*/weights", "runs/*/*/*/weights")


def model_for(
    verb: Verb, given: Path | None, device: object = "auto", inputs: Iterable[str | os.PathLike[str]] = ()
) -> Path:
    """The model that a command works on: `given`, or else the newest file in ./weights that it can use.

    A command that runs a model takes a checkpoint there, or else another tool's ONNX file, only if none of the user's
    has been exported. It warns if it passes over a newer one.

    Args:
        verb: the command. "detect" also serves any other command that runs a model.
        given: the model that the user named, if any.
        device: with "cpu", no engine is taken.
        inputs: the sources or the dataset that the model is to run on. The demo model is taken only for ./samples.

    Raises:
        PipelineError: there is no model, it is stale or damaged, or the user may well mean another.
    """
    if given:
        if verb != "export":
            _check_named(given)
        return given
    if verb == "export":
        chosen = _to_export()
    elif verb == "build":
        chosen = _to_build()
    else:
        chosen = _to_run(verb, list(inputs), engines=device != "cpu" and gpu_count() > 0)
    log.info("Using %s, as no model was named", chosen)
    return chosen


def fp16_twin(engine: Path) -> Path | None:
    """For an INT8 engine, an FP16 one beside it that was built from the same float model in the same way."""
    recipe = _recipe(engine, "int8")
    if recipe is None:
        return None
    for other in sorted(engine.parent.iterdir()):
        if other.suffix.lower() in ENGINE_SUFFIXES and _recipe(other, "fp16") == recipe:
            return other
    return None


def _recipe(engine: Path, precision: str) -> tuple[object, ...] | None:
    """All that went into an engine of this precision, but the precision. None for any other engine."""
    try:
        model = ModelFile.read(engine)
    except (PipelineError, OSError):  # a damaged neighbour is no twin
        return None
    sidecar = model.sidecar
    if sidecar is None or sidecar.precision != precision:
        return None
    return model.graphs[0].sha256, sidecar.batch, sidecar.opt_level, sidecar.portable, sidecar.tensorrt, sidecar.gpu


def _check_named(path: Path) -> None:
    """Refuse a stale model, unless the user has set it apart from its source by giving it another name."""
    if path.suffix.lower() not in (".onnx", *ENGINE_SUFFIXES) or not path.is_file():
        return  # whatever opens the model says what is wrong with it
    model = ModelFile.read(path)
    if is_named_after_its_source(model):
        _check_fresh(model)


def _check_fresh(model: ModelFile) -> None:
    stale = staleness(model)
    if stale is None:
        return
    if is_named_after_its_source(model):
        companion = f", along with {sidecar_path(model.path).name}" if model.sidecar else ""
        way_through = f"move it to another folder or give it another name{companion}"
    else:
        way_through = "name it in the command"
    raise PipelineError(
        f"{model.path} is out of date: {stale.changed} has changed since it was made. Make it again, with the same "
        f"options as before: {' && '.join(stale.renewal)}\nTo use it as it is, {way_through}."
    )


def _to_export() -> Path:
    """The demo comes last however new the clone is, because a download may keep its publisher's date."""
    bundled = None
    for source in _exportable(_newest_first([WEIGHTS])):
        if not _is_demo_checkpoint(source):
            return source
        bundled = source

    trained = _own_checkpoint(_newest_first(_nearby_folders()))
    if trained:
        raise PipelineError(f"no checkpoint of yours is in ./{WEIGHTS}. Name one: {command('export', trained)}")
    if bundled is None:
        example = command("export", "yolo11n.pt")
        raise PipelineError(f"no checkpoint in ./{WEIGHTS}. Put one there, or name one: {example}")
    _warn_of_demo(bundled)
    return bundled


def _exportable(files: Iterable[Path]) -> Iterator[Path]:
    """Checkpoints, and ONNX files from other tools."""
    for file in files:
        if is_checkpoint(file):
            yield file
        elif file.suffix.lower() == ".onnx":
            try:
                if ModelFile.read(file).spec is None:
                    yield file
            except PipelineError as error:  # exporting again is the cure, so this must not stop the export
                log.warning("warning: passing over a file: %s", error)


def _to_build() -> Path:
    floats = (model for model in _models(_newest_first([WEIGHTS]), engines=False) if not model.graphs)
    own, bundled = _own_and_demo(floats)

    other = _newer_nearby(own, engines=False)
    if other:
        raise PipelineError(f"your newest model is not in ./{WEIGHTS}. Name it: {command('build', other.path)}")
    model = own or _demo_for_want_of_another(bundled)
    _check_fresh(model)
    return model.path


def _to_run(verb: Verb, inputs: list[str | os.PathLike[str]], engines: bool) -> Path:
    files = _newest_first([WEIGHTS])
    on_samples = bool(inputs) and all(map(demo.is_sample, inputs))
    if on_samples:
        newest = next(_models(files, engines), None)
        if newest and _is_demo(newest):
            return _fresh_engine_or_itself(newest, files, engines)
    own, bundled = _own_and_demo(_models(files, engines))

    other = _newer_nearby(own, engines)
    if other:
        naming = option("model", quote(other.path))
        raise PipelineError(f"your newest model is not in ./{WEIGHTS}. Name it by adding: {naming}")
    if own:
        chosen = _fresh_engine_or_itself(own, files, engines)
        _warn_of_newer_source(own, files)
        return chosen
    waiting = next(_own_sources(files), None)
    if waiting:
        return waiting

    published = option("model", "yolo11n.pt")
    if not (bundled or any(map(_is_demo_checkpoint, files))):
        raise PipelineError(f"no model is in ./{WEIGHTS}. Name yours, or a published one: {published}")
    on_noise = verb == "bench" and not inputs
    if not (on_noise or on_samples):
        raise PipelineError(
            f"./{WEIGHTS} holds only the demo model, which finds the shapes in ./{demo.SAMPLES} and nothing else. "
            f"Name your own model, or one for COCO's objects: {published}"
        )
    chosen = _fresh_engine_or_itself(bundled, files, engines) if bundled else WEIGHTS / demo.CHECKPOINT_NAME
    if on_noise:
        _warn_of_demo(chosen)
    return chosen


def _fresh_engine_or_itself(model: ModelFile, files: list[Path], engines: bool) -> Path:
    """An ONNX file's engine is preferred to it, since exporting the same graph again does not outdate that."""
    if engines and not model.is_engine:
        built = [ModelFile.read(file) for file in files if _is_built_from(file, model.path)]
        for engine in built:
            if staleness(engine) is None:
                return engine.path
        if built:
            model = built[0]
    _check_fresh(model)
    return model.path


def _is_built_from(file: Path, graph: Path) -> bool:
    if file.suffix.lower() not in ENGINE_SUFFIXES or not sidecar_path(file).exists():
        return False
    return read_sidecar(file).origin.name == graph.name


def _demo_for_want_of_another(bundled: ModelFile | None) -> ModelFile:
    """The demo model, unless there is none or a model of the user's is waiting to be exported."""
    waiting = next(_own_sources(_newest_first([WEIGHTS])), None)
    if waiting:
        raise PipelineError(f"{waiting} has not been exported. First run: {command('export', waiting)}")
    if bundled is None:
        raise PipelineError(f"no exported model in ./{WEIGHTS}. Name one, or first run: {command('export')}")
    _warn_of_demo(bundled.path)
    return bundled


def _warn_of_demo(path: Path) -> None:
    log.warning("warning: %s is the demo model, for ./%s only. To use your own model, name it.", path, demo.SAMPLES)


def _own_and_demo(models: Iterable[ModelFile]) -> tuple[ModelFile | None, ModelFile | None]:
    """The first of the user's own models, or else the first that is the demo."""
    bundled = None
    for model in models:
        if not _is_demo(model):
            return model, None
        bundled = bundled or model
    return None, bundled


def _newer_nearby(chosen: ModelFile | None, engines: bool) -> ModelFile | None:
    """Another network of the user's that was exported or built outside ./weights after `chosen`."""
    since = _modified(chosen.path) if chosen else -1
    for file in _newest_first(_nearby_folders()):
        if _modified(file) <= since:
            break
        with suppress(PipelineError, OSError):  # nobody asked for this file
            for model in _models([file], engines):
                if model.spec and not _is_demo(model) and _network(model) != _network(chosen):
                    return model
    return None


def _network(model: ModelFile | None) -> str | None:
    """The hash of the checkpoint behind a model."""
    return model.spec.origin.sha256 if model and model.spec else None


def _models(files: Iterable[Path], engines: bool) -> Iterator[ModelFile]:
    """Those of the files that can detect. Each is opened only when it is reached, and a damaged one raises."""
    suffixes = (".onnx", *ENGINE_SUFFIXES) if engines else (".onnx",)
    for file in files:
        if file.suffix.lower() in suffixes:
            model = ModelFile.read(file)
            another_tools_engine = model.is_engine and model.sidecar is None
            if model.spec or another_tools_engine:
                yield model


def _warn_of_newer_source(model: ModelFile, files: list[Path]) -> None:
    """Warn if a network has come after `model` that is passed over because it has not been exported."""
    network = _network(model)
    if network is None:
        return
    for source in _own_sources([file for file in files if _modified(file) > _modified(model.path)]):
        if sha256(source) != network:
            message = "warning: %s is newer than your last export. To use it instead, add: %s"
            log.warning(message, source, option("model", quote(source)))
            return


def _own_sources(files: list[Path]) -> Iterator[Path]:
    """The user's first checkpoint among the files, and then the ONNX files from other tools."""
    checkpoint = _own_checkpoint(files)
    if checkpoint:
        yield checkpoint
    yield from (file for file in _exportable(files) if not is_checkpoint(file))


def _own_checkpoint(files: list[Path]) -> Path | None:
    """The user's first checkpoint among the files. Of a training run's, that is its best and not its last."""
    for file in files:
        if is_checkpoint(file) and not _is_demo_checkpoint(file):
            best = file.with_name("best.pt")
            return best if file.name == "last.pt" and best.is_file() else file
    return None


def _is_demo(model: ModelFile) -> bool:
    return model.spec is not None and demo.is_demo(model.spec.origin)


def _is_demo_checkpoint(file: Path) -> bool:
    return file.name == demo.CHECKPOINT_NAME and demo.is_demo(Origin(file.name, sha256(file)))


def _nearby_folders() -> list[Path]:
    return [Path(), *(folder for pattern in _TRAINING_RUNS for folder in Path().glob(pattern))]


def _newest_first(folders: Iterable[Path]) -> list[Path]:
    """The model files in the folders, without the hidden ones, which are drafts."""
    suffixes = (".onnx", *ENGINE_SUFFIXES, *CHECKPOINT_SUFFIXES)
    files = [file for folder in folders for file in folder.glob("[!.]*") if file.suffix.lower() in suffixes]
    return sorted(filter(Path.is_file, files), key=_modified, reverse=True)


def _modified(file: Path) -> int:
    return file.stat().st_mtime_ns
