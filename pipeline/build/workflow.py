"""The whole build: check the options and the outputs, calibrate, build, and write the files."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from pipeline.build.attempts import EngineRecipe, build_verified
from pipeline.build.builder import Settings
from pipeline.build.engine_file import check_engine_replaceable, compare_with_fp16, usable_tail, write_engine
from pipeline.build.int8.options import Int8Options, Method, Progress, int8_options, usual_folder
from pipeline.build.int8.quantizer import quantize
from pipeline.build.pictures import some_pictures
from pipeline.build.precision import is_quantized
from pipeline.build.timing_cache import default_path
from pipeline.build.triton import check_repository, write_repository
from pipeline.build.verification.check import Baseline
from pipeline.errors import PipelineError, command, option
from pipeline.files import sha256
from pipeline.gpu import trt
from pipeline.gpu.device import gpu_count
from pipeline.gpu.opening import open_gpu
from pipeline.graph import onnxfile
from pipeline.graph.shapes import parse_shapes, profile_for
from pipeline.graph.tails import attach_tail
from pipeline.models.files import ENGINE_SUFFIXES, is_engine
from pipeline.ownership import check_not_input, check_replaceable, record_written
from pipeline.spec import Origin, Precision, Spec

log = logging.getLogger("pipeline")

PathLike = str | os.PathLike[str]


def build_engine(
    model: PathLike,
    *,
    output: PathLike | None = None,
    fp32: bool = False,
    fp16: bool = False,
    int8: bool = False,
    batch: int | None = None,
    opt_level: int | None = None,
    workspace: int | None = None,
    timing_cache: PathLike | None = None,
    jobs: int | None = None,
    device: int | None = None,
    portable: bool = False,
    triton: PathLike | None = None,
    shapes: str | Sequence[str] = (),
    plugin: PathLike | Sequence[PathLike] = (),
    calib: PathLike | None = None,
    calib_method: Method | None = None,
    calib_images: int | None = None,
    max_float: float | None = None,
    no_guard: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Build a TensorRT engine from an ONNX file. This takes minutes.

    A detector's engine is compared with the ONNX graph before it is written. If it disagrees or does not build, safer
    forms of the graph are tried.

    Args:
        model: the ONNX file.
        output: the engine's file; by default beside the model. With `int8`, a name that ends in .onnx asks for the
            calibrated graph instead of an engine.
        fp32: build in full precision.
        fp16: build in half precision, which is the default.
        int8: calibrate on images and build in INT8. A graph with Q/DQ nodes is always built in INT8, as it is.
        batch: the largest batch, and the one that the engine is tuned for. Default 32.
        opt_level: TensorRT's optimisation level, from 0 to 5. Default 3.
        workspace: the most scratch memory for TensorRT's layers, in MiB.
        timing_cache: a file of kernel timings to use and add to. By default one in the user's cache folder.
        jobs: how many processes time kernels side by side. By default as many as cores and memory allow.
        device: the number of the GPU to build for. Default 0.
        portable: build for all GPUs from Ampere on, at some cost in speed, and not only for this kind.
        triton: a Triton model repository to add the model to.
        shapes: for a graph that is no detector, "NAME:1x3x480x640" or "NAME:MIN:OPT:MAX" for each input.
        plugin: TensorRT plugin libraries to load first.
        calib: the calibration images: a folder, a data.yaml or a video. Default ./calib, else ./images.
        calib_method: how ranges are chosen. Default "mse".
        calib_images: the most images to calibrate on. Default 512.
        max_float: the share of the work that may stay in float for accuracy. Default 0.25.
        no_guard: build even if INT8 fails the comparison with float.
        overwrite: also replace files that this program did not write, or that have been changed since.
        progress: called during calibration with the name of a stage, its steps done, and their total.

    Returns:
        The file to give to `Detector`. That is the engine. Without a GPU it is the calibrated graph with `int8`, and
        else `model` itself.

    Raises:
        PipelineError: an option does not fit, a file is in the way, INT8 fails its guard, no form of the graph gives
            a right engine, or `output` names an engine and there is no GPU.
    """
    source = _Source.read(Path(model))
    precision = _precision(source, fp32=fp32, fp16=fp16, int8=int8)
    calibration = _calibration(
        source,
        precision,
        overwrite,
        progress,
        calib=calib,
        calib_method=calib_method,
        calib_images=calib_images,
        max_float=max_float,
        no_guard=no_guard or None,
    )
    _check_ranges(batch=batch, opt_level=opt_level, workspace=workspace, jobs=jobs, device=device)
    profile = profile_for(source.model, source.spec, batch, parse_shapes(_as_list(shapes)))
    plugins = [Path(library) for library in _as_list(plugin)]
    repository = None if triton is None else Path(triton)
    settings = Settings(
        precision=precision,
        opt_level=Settings.opt_level if opt_level is None else opt_level,
        workspace_mib=workspace,
        timing_cache=None if timing_cache is None else Path(timing_cache).absolute(),
        overwrite_cache=overwrite,
        portable=portable,
        jobs=jobs,
    )

    target = _default_engine(source, precision) if output is None else Path(output)
    if calibration and target.suffix.lower() == ".onnx":
        _refuse_given(
            f"is for an engine, and {target} is a graph. Leave it out.",
            batch=batch,
            opt_level=opt_level,
            workspace=workspace,
            timing_cache=timing_cache,
            jobs=jobs,
            device=device,
            portable=portable or None,
            plugin=plugins or None,
        )
        return _write_calibrated_graph(source, calibration, target, repository, overwrite)
    if target.suffix.lower() not in ENGINE_SUFFIXES:
        raise PipelineError(f"an engine's name must end in {' or '.join(ENGINE_SUFFIXES)}, not {target.name}")
    if device is None and not gpu_count():
        if output is not None:
            raise _no_gpu_for(target, calibration is not None)
        return _without_gpu(source, calibration, repository, overwrite)

    gpu = open_gpu(device or 0)
    if portable and (need := trt.unmet_portable_need(gpu.name, gpu.compute_capability)):
        raise PipelineError(f"{option('portable', True)} {need}. Leave it out.")
    inputs = [source.path, *plugins]
    check_engine_replaceable(target, overwrite=overwrite, inputs=inputs)
    if settings.timing_cache:
        check_not_input(settings.timing_cache, inputs)  # only the builder can tell whether it is a timing cache
        if settings.opt_level == 0:
            log.warning("warning: %s keeps no timings, so %s is not used", option("opt_level", 0), timing_cache)
    else:
        settings = replace(settings, timing_cache=default_path(gpu.name, portable), overwrite_cache=True)
    if repository:
        check_repository(target, source.spec, repository, overwrite=overwrite)
    trt.load_plugins(plugins)

    graph, spec = _graph_to_build(source, calibration)
    start = time.monotonic()
    baseline = None
    if spec:
        spec = usable_tail(spec)
        images = calibration.calib if calibration else usual_folder(source.path, spec)
        baseline = _baseline(graph, spec, precision, images)
    engine = build_verified(EngineRecipe(graph, spec, source.origin, profile, settings, gpu, target), baseline)
    write_engine(engine)
    log.info("Wrote %s (%.1f MB) in %.0f s", target, len(engine.plan) / 1e6, time.monotonic() - start)
    compare_with_fp16(target)
    if repository:
        write_repository(target, repository, overwrite=overwrite)
    return target


@dataclass(frozen=True)
class _Source:
    """The ONNX file that is built."""

    path: Path
    model: onnx.ModelProto
    spec: Spec | None  # None for a graph that `export` did not write
    origin: Origin  # of the file itself

    @classmethod
    def read(cls, path: Path) -> "_Source":
        if is_engine(path):
            raise PipelineError(f"{path} is an engine already. Give the ONNX file that it was built from.")
        model, spec = onnxfile.load(path)
        return cls(path, model, spec, Origin(path.name, sha256(path)))


def _precision(source: _Source, *, fp32: bool, fp16: bool, int8: bool) -> Precision:
    asked: dict[Precision, bool] = {"fp32": fp32, "fp16": fp16, "int8": int8}
    chosen = [precision for precision in asked if asked[precision]]
    if len(chosen) > 1:
        raise PipelineError(f"give only one of {' and '.join(option(name, True) for name in chosen)}")
    if not is_quantized(source.model):
        return chosen[0] if chosen else "fp16"
    if fp32 or fp16:
        raise PipelineError(
            f"{source.path} has Q/DQ nodes, so it builds as INT8. For {option(chosen[0], True)}, give the float model."
        )
    return "int8"


def _calibration(
    source: _Source, precision: Precision, overwrite: bool, progress: Progress | None, **given: Any
) -> Int8Options | None:
    """How to calibrate, or None if this build does not. `given` holds the INT8 options, with None for the unset."""
    if precision != "int8" or is_quantized(source.model):
        _refuse_given(f"needs {option('int8', True)} and a model that is not quantised yet", **given)
        return None
    if source.spec is None:
        adopt = command("export", source.path)
        raise PipelineError(f"calibration needs to know the preprocessing. First run: {adopt}")
    return int8_options(source.path, source.spec, overwrite=overwrite, progress=progress, **given)


def _refuse_given(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise PipelineError(f"{option(name)} {reason}")


def _check_ranges(*, opt_level: int | None, **numbers: int | None) -> None:
    for name, value in numbers.items():
        least = 0 if name == "device" else 1
        if value is not None and not (isinstance(value, int) and value >= least):
            raise PipelineError(f"{option(name)} must be a whole number of at least {least}, not {value!r}")
    if opt_level not in (None, *range(6)):
        raise PipelineError(f"{option('opt_level')} must be from 0 to 5, not {opt_level!r}")


def _as_list(values: Any) -> list[Any]:
    """The values of an option that can be given once or several times."""
    return [values] if isinstance(values, (str, os.PathLike)) else list(values)


def _default_engine(source: _Source, precision: Precision) -> Path:
    if precision == "fp16":
        return source.path.with_suffix(".engine")
    stem = source.path.stem
    if is_quantized(source.model):
        stem = stem.removesuffix(".int8")
    return source.path.with_name(f"{stem}.{precision}.engine")


def _no_gpu_for(engine: Path, calibrating: bool) -> PipelineError:
    instead = "The ONNX file runs here as it is."
    if calibrating:
        instead = f"For the calibrated graph alone, give {option('output', str(engine.with_suffix('.onnx')))}"
    return PipelineError(f"cannot build {engine}: there is no NVIDIA GPU here, or no driver for it. {instead}")


def _without_gpu(source: _Source, calibration: Int8Options | None, repository: Path | None, overwrite: bool) -> Path:
    """Do what can be done on the CPU. Returns the ONNX file that stands in for the engine."""
    graph = source.path
    if calibration:
        graph = _write_calibrated_graph(source, calibration, graph.with_suffix(".int8.onnx"), repository, overwrite)
    elif repository:
        instead = command("export", source.path, "--triton", repository)
        raise PipelineError(f"without a GPU there is no engine for {option('triton')}. Use: {instead}")
    log.warning("No engine was built: there is no NVIDIA GPU here. `detect` runs %s on ONNX Runtime.", graph)
    log.info("On a machine with a GPU, run: %s", command("build", graph))
    return graph


def _write_calibrated_graph(
    source: _Source, calibration: Int8Options, target: Path, repository: Path | None, overwrite: bool
) -> Path:
    check_replaceable(target, overwrite=overwrite, inputs=[source.path], is_ours=onnxfile.is_ours)
    if repository:
        check_repository(target, source.spec, repository, overwrite=overwrite)

    graph, spec = _graph_to_build(source, calibration)
    assert spec is not None  # only detectors are calibrated
    onnxfile.save(attach_tail(graph, spec), spec, target)
    record_written(target)
    log.info("Wrote the calibrated graph %s", target)
    if repository:
        write_repository(target, repository, overwrite=overwrite)
    return target


def _baseline(graph: onnx.ModelProto, spec: Spec, precision: Precision, images: Path | None) -> Baseline | None:
    """What the engine must find. None for a graph that only TensorRT can run, such as one with plugins."""
    try:
        return Baseline.of(graph, spec, precision, some_pictures(images, spec.canvas) if images else ())
    except PipelineError as error:
        log.warning("warning: the engine will not be checked: %s", error)
        return None


def _graph_to_build(source: _Source, calibration: Int8Options | None) -> tuple[onnx.ModelProto, Spec | None]:
    """A detector up to its candidates, calibrated if that is asked for, or any other graph as it is."""
    if source.spec is None:
        return source.model, None
    graph = onnxfile.detach_tail(source.model, source.spec)
    if calibration is None:
        return graph, source.spec
    return quantize(graph, source.spec, calibration), replace(source.spec, quantized_from=source.origin)
