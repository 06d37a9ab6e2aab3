"""Building an engine file and its sidecar."""

import hashlib
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from pipeline import spec as specs
from pipeline.build import timing_cache
from pipeline.build.builder import Settings, build_plan
from pipeline.files import atomic, write_atomic
from pipeline.gpu import trt
from pipeline.graph.shapes import Profile
from pipeline.graph.tails import PLUGIN
from pipeline.spec import Origin, Sidecar, Spec

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

log = logging.getLogger("pipeline")


def usable_tail(spec: Spec) -> Spec:
    """`spec`, with the runtime tail where this TensorRT lacks the plugin."""
    if spec.tail != "efficient" or spec.end_to_end or trt.has_plugin(PLUGIN):
        return spec
    log.warning("warning: this TensorRT has no %s. The engine ends at the candidates; `detect` does the NMS", PLUGIN)
    return replace(spec, tail="runtime")


def build_engine(
    model: onnx.ModelProto,
    spec: Spec | None,
    origin: Origin,
    profile: Profile,
    settings: Settings,
    gpu: "Gpu",
    out: Path,
) -> None:
    version, start = trt.api().__version__, time.monotonic()
    spec = spec and usable_tail(spec)
    if settings.timing_cache is None:
        settings = replace(settings, timing_cache=timing_cache.default_path(gpu.name))
    log.info(
        "Building %s with TensorRT %s for %s at level %d. This takes minutes; --opt-level 0 is quickest.",
        *(settings.precision.upper(), version, gpu.name, settings.opt_level),
    )
    plan = build_plan(model, spec, profile, settings, gpu)
    sidecar = Sidecar(
        spec=spec,
        origin=origin,
        precision=settings.precision,
        batch=max((most[0] for _, _, most in profile.values()), default=1),
        opt_level=settings.opt_level,
        tensorrt=version,
        gpu=gpu.name,
        compute_capability=gpu.compute_capability,
        size=len(plan),
        sha256=hashlib.sha256(plan).hexdigest(),
    )
    # The plan is safely on disk before the sidecar changes, and takes its name right after.
    with atomic(out) as draft:
        write_atomic(draft, plan)
        write_atomic(specs.sidecar_path(out), specs.dumps(sidecar).encode())
    log.info("Wrote %s (%.1f MB) in %.0f s", out, len(plan) / 1e6, time.monotonic() - start)
