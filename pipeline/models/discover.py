"""Which file in ./weights a command takes when it is given none."""

import logging
from pathlib import Path
from typing import Literal

from pipeline import demo
from pipeline.errors import PipelineError, command
from pipeline.files import sha256
from pipeline.gpu.device import gpu_count
from pipeline.models.files import CHECKPOINT_SUFFIXES, ENGINE_SUFFIXES, read_sidecar
from pipeline.spec import Origin, Spec, sidecar_path

log = logging.getLogger("pipeline")
WEIGHTS = Path("weights")


def model_for(verb: Literal["export", "build", "detect"], given: Path | None, device: object = "auto") -> Path:
    """`given`, or else the newest file that the command can use."""
    if given:
        return given
    files = sorted((f for f in WEIGHTS.glob("[!.]*") if f.is_file()), key=lambda f: -f.stat().st_mtime_ns)
    if verb == "export":
        chosen = _to_export(files)
        missing = f"no checkpoint in ./{WEIGHTS}. Put one there, or name one: {command('export', 'yolo11n.pt')}"
    elif verb == "build":
        floats = ((f, spec) for f in files if (spec := _spec(f)) and not spec.quantized_from)
        chosen = next((f for f, spec in floats if _fresh(f, spec.origin)), None)
        missing = f"no up-to-date ONNX file in ./{WEIGHTS}. Name one, or first run: {command('export')}"
    else:
        chosen = _to_detect(files, device != "cpu" and gpu_count() > 0)
        missing = f"no up-to-date model in ./{WEIGHTS}. Name one with --model, or first run: {command('export')}"
    if chosen is None:
        raise PipelineError(missing)
    log.info("Using %s, the newest fitting file in ./%s", chosen, WEIGHTS)
    return chosen


def fp16_twin(engine: Path) -> Path | None:
    """For an INT8 engine, an FP16 one beside it that was built from the same float model in the same way."""

    def recipe(file: Path, precision: str) -> tuple | None:
        made = read_sidecar(file) if sidecar_path(file).exists() else None
        if not made or made.precision != precision:
            return None
        source = (made.spec and made.spec.quantized_from) or made.origin
        return source.sha256, made.batch, made.opt_level, made.tensorrt, made.gpu

    own, others = recipe(engine, "int8"), (f for f in engine.parent.iterdir() if f.suffix.lower() in ENGINE_SUFFIXES)
    return next((other for other in sorted(others) if recipe(other, "fp16") == own), None) if own else None


def _to_export(files: list[Path]) -> Path | None:
    """A download may keep its publisher's date, so the bundled demo comes last however new the clone is."""
    sources = (f for f in files if f.suffix.lower() in CHECKPOINT_SUFFIXES or _spec(f) is None)
    first = next(sources, None)
    return next(sources, first) if first and sha256(first) == demo.SHA256 else first


def _to_detect(files: list[Path], gpu: bool) -> Path | None:
    engines = [f for f in files if gpu and f.suffix.lower() in ENGINE_SUFFIXES]
    for file in files:
        if file in engines and _engine_fits(file):
            return file
        if (spec := _spec(file)) and _fresh(file, spec.origin, spec.quantized_from):
            # Exporting the same graph again does not outdate its engine.
            own = (e for e in engines if sidecar_path(e).exists() and read_sidecar(e).origin.name == file.name)
            return next(filter(_engine_fits, own), file)
    return None


def _engine_fits(engine: Path) -> bool:
    if not sidecar_path(engine).exists():
        return True  # another tool's: nothing says what it was made from
    made = read_sidecar(engine)
    return made.spec is not None and _fresh(engine, made.origin, made.spec.origin, made.spec.quantized_from)


def _fresh(file: Path, *origins: Origin | None) -> bool:
    for origin in filter(None, origins):
        source = file.with_name(Path(origin.name).name or file.name)
        if source != file and source.is_file() and sha256(source) != origin.sha256:
            log.info("Passing over %s: %s has changed since it was made", file, source.name)
            return False
    return True


def _spec(file: Path) -> Spec | Literal[False] | None:
    """None for another tool's ONNX file, and False for anything that is no readable ONNX file."""
    if file.suffix.lower() != ".onnx":
        return False
    from pipeline.graph import onnxfile  # slow to import, and not needed where the newest file is an engine

    try:
        return onnxfile.load(file)[1]
    except PipelineError as error:
        log.warning("warning: passing over a file: %s", error)
        return False
