"""Writing an engine file and its sidecar."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from pipeline import spec as specs
from pipeline.build import timing_cache
from pipeline.build.builder import Settings, build_plan
from pipeline.errors import PipelineError, option
from pipeline.files import atomic, write_atomic
from pipeline.gpu import trt
from pipeline.graph.shapes import Profile
from pipeline.graph.tails import PLUGIN
from pipeline.models.files import EngineFile, read_sidecar
from pipeline.ownership import check_replaceable, record_written
from pipeline.spec import Origin, Sidecar, Spec, sidecar_path

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

log = logging.getLogger("pipeline")


def usable_tail(spec: Spec) -> Spec:
    """`spec`, with the runtime tail where this TensorRT lacks the plugin."""
    if spec.tail != "efficient" or spec.end_to_end or trt.has_plugin(PLUGIN):
        return spec
    log.warning("warning: this TensorRT has no %s. The engine ends at the candidates; `detect` does the NMS", PLUGIN)
    return replace(spec, tail="runtime")


def check_engine_replaceable(engine: Path, *, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Refuse to build to `engine` if that, or the sidecar's place, holds a file that has to stay."""
    check_replaceable(engine, overwrite=overwrite, inputs=inputs, is_ours=_matches_its_sidecar)
    check_replaceable(sidecar_path(engine), overwrite=overwrite, inputs=inputs, is_ours=lambda _: _has_sidecar(engine))


def write_engine(
    model: onnx.ModelProto,
    spec: Spec | None,
    origin: Origin,
    profile: Profile,
    settings: Settings,
    gpu: "Gpu",
    engine: Path,
) -> None:
    """Build a graph and write the plan to `engine`, with its sidecar. `origin` is the graph's ONNX file."""
    start = time.monotonic()
    version = trt.api().__version__
    if spec:
        spec = usable_tail(spec)
    if settings.timing_cache is None:
        settings = replace(settings, timing_cache=timing_cache.default_path(gpu.name), overwrite_cache=True)
    log.info(
        "Building %s with TensorRT %s for %s at level %d. This takes minutes; %s is quickest.",
        settings.precision.upper(),
        version,
        gpu.name,
        settings.opt_level,
        option("opt_level", 0),
    )
    plan = build_plan(model, spec, profile, settings, gpu)
    sidecar = Sidecar(
        spec=spec,
        origin=origin,
        precision=settings.precision,
        batch=max((sizes.most[0] for sizes in profile.values()), default=1),
        opt_level=settings.opt_level,
        tensorrt=version,
        gpu=gpu.name,
        compute_capability=gpu.compute_capability,
        size=len(plan),
        sha256=hashlib.sha256(plan).hexdigest(),
    )
    # The plan is safely on disk before the sidecar changes, and takes its name right after.
    with atomic(engine) as draft:
        write_atomic(draft, plan)
        write_atomic(sidecar_path(engine), specs.dumps(sidecar).encode())
    record_written(engine)
    record_written(sidecar_path(engine))
    log.info("Wrote %s (%.1f MB) in %.0f s", engine, len(plan) / 1e6, time.monotonic() - start)


def _matches_its_sidecar(engine: Path) -> bool:
    try:
        return EngineFile.read(engine).sidecar is not None
    except PipelineError:
        return False


def _has_sidecar(engine: Path) -> bool:
    try:
        read_sidecar(engine)
    except PipelineError:
        return False
    return True
