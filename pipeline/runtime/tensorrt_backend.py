"""The TensorRT back end.

A call to `run` takes one batch through every stage in turn: read, decode, infer. The stages overlap because several
calls run side by side, each with a stager of its own, and take turns on a few runners.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from pipeline.errors import ImageError, PipelineError
from pipeline.files import cores
from pipeline.media.decode import read
from pipeline.media.jpeg import JpegHeader, gpu_header
from pipeline.media.pictures import DeviceImage
from pipeline.results import Detections
from pipeline.runtime import nvjpeg, trt
from pipeline.runtime.backend import run_by_canvas
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu_arrays import GpuArrays
from pipeline.runtime.inputs import Fitted, fit
from pipeline.runtime.letterbox import Placement, place
from pipeline.runtime.rack import Rack
from pipeline.runtime.request import Request
from pipeline.runtime.runner import Runner
from pipeline.runtime.staging import Stager, decoded_size
from pipeline.spec import INPUT, Spec

log = logging.getLogger("pipeline")

DECODED_BYTES = 320 << 20  # of JPEGs that one call holds on the GPU at a time; a larger image is decoded on the CPU
_NOT_JPEG = (".png", ".webp", ".tif", ".tiff", ".bmp", ".avif", ".heic")  # read on the threads that decode them


class TensorRTBackend:
    workers = 4
    _RUNNERS = 2

    def __init__(self, engine: Engine, spec: Spec, request: Request, batch: int | None, decoder: str) -> None:
        self.gpu, most = engine.gpu, engine.inputs[INPUT].most[0]
        if batch and batch > most:
            raise PipelineError(f"this engine takes at most {most} images at once. Build it with --batch {batch}.")
        self.batch, self._canvas = batch or most, spec.canvas
        self._fit = partial(fit, canvas=spec.canvas, bit_depth=request.bit_depth)
        self._threads = ThreadPoolExecutor(cores(), "pipeline-decode")
        self._arrays = GpuArrays(self.gpu)
        codec = self._threads.submit(_codec, engine, decoder)  # it loads while the first runner is made
        with self.gpu.current():
            self.stagers = Rack(partial(Stager, self.gpu), self.workers)
            # While one runner's results are unpacked, another keeps the GPU busy. Masks take longer to unpack.
            self.runners = Rack(
                partial(Runner, engine, spec, request, self.batch), self._RUNNERS + (spec.task == "segment")
            )
        self.codec = codec.result()
        where = "the CPU" if not self.codec else "hardware" if self.codec.hardware else "the GPU"
        self.name = f"TensorRT {trt.api().__version__} on {self.gpu.name}, JPEG decoding on {where}"

    def run(self, items: list[Any], alone: bool) -> list[Detections | ImageError]:
        results: dict[int, Detections | ImageError] = {}
        ready: list[tuple[int, DeviceImage, Placement]] = []
        on_host: dict[int, Any] = {}  # futures, and items that are not worth one
        jpegs: list[tuple[int, bytes, JpegHeader]] = []

        def infer(images: tuple[DeviceImage, ...], placements: tuple[Placement, ...]) -> list[Detections]:
            with self.runners.lend() as runner:
                return runner.run(images, placements, alone)

        def decode_jpegs() -> None:
            assert self.codec
            numbers, files, headers = zip(*jpegs, strict=True)
            jpegs.clear()
            for number, image in zip(numbers, stager.decode(self.codec, files, headers, alone), strict=True):
                if image:
                    ready.append(self._placed(number, image))
                else:  # the CPU finds out whether the file is at fault, and why
                    on_host[number] = self._threads.submit(self._fit, items[number])

        with self.gpu.current(), self.stagers.lend() as stager:
            room = DECODED_BYTES
            for number, item in enumerate(items):
                if isinstance(item, DeviceImage):
                    ready.append(self._placed(number, item))
                elif jpeg := self._for_nvjpeg(item):
                    if (size := decoded_size(jpeg[1]) + len(jpeg[0])) > room and jpegs:
                        decode_jpegs()
                        results |= run_by_canvas(ready, self.batch, infer)
                        ready.clear()
                        room = DECODED_BYTES
                    jpegs.append((number, *jpeg))
                    room -= size
                else:
                    quick = len(items) == 1 or isinstance(item, Fitted | np.ndarray)
                    on_host[number] = item if quick else self._threads.submit(self._fit, item)
            if jpegs:
                decode_jpegs()

            fitted = {}
            for number, item in on_host.items():
                try:
                    fitted[number] = item.result() if isinstance(item, Future) else self._fit(item)
                except ImageError as error:
                    results[number] = ImageError(str(error))  # without its traceback, which holds the batch
            if fitted:
                images = stager.upload([pixels for pixels, _ in fitted.values()], alone)
                for (number, (_, at)), image in zip(fitted.items(), images, strict=True):
                    ready.append((number, image, at))
            results |= run_by_canvas(ready, self.batch, infer)
        return [results[number] for number in range(len(items))]

    def warm_up(self) -> None:
        with self.gpu.current():
            for runner in self.runners.fill():
                runner.warm_up()
            for stager in self.stagers.fill():
                stager.warm_up(self.codec, self.batch, self._canvas)

    def admit(self, array: Any, copy: bool) -> DeviceImage:
        return self._arrays.admit(array, copy)

    def close(self) -> None:
        self._threads.shutdown()

    def _placed(self, number: int, image: DeviceImage) -> tuple[int, DeviceImage, Placement]:
        return number, image, place(self._canvas, *image.upright_size)

    def _for_nvjpeg(self, item: Any) -> tuple[bytes, JpegHeader] | None:
        if self.codec is None:
            return None
        if isinstance(item, str) and not item[-5:].lower().endswith(_NOT_JPEG):
            try:
                item = read(item)
            except ImageError:
                return None  # the CPU's route reports it
        header = gpu_header(item) if isinstance(item, bytes) else None
        return (item, header) if header and decoded_size(header) <= DECODED_BYTES else None


def _codec(engine: Engine, decoder: str) -> nvjpeg.Codec | None:
    backends = {"cpu": (), "auto": (nvjpeg.HARDWARE,), "gpu": (nvjpeg.HARDWARE, nvjpeg.CUDA)}[decoder]
    try:
        codec = next((c for backend in backends if (c := nvjpeg.Codec(engine.gpu, backend)).available), None)
    except PipelineError as error:
        if decoder == "gpu":
            raise
        log.warning("warning: decoding JPEGs on the CPU: %s", error)
        return None
    if decoder == "gpu" and not codec:
        raise PipelineError("nvJPEG does not start on this GPU. Use --decoder cpu.")
    return codec
