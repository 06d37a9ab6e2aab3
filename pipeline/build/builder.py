"""The TensorRT builder: an ONNX graph in, a plan out."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx

from pipeline.build.forms import Form, FormedGraph, formed_graph
from pipeline.build.monitor import BuildMonitor
from pipeline.build.timing_cache import TimingCache
from pipeline.errors import OutOfMemoryError, PipelineError, option
from pipeline.gpu import trt
from pipeline.graph.shapes import Profile
from pipeline.graph.tails import attach_tail
from pipeline.spec import NETWORK_NAME, Precision, Spec

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (workspace|memory)|bad_alloc", re.IGNORECASE)


class BuildError(PipelineError):
    """TensorRT gave no engine, or a wrong one, for a graph in one form. Another form may do better."""


@dataclass(frozen=True)
class Settings:
    """What the builder is told, besides the graph and its shapes."""

    precision: Precision = "fp16"
    opt_level: int = 3
    workspace_mib: int | None = None  # TensorRT's default is all of the GPU's memory
    timing_cache: Path | None = None
    overwrite_cache: bool = False  # replace that file if it does not fit, even if it is not ours
    portable: bool = False  # for all GPUs from Ampere on
    form: Form = field(default_factory=Form)
    jobs: int | None = None  # processes that time kernels side by side; by default as many as fit


class ParsedNetwork(NamedTuple):
    network: Any
    parser: Any  # owns the weights, so it must outlive the build


class Prepared(NamedTuple):
    """TensorRT's objects for one build."""

    builder: Any
    parsed: ParsedNetwork
    config: Any


def prepare(model: onnx.ModelProto, spec: Spec | None, profile: Profile, settings: Settings) -> Prepared:
    """Parse a graph and configure the builder for it.

    With a `spec`, the graph must end at the candidates. It is rewritten for speed, and gets its tail here.
    """
    formed = formed_graph(model, spec, settings.precision, settings.form)
    spec = settings.form.applied_to(spec)
    if spec:
        formed = formed._replace(model=attach_tail(formed.model, spec, for_engine=True))
    prepared = prepare_formed(trt.new_builder(), formed, profile, settings)
    if spec:
        prepared.parsed.network.name = NETWORK_NAME  # after parsing, which names the network too
    return prepared


def prepare_formed(builder: Any, formed: FormedGraph, profile: Profile, settings: Settings) -> Prepared:
    """As `prepare`, for a graph that is given to TensorRT as it is."""
    config = _configure(builder, profile, settings)
    if settings.precision == "fp32":
        config.clear_flag(trt.api().BuilderFlag.TF32)
    if formed.allow_int8:
        trt.allow_int8(config)
    parsed = _parse(builder, formed.model, formed.weakly_typed)
    if formed.pins:
        trt.set_precision(parsed.network, config, formed.pins.half, formed.pins.exact)
    return Prepared(builder, parsed, config)


def build_plan(
    model: onnx.ModelProto, spec: Spec | None, profile: Profile, settings: Settings, gpu: "Gpu | None"
) -> bytes:
    """Build a serialised engine, logging its progress meanwhile. The arguments are those of `prepare`."""
    # Level 0 keeps no timings, and its empty cache would only spoil a full one.
    cache_path = settings.timing_cache if settings.opt_level else None
    monitor = BuildMonitor()

    def work() -> bytes:
        with gpu.current() if gpu else nullcontext():
            builder, parsed, config = prepare(model, spec, profile, settings)
            timings = TimingCache(config, cache_path, settings.overwrite_cache) if cache_path else None
            monitor.is_attached = trt.report_phases(config, monitor)
            plan = builder.build_serialized_network(parsed.network, config)
            # Not after a failure: short of memory, TensorRT skips kernels that it would otherwise choose.
            if timings and (plan is not None or monitor.is_stopping):
                timings.save()
            if plan is None:
                raise _failure(trt.complaint(), settings)
            trt.complaint()  # about tactics that it skipped, which would be given as the reason for a later failure
            return bytes(plan)

    return monitor.run(work)


def is_short_of_memory(complaint: str) -> bool:
    """Whether TensorRT's errors speak of too little memory."""
    return bool(_OUT_OF_MEMORY.search(complaint))


def _failure(reason: str, settings: Settings) -> PipelineError:
    """The error for a build that gave no plan."""
    if not is_short_of_memory(reason):
        return BuildError(f"TensorRT could not build the engine ({reason}).")
    fix = f"Free some, or lower {option('batch')}."
    if settings.workspace_mib:
        fix = f"Free some, lower {option('batch')}, or change {option('workspace')}."
    return OutOfMemoryError(f"TensorRT ran out of memory ({reason}). {fix}")


def _configure(builder: Any, profile: Profile, settings: Settings) -> Any:
    api = trt.api()
    config = trt.new_config(builder)
    shapes = builder.create_optimization_profile()
    for name, sizes in profile.items():
        shapes.set_shape(name, sizes.least, sizes.usual, sizes.most)
    config.add_optimization_profile(shapes)
    config.builder_optimization_level = settings.opt_level
    config.profiling_verbosity = api.ProfilingVerbosity.DETAILED  # lets the benchmark name each layer's type
    if settings.portable:
        level = api.HardwareCompatibilityLevel.AMPERE_PLUS
        config.hardware_compatibility_level = level
        if config.hardware_compatibility_level != level:  # where it is not supported, TensorRT only logs that
            raise PipelineError(f"this TensorRT cannot build portable engines. Leave out {option('portable', True)}.")
    if settings.workspace_mib:
        config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, settings.workspace_mib << 20)
    return config


def _parse(builder: Any, model: onnx.ModelProto, weakly_typed: bool) -> ParsedNetwork:
    network = trt.new_network(builder, weakly_typed)
    parser = trt.api().OnnxParser(network, trt.logger())
    if parser.parse(model.SerializeToString()):
        return ParsedNetwork(network, parser)

    error = parser.get_error(0)
    reason = " ".join(error.desc().split())
    if 0 <= error.node() < len(model.graph.node):
        reason = f"{model.graph.node[error.node()].op_type}: {reason}"
    trt.complaint()  # the log only repeats it
    raise BuildError(
        f"TensorRT {trt.api().__version__} cannot read this graph ({reason}). If an operator comes from a plugin, "
        f"load that with {option('plugin')}."
    )
