"""The TensorRT back end.

A call to `run` takes one batch through every stage in turn: read, decode, infer. The stages overlap because several
calls run side by side, each with a stager of its own, and take turns on a few runners.
"""

import logging
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from pipeline.backends.base import run_by_canvas
from pipeline.backends.inputs import Fitted, fit
from pipeline.backends.request import Request
from pipeline.backends.tensorrt.engine import Engine
from pipeline.backends.tensorrt.runner import Runner
from pipeline.backends.tensorrt.staging import Stager, groups
from pipeline.concurrency import ResourcePool, cores
from pipeline.errors import ImageError, PipelineError
from pipeline.geometry import Placement, place
from pipeline.gpu import nvjpeg, trt
from pipeline.gpu.arrays import GpuArrays
from pipeline.gpu.cuda import Gpu, Line
from pipeline.images.pictures import DeviceImage
from pipeline.results import Detections
from pipeline.spec import INPUT, Spec

log = logging.getLogger("pipeline")

Staged = tuple[int, DeviceImage, Placement]  # with its number in the batch
_NOT_JPEG = (".png", ".webp", ".tif", ".tiff", ".bmp", ".avif", ".heic")


class TensorRTBackend:
    workers = 6
    _RUNNERS = 3  # one on the GPU, one next in line, and one whose results are unpacked
    _FILLING = 16  # images that fill the GPU; smaller batches gain from running side by side

    def __init__(
        self, engine: Engine, spec: Spec, request: Request, batch: int | None, loading: Future[nvjpeg.Codec | None]
    ) -> None:
        self.gpu, most = engine.gpu, engine.inputs[INPUT].most[0]
        if batch and batch > most:
            raise PipelineError(f"this engine takes at most {most} images at once. Build it with --batch {batch}.")
        self.batch, self._canvas = batch or most, spec.canvas
        self._fit = partial(fit, canvas=spec.canvas, bit_depth=request.bit_depth)
        self._threads = ThreadPoolExecutor(cores(), "pipeline-decode")
        self._arrays, self._line = GpuArrays(self.gpu), Line(self.gpu)
        with self.gpu.current():
            self.runners = ResourcePool(partial(Runner, engine, spec, request, self.batch), self._RUNNERS)
            self._codec = codec = loading.result()
            self.stagers = ResourcePool(partial(Stager, self.gpu, codec), self.workers)
        enlargement = max(1, spec.canvas.height * spec.canvas.width / 640**2)  # a larger canvas takes no more memory
        self.group = math.ceil((128 if codec and not codec.hardware else 32) / enlargement)
        where = "the CPU" if not codec else "hardware" if codec.hardware else "the GPU"
        self.name = f"TensorRT {trt.api().__version__} on {self.gpu.name}, JPEG decoding on {where}"

    def run(self, items: list[Any], alone: bool) -> list[Detections | ImageError]:
        def infer(images: tuple[DeviceImage, ...], placements: tuple[Placement, ...]) -> list[Detections]:
            with self.runners.lend() as runner:
                stager.hand_over(runner.stream)
                return runner.run(images, placements, alone, self._line if len(images) >= self._FILLING else None)

        results: dict[int, Detections | ImageError] = {}
        with self.gpu.current(), self.stagers.lend() as stager:
            for ready in self.stage(stager, items, alone, results):
                results.update(run_by_canvas(ready, self.batch, infer))
        return [results[number] for number in range(len(items))]

    def stage(self, stager: Stager, items: list[Any], alone: bool, errors: dict[int, Any]) -> Iterator[list[Staged]]:
        """The items on the GPU, in as few groups as memory allows. Each group lasts until the next is asked for."""
        on_host: dict[int, Any] = {}  # futures, and items that are not worth one
        ready: list[Staged] = []
        waiting: list[tuple[int, str | bytes]] = []

        def to_cpu(number: int) -> None:
            """It also finds out why a file cannot be used."""
            quick = len(items) == 1 or isinstance(items[number], Fitted | np.ndarray)
            on_host[number] = items[number] if quick else self._threads.submit(self._fit, items[number])

        for number, item in enumerate(items):
            if isinstance(item, DeviceImage):
                ready.append((number, item, place(self._canvas, *item.upright_size)))
            elif self._codec and _may_be_jpeg(item):
                waiting.append((number, item))
            else:
                to_cpu(number)
        occupied = False  # the stager's memory, by images in `ready`
        while waiting:
            jpegs, others = stager.load(waiting)
            del waiting[: len(jpegs) + len(others)]
            for number in others:
                to_cpu(number)
            for group in groups(jpegs):
                if occupied:
                    yield ready
                    ready = []
                occupied = True
                for jpeg, image in zip(group, stager.decode(group, alone), strict=True):
                    if image:
                        ready.append((jpeg.number, image, place(self._canvas, *image.upright_size)))
                    else:
                        to_cpu(jpeg.number)

        fitted = {}
        for number, item in on_host.items():
            try:
                fitted[number] = item.result() if isinstance(item, Future) else self._fit(item)
            except ImageError as error:
                errors[number] = ImageError(str(error))  # without its traceback, which holds the batch
        if fitted:
            images = stager.upload([pixels for pixels, _ in fitted.values()])
            ready += [(number, image, at) for (number, (_, at)), image in zip(fitted.items(), images, strict=True)]
        yield ready

    def warm_up(self) -> None:
        with self.gpu.current():
            for runner in self.runners.fill():
                runner.warm_up()
            for stager in self.stagers.fill():
                stager.warm_up(max(self.batch, self.group), self._canvas)

    def admit(self, array: Any, copy: bool) -> DeviceImage:
        return self._arrays.admit(array, copy)

    def close(self) -> None:
        self._threads.shutdown()


def _may_be_jpeg(item: Any) -> bool:
    """Other formats are read on the threads that decode them."""
    return not item[-5:].lower().endswith(_NOT_JPEG) if isinstance(item, str) else isinstance(item, bytes)


def open_codec(gpu: Gpu, decoder: str) -> nvjpeg.Codec | None:
    backends = {"cpu": (), "auto": (nvjpeg.HARDWARE,), "gpu": (nvjpeg.HARDWARE, nvjpeg.CUDA)}[decoder]
    try:
        codec = next((c for backend in backends if (c := nvjpeg.Codec(gpu, backend)).available), None)
    except PipelineError as error:
        if decoder == "gpu":
            raise
        log.warning("warning: decoding JPEGs on the CPU: %s", error)
        return None
    if decoder == "gpu" and not codec:
        raise PipelineError("nvJPEG does not start on this GPU. Use --decoder cpu.")
    return codec
