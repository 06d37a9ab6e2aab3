"""The public `Detector`: takes inputs in, keeps a back end busy, and hands results out in order."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from pipeline.backends import choose_gpu
from pipeline.backends.base import Backend
from pipeline.backends.inputs import Fitted, fit, on_gpu
from pipeline.backends.request import Request, thresholds_for, wanted_classes
from pipeline.backends.tensorrt.engine import Engine, open_gpu
from pipeline.backends.tensorrt.foreign import recognise
from pipeline.errors import ImageError, PipelineError, command
from pipeline.gpu.device import wake
from pipeline.images.pictures import Frame
from pipeline.models.files import EngineFile
from pipeline.results import Detections, Failure, Result
from pipeline.spec import BIT_DEPTHS, MAX_CANDIDATES, Spec
from pipeline.video import is_video


class Detector:
    """Runs an engine on TensorRT, or an ONNX file on ONNX Runtime. Safe to use from several threads.

    Args:
        model: an .engine or .onnx file.
        device: "auto", "cpu" (ONNX files) or a GPU's number (engines).
        conf, iou, max_det, agnostic: override the model's. Where they are baked in, only what can be met exactly is
            accepted: a higher `conf` and a lower `max_det`.
        classes: names or numbers to keep.
        batch: images per batch; by default as many as the engine takes.
        bit_depth: how many bits of 16-bit images are in use, where the file does not say.
        decoder: where JPEGs and video are decoded: "auto", "gpu" or "cpu".
        lift_thresholds: treat an ONNX file as if it had been exported with `--nms runtime`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | int = "auto",
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        agnostic: bool | None = None,
        classes: Iterable[str | int] | None = None,
        batch: int | None = None,
        bit_depth: int | None = None,
        decoder: str = "auto",
        lift_thresholds: bool = False,
    ) -> None:
        path = Path(model)
        ordinal = choose_gpu(path, device)
        if decoder not in ("auto", "gpu", "cpu"):
            raise PipelineError(f"the decoder must be auto, gpu or cpu, not {decoder!r}")
        if bit_depth not in (None, *BIT_DEPTHS):
            raise PipelineError(f"the bit depth must be between 8 and 16, not {bit_depth}")
        if batch is not None and batch < 1:
            raise PipelineError(f"the batch size must be at least 1, not {batch}")

        def request_for(spec: Spec) -> Request:
            asked = {"conf": conf, "iou": iou, "max_det": max_det, "agnostic": agnostic}
            limits = thresholds_for(spec, path, spec.tail != "runtime", **asked)
            return Request(limits, wanted_classes(spec.names, classes), bit_depth)

        self._backend: Backend | None
        if ordinal is not None:
            wake(ordinal)
            file, gpu = EngineFile.read(path), open_gpu(ordinal)
            from pipeline.backends.tensorrt.backend import TensorRTBackend, open_codec

            with ThreadPoolExecutor(1) as aside:  # nvJPEG takes longer to start than an engine to load
                codec, engine = aside.submit(open_codec, gpu, decoder), Engine(file, gpu)
                self.spec = recognise(engine)
                self._request = request_for(self.spec)
                self._backend = TensorRTBackend(engine, self.spec, self._request, batch, codec)
        else:
            if decoder == "gpu":
                raise PipelineError(
                    f"an ONNX file runs on the CPU, decoding included. For a GPU: {command('build', path)}"
                )
            from pipeline.backends.onnxruntime.backend import OnnxBackend
            from pipeline.graph import onnxfile

            graph, spec = onnxfile.load_detector(path)
            most = spec.candidates if spec.canvas.smaller else min(spec.anchors, MAX_CANDIDATES)
            self.spec = replace(spec, tail="runtime", candidates=most) if lift_thresholds else spec
            self._request = request_for(self.spec)
            self._backend = OnnxBackend(graph, self.spec, self._request, batch)

        self.names, self.thresholds = self.spec.names, self._request.thresholds
        self.backend, self.batch, self._decoder = self._backend.name, self._backend.batch, decoder
        self._workers = ThreadPoolExecutor(self._backend.workers, "pipeline")

    def __call__(self, image: Any) -> Detections:
        """Detect in a path, encoded bytes, an HWC BGR array (on the host or the GPU) or a PIL image."""
        if _is_video(image):
            raise ImageError(f"{image} is a video. Use `stream`, which yields a result for each frame.")
        (result,) = self._run([self._admit(image, copy=False)], alone=True)
        if isinstance(result, Failure):
            raise result.exception()
        return result

    def stream(self, inputs: Iterable[Any], *, stride: int = 1, keep_frames: bool = False) -> Iterator[Result]:
        """Detect in many images and videos: lazily, in batches and in order. A bad input yields a `Failure`.

        Every `stride`-th frame of a video is used; `keep_frames` hands each frame back as `Detections.image`.
        """
        # The rows of one image would each pass for a grey image.
        shape: Sequence[int] = getattr(inputs, "shape", [])
        single = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
        if single or isinstance(inputs, str | bytes | bytearray | os.PathLike) or not isinstance(inputs, Iterable):
            inputs = [inputs]
        if stride < 1:
            raise PipelineError(f"the stride must be at least 1, not {stride}")
        # A generator may refill one buffer for each image, long before the earlier ones have been through the model.
        admit = partial(self._admit, copy=not (at_hand := isinstance(inputs, Sequence)))
        # With several canvases, a wider window lets each of them fill a batch.
        window = self.batch * (8 if self.spec.canvas.smaller and self.batch > 1 else 1)
        if at_hand:
            window *= -(-self._open().group // window)
        for moving, run in groupby(inputs, _is_video):
            if moving:
                from pipeline.video.feed import open_feeds

                gpu = self._open().gpu if self._decoder != "cpu" else None
                options = {"stride": stride, "keep_frames": keep_frames, "bit_depth": self._request.bit_depth}
                for feed in open_feeds(map(os.fspath, run), gpu=gpu, **options):  # type: ignore[arg-type]
                    with closing(feed):
                        yield from feed.in_order(self._run_batches(feed.batches(self.batch), not feed.live))
            else:
                yield from self._run_batches(_batches(map(admit, run), window), True)

    def warm_up(self) -> None:
        """Make now the buffers and CUDA graphs that would otherwise slow the first batches of `stream`."""
        self._open().warm_up()

    def close(self) -> None:
        """Finish the work in flight and free the model's memory."""
        backend, self._backend = self._backend, None
        self._workers.shutdown(cancel_futures=True)
        if backend:
            backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Backend:
        if self._backend is None:
            raise PipelineError("this Detector is closed")
        return self._backend

    def _admit(self, item: Any, copy: bool) -> Any:
        """The part of taking an input in that has to happen on the caller's thread."""
        if isinstance(item, str | bytes | Failure):
            return item
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, bytearray | memoryview):
            return bytes(item)
        try:
            if on_gpu(item):
                return self._open().admit(item, copy)
            if copy:
                pixels, at = fit(item, self.spec.canvas, self._request.bit_depth)
                return Fitted(pixels.copy(), at)
        except ImageError as error:
            return Failure(None, str(error))
        return item

    def _run_batches(self, batches: Iterable[list[Any]], ahead: bool) -> Iterator[Result]:
        """Results in order. With `ahead`, enough batches are in flight for their stages to overlap."""
        depth = self._open().workers + 1
        pending: deque[Future[list[Result]]] = deque()
        try:
            for batch in batches:
                if not ahead:
                    yield from self._run(batch, alone=True)
                    continue
                self._open()
                pending.append(self._workers.submit(self._run, batch, False))
                while pending and (len(pending) > depth or pending[0].done()):
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _run(self, items: list[Any], alone: bool) -> list[Result]:
        usable = [item.pixels if isinstance(item, Frame) else item for item in items if not isinstance(item, Failure)]
        found, results = iter(self._open().run(usable, alone)), []
        for item in items:
            result = item if isinstance(item, Failure) else next(found)
            source = item if isinstance(item, str) else item.source if isinstance(item, Frame) else None
            if isinstance(result, Detections):
                result.source = source
                if isinstance(item, Frame):
                    result.frame, result.time, result.image = item.number, item.time, item.image
            results.append(Failure(source, str(result)) if isinstance(result, ImageError) else result)
        return results


def _is_video(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and is_video(os.fspath(item))


def _batches(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(islice(items, size)):
        yield batch
