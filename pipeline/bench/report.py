"""What a benchmark found. Times are in milliseconds, unless a name says otherwise."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.bench.layers import Layer, overhead_share
from pipeline.bench.timing import Spread

Shapes = dict[str, tuple[int, ...]]  # by the name of the input


@dataclass(frozen=True)
class Split:
    """One batch: the host's time to enqueue it, and the GPU's for each of the three steps."""

    enqueue: float
    copy_in: float
    compute: float
    copy_out: float


@dataclass(frozen=True)
class EngineDetails:
    """The figures that only an engine has."""

    precision: str | None  # None for an engine that another tool built
    cuda_graph: bool
    split_ms: Split
    gpu_memory_mib: float  # the engine and one context


@dataclass(frozen=True)
class ModelTiming:
    """A model on its own, with its inputs at hand."""

    backend: str
    shapes: Shapes
    images_per_second: float
    latency_ms: Spread  # of one batch
    load_seconds: float
    layers: list[Layer] | None = None
    engine: EngineDetails | None = None


@dataclass(frozen=True)
class Twin:
    """The FP16 engine that an INT8 one is compared with."""

    model: Path
    images_per_second: float
    speedup: float  # the INT8 engine's rate over this one's


@dataclass(frozen=True)
class StageTiming:
    """The way from files to records."""

    stage_ms_per_image: dict[str, float]  # read, decode, preprocess, inference and write, each run alone
    end_to_end_images_per_second: float  # with the stages overlapped


@dataclass(frozen=True)
class Report:
    """All figures of one benchmark. `stages` needs a source, and `fp16_twin` an INT8 engine that has one."""

    model: Path
    input: Literal["photos", "noise"]
    alone: ModelTiming
    fp16_twin: Twin | None
    stages: StageTiming | None

    def to_json(self) -> dict[str, Any]:
        """The figures as one object for `json.dumps`. What was not measured has no key."""
        alone = self.alone
        figures = {
            "model": str(self.model),
            "input": self.input,
            "backend": alone.backend,
            "shapes": alone.shapes,
            "images_per_second": alone.images_per_second,
            "latency_ms": asdict(alone.latency_ms),
            "load_seconds": alone.load_seconds,
        }
        if alone.engine:
            figures.update(asdict(alone.engine))
        if alone.layers is not None:
            figures["layers"] = [asdict(layer) for layer in alone.layers]
            figures["overhead_share"] = overhead_share(alone.layers)
        if self.fp16_twin:
            figures["fp16_twin"] = {**asdict(self.fp16_twin), "model": str(self.fp16_twin.model)}
        if self.stages:
            figures.update(asdict(self.stages))
        return figures


def batch_size(shapes: Shapes) -> int:
    """The images in one run: the first dimension of the first input that has any."""
    for shape in shapes.values():
        if shape:
            return shape[0]
    return 1
