"""The benchmark of one model: an engine or an ONNX file, alone and, given images, from files to records."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline import sources
from pipeline.backends import choose_gpu
from pipeline.backends.tensorrt.engine import open_gpu
from pipeline.bench.report import ModelTiming, Report, Twin
from pipeline.bench.stages import time_stages
from pipeline.errors import PipelineError, option
from pipeline.gpu import trt
from pipeline.graph.shapes import Profile
from pipeline.models.discover import fp16_twin
from pipeline.results import Failure

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

_MOST_SECONDS = 3600


@dataclass(frozen=True)
class BenchOptions:
    """What to measure.

    Attributes:
        source: an image, a folder or a glob to time the whole way on. Without it, the model runs on noise.
        device: "auto", "cpu" (ONNX files) or a GPU's number (engines).
        batch: images per batch; by default what an engine was tuned for, and 1 on the CPU.
        shapes: for a graph that is no detector, as `parse_shapes` gives them. Each input is timed at its usual one.
        plugin: TensorRT plugin libraries to load first.
        seconds: how long each measurement runs.
        layers: also time each layer.

    Raises:
        PipelineError: a value is out of range, or two options exclude each other.
    """

    source: str | os.PathLike[str] | None = None
    device: str | int = "auto"
    batch: int | None = None
    shapes: Profile = field(default_factory=dict)
    plugin: Sequence[Path] = ()
    seconds: float = 3
    layers: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.seconds < _MOST_SECONDS:
            raise PipelineError(f"{option('seconds')} must be between 0 and {_MOST_SECONDS}, not {self.seconds}")
        if self.batch is not None and self.batch < 1:
            raise PipelineError(f"{option('batch')} must be at least 1, not {self.batch}")
        if self.shapes and (self.batch or self.source):
            raise PipelineError(f"{option('shapes')} goes with neither {option('batch')} nor a source. Leave one out.")


def run_benchmark(model: Path, options: BenchOptions) -> Report:
    """Time an engine or an ONNX file. An INT8 engine is compared with its FP16 twin, if that lies beside it.

    Raises:
        PipelineError: the model cannot be loaded or cannot meet an option, or the source holds no usable image.
    """
    gpu = _prepare_gpu(model, options)
    stages = None
    photos = None
    if options.source:
        paths = _image_paths(options.source)
        stages, photos = time_stages(model, paths, options.device, options.batch, options.seconds)

    twin = None
    if gpu is None:
        alone = _time_on_cpu(model, options, photos)
    else:
        alone = _time_on_gpu(model, gpu, options, photos)
        twin = _time_twin(model, alone, gpu, options.seconds, photos)
    return Report(model, "noise" if photos is None else "photos", alone, twin, stages)


def _prepare_gpu(model: Path, options: BenchOptions) -> "Gpu | None":
    """The GPU for an engine, with the plugins loaded. None for an ONNX file."""
    ordinal = choose_gpu(model, options.device)
    if ordinal is None:
        if options.plugin:
            raise PipelineError(f"{option('plugin')} is for engines; ONNX Runtime loads no TensorRT plugins")
        return None
    gpu = open_gpu(ordinal)
    trt.load_plugins(options.plugin)
    return gpu


def _image_paths(source: str | os.PathLike[str]) -> list[str]:
    entries = sources.find([source], videos=False).inputs
    paths = [entry for entry in entries if isinstance(entry, str)]
    if paths:
        return paths
    if entries and isinstance(entries[0], Failure):
        raise entries[0].exception()
    raise PipelineError(f"{os.fspath(source)} holds no image. Name other images, or none to time the model on noise.")


def _time_on_cpu(model: Path, options: BenchOptions, photos: np.ndarray | None) -> ModelTiming:
    from pipeline.bench.graph import time_graph

    return time_graph(
        model,
        batch=options.batch,
        profile=options.shapes,
        photos=photos,
        seconds=options.seconds,
        layers=options.layers,
    )


def _time_on_gpu(model: Path, gpu: "Gpu", options: BenchOptions, photos: np.ndarray | None) -> ModelTiming:
    from pipeline.bench.engine import time_engine

    shapes = {name: shape_range.usual for name, shape_range in options.shapes.items()}
    return time_engine(
        model, gpu, batch=options.batch, shapes=shapes, photos=photos, seconds=options.seconds, layers=options.layers
    )


def _time_twin(model: Path, int8: ModelTiming, gpu: "Gpu", seconds: float, photos: np.ndarray | None) -> Twin | None:
    from pipeline.bench.engine import time_engine

    twin = fp16_twin(model)
    if twin is None:
        return None
    fp16 = time_engine(twin, gpu, batch=None, shapes=int8.shapes, photos=photos, seconds=seconds, layers=False)
    return Twin(twin, fp16.images_per_second, speedup=int8.images_per_second / fp16.images_per_second)
