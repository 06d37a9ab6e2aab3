"""Writing an engine file and its sidecar."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline import spec as specs
from pipeline.errors import PipelineError
from pipeline.files import atomic, write_atomic
from pipeline.gpu import trt
from pipeline.graph.tails import PLUGIN
from pipeline.models.discover import fp16_twin
from pipeline.models.files import EngineFile, read_sidecar
from pipeline.ownership import check_replaceable, record_written
from pipeline.spec import Spec, sidecar_path

log = logging.getLogger("pipeline")


def usable_tail(spec: Spec) -> Spec:
    """`spec`, with the runtime tail where this TensorRT lacks the plugin."""
    if spec.tail != "efficient" or spec.end_to_end or trt.has_plugin(PLUGIN):
        return spec
    log.warning("warning: this TensorRT has no %s, so the engine has no NMS. `detect` and `Detector` do it", PLUGIN)
    return replace(spec, tail="runtime")


def check_engine_replaceable(engine: Path, *, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Refuse to build to `engine` if that, or the sidecar's place, holds a file that has to stay."""
    check_replaceable(engine, overwrite=overwrite, inputs=inputs, is_ours=_matches_its_sidecar)
    check_replaceable(sidecar_path(engine), overwrite=overwrite, inputs=inputs, is_ours=lambda _: _has_sidecar(engine))


def write_engine(file: EngineFile) -> None:
    """Write a plan and its sidecar."""
    assert file.sidecar is not None
    # The plan is safely on disk before the sidecar changes, and takes its name right after.
    with atomic(file.path) as draft:
        write_atomic(draft, file.plan)
        write_atomic(sidecar_path(file.path), specs.dumps(file.sidecar).encode())
    record_written(file.path)
    record_written(sidecar_path(file.path))


def compare_with_fp16(engine: Path) -> None:
    """Warn if an INT8 engine is no faster than an FP16 engine beside it that was built alike from the same graph."""
    twin = fp16_twin(engine)
    if twin is None:
        return
    int8 = read_sidecar(engine).verification
    fp16 = read_sidecar(twin).verification
    if int8 and fp16 and 0 < int8.images_per_second <= fp16.images_per_second:
        log.warning(
            "warning: on this GPU, INT8 is no faster than %s (%s against %s images/s), which is more accurate",
            twin,
            f"{int8.images_per_second:,.0f}",
            f"{fp16.images_per_second:,.0f}",
        )


def _matches_its_sidecar(engine: Path) -> bool:
    try:
        return EngineFile.read(engine).sidecar is not None
    except PipelineError:
        return False


def _has_sidecar(engine: Path) -> bool:
    try:
        read_sidecar(engine)
    except (PipelineError, OSError):
        return False
    return True
