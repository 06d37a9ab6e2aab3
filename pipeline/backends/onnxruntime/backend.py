"""The ONNX Runtime back end. It runs a graph up to its candidates and does the tail's work in NumPy."""

import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from pipeline.backends.base import BackendOptions, Launch, StageEnded, launches
from pipeline.backends.finish import finish
from pipeline.backends.inputs import copy_image, load_image
from pipeline.backends.masks import trace_on_cpu
from pipeline.backends.nms import Candidates, select_batch
from pipeline.backends.onnxruntime.cropping import MIN_SCORE, crop_branches
from pipeline.backends.request import apply_options, users_max_det
from pipeline.backends.tiled import TiledRun, Tiler
from pipeline.concurrency import LastingPool, cores
from pipeline.errors import ImageError, PipelineError, command
from pipeline.geometry import to_planes
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.onnxfile import CANDIDATE_COUNT
from pipeline.results import BatchResult
from pipeline.spec import INPUT, PROTOS
from pipeline.tiling.grid import Tiling

_FIRST_CANDIDATES = 1024  # K, until an image needs more


class OnnxBackend:
    """A `Backend`. Unlike an engine it never runs out of candidates: it asks the graph for more."""

    name = "ONNX Runtime on the CPU"
    gpu = None

    def __init__(self, path: Path, options: BackendOptions) -> None:
        if options.decoder == "gpu":
            raise PipelineError(f"an ONNX file runs on the CPU, decoding included. For a GPU: {command('build', path)}")
        model, spec = onnxfile.load_detector(path)
        if options.batch and spec.fixed_batch and options.batch > spec.fixed_batch:
            raise PipelineError(f"this model takes at most {spec.fixed_batch} images at once, not {options.batch}")
        self.spec = replace(spec, tail="runtime")  # the file's own tail is taken off, so any thresholds will do
        self.thresholds = apply_options(self.spec, path, options)
        self.batch = options.batch or spec.fixed_batch or 1
        self.group = self.batch
        self.workers = min(cores(), 16)  # an image for each core is faster than all cores on each image
        self._bit_depth = options.bit_depth
        self._tile_threads = LastingPool(self.workers, "pipeline-tile")  # they start when they are needed
        self._users_max_det = users_max_det(spec, options)
        self._tiler = None
        tiling = Tiling.from_options(spec.canvas, options.tile, options.tile_overlap)
        if tiling:
            agnostic = self.thresholds.agnostic
            has_limit = self._users_max_det is not None
            self._tiler = Tiler(tiling, self.batch, agnostic, options.bit_depth, self._tile_threads, has_limit)
        self._candidate_count = _FIRST_CANDIDATES
        self._model = crop_branches(onnxfile.detach_tail(model, spec))
        _make_candidate_count_an_input(self._model)
        self._sessions = {cores(): open_session(self._model)}  # by their number of threads
        self._sessions_lock = threading.Lock()
        self._interrupted = False

    def run(
        self, items: list[Any], min_scores: np.ndarray, alone: bool, stage_ended: StageEnded | None = None
    ) -> BatchResult:
        stage_ended = stage_ended or (lambda stage: None)
        if self._tiler:
            return self._run_tiles(self._tiler, TiledRun(items, min_scores, [], {}), alone, stage_ended)
        images = []
        errors = {}
        for index, item in enumerate(items):
            try:
                images.append((index, *load_image(item, self.spec.canvas, self._bit_depth)))
            except ImageError as error:
                errors[index] = str(error)
        stage_ended("decode")
        parts = []
        for launch in launches(images, self.batch):
            planes = self._letterbox(launch)
            stage_ended("preprocess")
            parts.append((launch.indices, self._infer(planes, launch, launch.own_rows(min_scores), alone)))
            stage_ended("inference")
        return BatchResult.merge(parts, errors)

    def take_gpu_array(self, array: Any, copy: bool) -> Any:
        raise ImageError("the array is on a GPU, but an ONNX file runs on the CPU. Use an engine, or a NumPy array.")

    def copy_image(self, image: Any) -> Any:
        return copy_image(image, self.spec.canvas, self._bit_depth, shrink=self._tiler is None)

    def gpu_drawer(self, threads: int) -> None:
        return None

    def warm_up(self, all_sizes: bool = False) -> None:
        self._session(alone=False)

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        self._tile_threads.shutdown()
        self._sessions.clear()

    def _run_tiles(self, tiler: Tiler, run: TiledRun, alone: bool, stage_ended: StageEnded) -> BatchResult:
        """The tiles of all calls share one thread for each core, so that even a single picture keeps them busy."""

        def infer(launch: Launch, min_scores: np.ndarray, is_only_launch: bool) -> BatchResult:
            if self._interrupted:
                raise PipelineError("this Detector was interrupted")
            return self._infer(self._letterbox(launch), launch, min_scores, alone and is_only_launch)

        with closing(tiler.load(run, range(len(run.items)))) as groups:
            for pictures in groups:
                stage_ended("decode")
                tiler.detect(run, pictures, infer, side_by_side=True)
                stage_ended("inference")
        return BatchResult.merge(run.parts, run.errors)

    def _letterbox(self, launch: Launch) -> np.ndarray:
        pad = self.spec.canvas.pad
        planes = [to_planes(*image, pad) for image in zip(launch.pixels, launch.placements, strict=True)]
        planes += planes[-1:] * ((self.spec.fixed_batch or 0) - len(planes))
        return np.stack(planes) if len(planes) > 1 else planes[0][None]

    def _infer(self, planes: np.ndarray, launch: Launch, min_scores: np.ndarray, alone: bool) -> BatchResult:
        spec = self.spec
        anchors = spec.anchors * planes.shape[2] * planes.shape[3] // (spec.canvas.height * spec.canvas.width)
        while True:
            count = min(self._candidate_count, anchors)
            inputs = {INPUT: planes, MIN_SCORE: min_scores.min()[None], CANDIDATE_COUNT: np.array([count], np.int64)}
            outputs = self._session(alone).run(None, inputs)
            candidates = Candidates(*(output[: len(launch.indices)] for output in outputs))
            survivors = select_batch(candidates, spec, self.thresholds, min_scores, exhaustive=count == anchors)
            ran_out = survivors.cut_short & (survivors.counts < self.thresholds.max_det)
            if not ran_out.any():
                break
            self._candidate_count = 4 * count  # for later images too: one crowd seldom comes alone
        trace = None if candidates.protos is None else partial(trace_on_cpu, candidates.protos)
        return finish(survivors, launch.placements, min_scores, spec, self._users_max_det, trace)

    def _session(self, alone: bool) -> onnxruntime.InferenceSession:
        threads = cores() if alone else cores() // self.workers
        with self._sessions_lock:
            if threads not in self._sessions:
                self._sessions[threads] = open_session(self._model, threads)
            return self._sessions[threads]


def _make_candidate_count_an_input(model: onnx.ModelProto) -> None:
    """Let each run choose K."""
    graph = model.graph
    names = [tensor.name for tensor in graph.initializer]
    del graph.initializer[names.index(CANDIDATE_COUNT)]
    graph.input.append(onnx.helper.make_tensor_value_info(CANDIDATE_COUNT, onnx.TensorProto.INT64, [1]))
    for output in graph.output:
        if output.name != PROTOS:
            output.type.tensor_type.shape.dim[1].dim_param = "candidates"
