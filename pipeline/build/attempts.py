"""Building a graph in one form after another, until an engine proves right."""

import hashlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from pipeline.build.builder import BuildError, Settings, build_plan
from pipeline.build.forms import Form, formed_graph, forms_to_try
from pipeline.build.side_by_side import time_side_by_side
from pipeline.build.verification.check import Baseline, Verdict, check_engine, measure_speed
from pipeline.build.verification.samples import too_few_objects
from pipeline.errors import OutOfMemoryError, PipelineError, option
from pipeline.gpu import trt
from pipeline.graph.shapes import Profile
from pipeline.models.files import EngineFile
from pipeline.spec import Origin, Sidecar, Spec, Verification
from pipeline.text import counted

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

log = logging.getLogger("pipeline")


@dataclass(frozen=True)
class EngineRecipe:
    """All that an engine is made from."""

    model: onnx.ModelProto  # a detector's ends at the candidates
    spec: Spec | None
    origin: Origin  # the ONNX file
    profile: Profile
    settings: Settings
    gpu: "Gpu"
    path: Path  # where the engine will be written


def build_verified(recipe: EngineRecipe, baseline: Baseline | None) -> EngineFile:
    """The first engine that builds and agrees with `baseline`, if there is one. Nothing is written.

    Raises:
        PipelineError: no form gives a right engine.
        OutOfMemoryError: at once, since no other form needs less.
    """
    settings = recipe.settings
    log.info(
        "Building %s with TensorRT %s for %s at level %d. This takes minutes; %s is quickest.",
        settings.precision.upper(),
        trt.api().__version__,
        recipe.gpu.name,
        settings.opt_level,
        option("opt_level", 0),
    )
    failures: list[str] = []
    for form in forms_to_try(recipe.model, recipe.spec, settings.precision):
        if failures:
            log.warning("warning: %s Building it again %s.", failures[-1], form)
        try:
            file = _build(recipe, form)
            return _verified(file, recipe, form, baseline) if baseline else file
        except BuildError as error:
            failures.append(str(error))
    raise PipelineError(_no_engine(failures, recipe))


def _build(recipe: EngineRecipe, form: Form) -> EngineFile:
    settings = replace(recipe.settings, form=form)
    formed = formed_graph(recipe.model, recipe.spec, settings.precision, form)
    time_side_by_side(formed, recipe.profile, settings, recipe.gpu)
    plan = build_plan(recipe.model, recipe.spec, recipe.profile, settings, recipe.gpu)
    sidecar = Sidecar(
        spec=form.applied_to(recipe.spec),
        origin=recipe.origin,
        precision=settings.precision,
        batch=max((sizes.most[0] for sizes in recipe.profile.values()), default=1),
        opt_level=settings.opt_level,
        tensorrt=trt.api().__version__,
        gpu=recipe.gpu.name,
        compute_capability=recipe.gpu.compute_capability,
        size=len(plan),
        sha256=hashlib.sha256(plan).hexdigest(),
        portable=settings.portable,
    )
    return EngineFile(recipe.path, plan, sidecar, None)


def _verified(file: EngineFile, recipe: EngineRecipe, form: Form, baseline: Baseline) -> EngineFile:
    """`file`, with the result of its check in the sidecar."""
    assert file.sidecar and file.sidecar.spec
    verdict = _require_agreement(file, recipe, baseline)
    if file.sidecar.spec.tail != "runtime" and too_few_objects(baseline.samples):
        log.info("The model finds too little to check this engine by. Building a copy without thresholds to check.")
        verdict = _require_agreement(_build(recipe, replace(form, runtime_tail=True)), recipe, baseline)

    verification = Verification(
        form=str(form),
        images=len(baseline.samples),
        objects=verdict.objects,
        matched=verdict.matched,
        images_per_second=round(measure_speed(file, recipe.gpu), 1),
    )
    log.info(
        "Checked against ONNX Runtime on %s, at batch %s: %d of %d objects match. The engine runs %s images/s.",
        counted(verification.images, "image"),
        " and ".join(map(str, verdict.by_batch)),
        verification.matched,
        verification.objects,
        f"{verification.images_per_second:,.0f}",
    )
    return replace(file, sidecar=replace(file.sidecar, verification=verification))


def _require_agreement(file: EngineFile, recipe: EngineRecipe, baseline: Baseline) -> Verdict:
    try:
        verdict = check_engine(file, recipe.gpu, baseline)
    except OutOfMemoryError:
        raise
    except PipelineError as error:
        raise BuildError(f"the engine does not run ({error}).") from error
    for batch, agreement in verdict.by_batch.items():
        log.debug("At batch %d: %s", batch, agreement.figures())
    if verdict.fault:
        raise BuildError(f"the engine disagrees with {recipe.origin.name}: {verdict.fault}.")
    return verdict


def _no_engine(failures: list[str], recipe: EngineRecipe) -> str:
    sentences = [failures[0]]
    if len(failures) > 1:
        sentences.append(f"{counted(len(failures) - 1, 'safer form')} failed too.")
    if failures[-1] != failures[0]:
        sentences.append(f"In the last, {failures[-1]}")
    other_precision = {"fp32": "", "fp16": f"{option('fp32', True)} or ", "int8": "FP16 or "}[recipe.settings.precision]
    sentences.append(
        f"Nothing was written. Try {other_precision}another version of TensorRT, or run the ONNX file on the CPU."
    )
    return " ".join(sentences)
