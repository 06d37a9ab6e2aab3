"""The TensorRT builder: an ONNX graph in, a plan out."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from pipeline.build.precision import half_and_exact, is_quantized, to_half
from pipeline.build.rewrites import for_fp16, for_runtime_tail
from pipeline.errors import PipelineError
from pipeline.files import write_atomic
from pipeline.gpu import trt
from pipeline.graph.shapes import Profile
from pipeline.graph.tails import attach_tail
from pipeline.spec import Precision, Spec

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

log = logging.getLogger("pipeline")
HEARTBEAT_SECONDS = 15


@dataclass(frozen=True)
class Settings:
    precision: Precision = "fp16"
    opt_level: int = 3
    workspace_mib: int | None = None  # TensorRT's default is all of the GPU's memory
    timing_cache: Path | None = None


def prepare(model: onnx.ModelProto, spec: Spec | None, profile: Profile, settings: Settings) -> tuple[Any, Any, Any]:
    """TensorRT's builder, network (with its parser, which owns the weights) and configuration.

    With a `spec`, the graph must end at the candidates.
    """
    api, half = trt.api(), settings.precision != "fp32"
    builder = api.Builder(trt.logger())
    network, config = trt.new_network(builder), trt.new_config(builder)
    if spec and settings.precision == "fp16":
        model = for_fp16(model)
    if spec and half and spec.tail == "runtime":
        model = for_runtime_tail(model)
    pinned = None
    if half and trt.strongly_typed():
        model = to_half(model)
    elif half and is_quantized(model):
        trt.allow_int8(config)
    elif half:
        pinned = half_and_exact(model)
    if spec:
        model = attach_tail(model, spec, for_engine=True)
    parser = api.OnnxParser(network, trt.logger())
    if not parser.parse(model.SerializeToString()):
        first, nodes = parser.get_error(0), model.graph.node
        where = f"{nodes[first.node()].op_type}: " if 0 <= first.node() < len(nodes) else ""
        reason = where + " ".join(first.desc().split())
        trt.complaint()  # the log only repeats it
        raise PipelineError(
            f"TensorRT {api.__version__} cannot read this graph ({reason}). If an operator comes from a plugin, load "
            "that with --plugin; else try a newer TensorRT, or run the ONNX file on the CPU."
        )
    if pinned:
        narrow, exact = pinned
        trt.set_precision(network, config, narrow if spec else set(), exact)
    if not half:
        config.clear_flag(api.BuilderFlag.TF32)

    shapes = builder.create_optimization_profile()
    for name, (least, usual, most) in profile.items():
        shapes.set_shape(name, least, usual, most)
    config.add_optimization_profile(shapes)
    config.builder_optimization_level = settings.opt_level
    config.profiling_verbosity = api.ProfilingVerbosity.DETAILED  # for `bench --layers`
    if settings.workspace_mib:
        config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, settings.workspace_mib << 20)
    return builder, (network, parser), config


def build_plan(
    model: onnx.ModelProto, spec: Spec | None, profile: Profile, settings: Settings, gpu: "Gpu | None"
) -> bytes:
    def work() -> bytes:
        with gpu.current() if gpu else nullcontext():
            builder, (network, _parser), config = prepare(model, spec, profile, settings)
            # Level 0 keeps no timings, and its empty cache would only spoil a full one.
            path = settings.timing_cache if settings.opt_level else None
            if path:
                cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
                if not (cache and config.set_timing_cache(cache, False)):
                    log.info("Starting a new timing cache: %s does not fit this TensorRT and GPU", path)
                    config.set_timing_cache(cache := config.create_timing_cache(b""), False)
            plan = builder.build_serialized_network(network, config)
            if plan is None:
                raise PipelineError(
                    f"TensorRT could not build the engine ({trt.complaint()}). If memory ran out, free some, or lower "
                    "--batch or --workspace."
                )
            if path:
                with suppress(OSError):  # a read-only home costs only time
                    write_atomic(path, bytes(config.get_timing_cache().serialize()))
            return bytes(plan)

    return _with_heartbeat(work)


def _with_heartbeat(work: Callable[[], bytes]) -> bytes:
    """Run `work` on a thread of its own, so that this one can report and answer Ctrl-C."""
    outcome: list[bytes | BaseException] = []

    def run() -> None:
        try:
            outcome.append(work())
        except BaseException as error:
            outcome.append(error)

    thread, start = threading.Thread(target=run, daemon=True), time.monotonic()
    thread.start()
    thread.join(HEARTBEAT_SECONDS)
    while thread.is_alive():
        log.info("Still building after %d:%02d", *divmod(round(time.monotonic() - start), 60))
        thread.join(HEARTBEAT_SECONDS)
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]
