"""The public `Detector`: it takes inputs in, and hands them to a back end through the batching queue."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.backends import open_backend
from pipeline.backends.base import Backend, BackendOptions
from pipeline.backends.inputs import HostImage, load_image, on_gpu
from pipeline.backends.request import Classes, conf_by_class, min_scores_for, thresholds_for, wanted_classes
from pipeline.batching import BatchQueue, QueueStats
from pipeline.classes import ClassConf, Conf, parse_conf
from pipeline.errors import ImageError, PipelineError
from pipeline.images.pages import has_pages
from pipeline.images.pictures import Frame
from pipeline.models.cache import runnable_model
from pipeline.results import BatchResult, Detections, Failure, Result
from pipeline.streaming import Streamer, VideoSource
from pipeline.video import is_live, is_video, public_name

if TYPE_CHECKING:
    from pipeline.video.feed import Feed


class Detector:
    """Runs an engine on TensorRT, or an ONNX file on ONNX Runtime.

    It can be used from many threads at once, whose images then share batches. Close it, or use it in a `with` block.

    Args:
        model: an .engine or .onnx file.
        device: "auto", "cpu" (ONNX files) or a GPU's number (engines).
        conf, iou, max_det, agnostic: override the model's. Where an engine has them baked in, only
            what can be met exactly is accepted: a higher `conf` and a lower `max_det`.
            `conf` is a number, or one for each class: "0.3,person=0.5", or {None: 0.3, "person": 0.5}.
        classes: names or numbers to keep.
        batch: images per batch; by default as many as the engine takes.
        bit_depth: how many bits of 16-bit images are in use, where the file does not say.
        decoder: where JPEGs and video are decoded: "auto", "gpu" or "cpu".

    Attributes:
        names: the model's classes.
        thresholds: those in force. Its `conf` is the lowest of any class.
        class_conf: FP64 [classes], each class's threshold.
        batch: images per batch.
        backend: what runs the model, in words.
        spec: the model's description.

    Raises:
        PipelineError: the model cannot be loaded, or cannot meet an option. From any method: the detector is closed,
            or was opened before the process forked.
        OutOfMemoryError, InternalError: from any method too. Both are kinds of `PipelineError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | int = "auto",
        conf: Conf = None,
        iou: float | None = None,
        max_det: int | None = None,
        agnostic: bool | None = None,
        classes: Classes = None,
        batch: int | None = None,
        bit_depth: int | None = None,
        decoder: str = "auto",
    ) -> None:
        class_conf = parse_conf(conf)
        self._options = BackendOptions(device, class_conf.lowest, iou, max_det, agnostic, batch, bit_depth, decoder)
        self.model = runnable_model(model, device, batch=batch)
        backend = open_backend(self.model, self._options)
        self.spec = backend.spec
        self.names = backend.spec.names
        self.class_conf = self._conf_by_class(class_conf, otherwise=backend.thresholds.conf)
        self.thresholds = replace(backend.thresholds, conf=float(self.class_conf.min()))
        self.batch = backend.batch
        self.backend = backend.name
        self._wanted = wanted_classes(self.names, classes)
        self._default_min_scores = min_scores_for(self.class_conf, self._wanted)
        self._backend: Backend | None = backend
        self._queue = BatchQueue(_run_batch, full=backend.batch, most=backend.group, workers=backend.workers)
        weakref.finalize(self, self._queue.close)  # ends the queue's threads, also at exit

    def __call__(self, image: Any, *, conf: Conf = None, classes: Classes = None) -> Detections:
        """Detect in one image, and wait for the result.

        Args:
            image: a path, encoded bytes, an HWC BGR array (on the host or the GPU) or a PIL image.
            conf, classes: replace the detector's own for this image.

        Raises:
            ImageError: the image cannot be used.
        """
        min_scores = self._min_scores(conf, classes)
        return self._queue.call(_Work(self, [self._take_still(image, copy=False)], min_scores, single=True), 1)

    def submit(
        self, image: Any, *, conf: Conf = None, classes: Classes = None, block: bool = True
    ) -> Future[Detections]:
        """Queue one image, as for a call, and return a future of its result.

        An array may be changed as soon as this returns. The future raises `ImageError` if the image cannot be used.

        Args:
            block: while the queue is full, wait for room. Otherwise raise `QueueFullError`.
        """
        min_scores = self._min_scores(conf, classes)
        work = _Work(self, [self._take_still(image, copy=True)], min_scores, single=True)
        return self._queue.submit(work, 1, block)

    def stream(
        self,
        inputs: Iterable[Any],
        *,
        stride: int = 1,
        keep_frames: bool = False,
        conf: Conf = None,
        classes: Classes = None,
    ) -> Iterator[Result]:
        """Detect in many images and videos: lazily, in batches and in order.

        Args:
            inputs: whatever a call takes, video files, and the URLs of streams. Anything but a list, a tuple or an
                array is read on another thread, so that results come out while it waits for its next item.
            stride: use every Nth frame of a video.
            keep_frames: hand each frame back, as `Detections.image`.
            conf, classes: replace the detector's own for these inputs.

        Yields:
            `Detections` for each image or frame, and a `Failure` in place of an input that cannot be used. If `inputs`
            raises, so does this, after the results of all that came before.
        """
        if stride < 1:
            raise PipelineError(f"the stride must be at least 1, not {stride}")
        min_scores = self._min_scores(conf, classes)
        streamer = Streamer(
            queue=self._queue,
            submit=lambda items: self._queue.submit(_Work(self, items, min_scores, single=False), len(items)),
            open_feeds=partial(self._open_feeds, stride=stride, keep_frames=keep_frames),
            batch=self.batch,
            group=self._open().group,
            depth=self._open().workers + 1,
        )
        if _is_one_input(inputs):
            inputs = [inputs]
        if isinstance(inputs, list | tuple) or hasattr(inputs, "shape"):
            yield from streamer.from_list(self._take(item, copy=False) for item in inputs)
        else:
            # A generator may refill one buffer for each image, long before the earlier ones have been used.
            yield from streamer.from_iterator(self._take(item, copy=True) for item in inputs)

    def warm_up(self) -> None:
        """Make now the buffers and CUDA graphs that would otherwise slow the first full batches."""
        self._open().warm_up()

    def stats(self) -> QueueStats:
        """The images that are `waiting`, the queue's `capacity`, and the `batches` and `images` run so far."""
        return self._queue.stats()

    def close(self) -> None:
        """Finish the images that were queued, and free the model's memory. Any later use raises `PipelineError`."""
        if self._queue.is_inherited:
            return
        self._queue.close()
        backend = self._backend
        self._backend = None
        if backend is not None:
            backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Backend:
        backend = self._backend
        self._queue.check_open()
        assert backend is not None  # it goes only after the queue has closed
        return backend

    def _min_scores(self, conf: Conf, classes: Classes) -> np.ndarray:
        if conf is None and classes is None:
            return self._default_min_scores
        class_conf = self._conf_by_class(parse_conf(conf), otherwise=self.class_conf)
        wanted = self._wanted if classes is None else wanted_classes(self.names, classes)
        return min_scores_for(class_conf, wanted)

    def _conf_by_class(self, conf: ClassConf, otherwise: float | np.ndarray) -> np.ndarray:
        """Each class's threshold. Refuses one that lies below what an engine has baked in."""
        class_conf = conf_by_class(self.names, conf, otherwise)
        thresholds_for(self.spec, self.model, self.spec.tail != "runtime", conf=float(class_conf.min()))
        return class_conf

    def _take(self, item: Any, copy: bool) -> Any:
        """An input as an item for the back end, or as a `VideoSource`. This part runs on the input's own thread."""
        if isinstance(item, str):
            if is_video(item):
                return VideoSource(item)
            if "://" in item and not os.path.lexists(item):
                return Failure(public_name(item), "it is neither a file nor a stream. Fetch it, and give its bytes")
            return item
        if isinstance(item, os.PathLike):
            return self._take(os.fsdecode(item), copy)
        if isinstance(item, bytes | Failure):
            return item
        if isinstance(item, bytearray | memoryview):
            return bytes(item)
        try:
            if on_gpu(item):
                return self._open().take_gpu_array(item, copy)
            if copy:
                image = load_image(item, self.spec.canvas, self._options.bit_depth)
                return HostImage(image.pixels.copy(), image.placement)
        except ImageError as error:
            return Failure(None, str(error))
        return item

    def _take_still(self, image: Any, copy: bool) -> Any:
        """As `_take`, where there is one result. Of an animation or a file with pages, that is the first image's."""
        item = self._take(image, copy)
        if not isinstance(item, VideoSource):
            return item
        if not is_live(item.name) and has_pages(item.name):
            return item.name
        return Failure(public_name(item.name), "it is a video. Use `stream`, which yields a result for each frame")

    def _open_feeds(self, names: Iterable[str], stride: int, keep_frames: bool) -> Iterator["Feed"]:
        from pipeline.video.feed import open_feeds

        gpu = None if self._options.decoder == "cpu" else self._open().gpu
        return open_feeds(names, stride=stride, keep_frames=keep_frames, gpu=gpu, bit_depth=self._options.bit_depth)


class _Work(NamedTuple):
    """One caller's images in the queue. They keep their detector alive."""

    detector: Detector
    items: list[Any]
    min_scores: np.ndarray  # [1,classes]
    single: bool  # the caller wants one `Detections` or an `ImageError`, not an iterator of results


def _run_batch(batch: list[_Work], alone: bool) -> list[Any]:
    first = batch[0]
    backend = first.detector._backend
    assert backend is not None
    min_scores = first.min_scores
    if any(work.min_scores is not min_scores for work in batch):
        rows = np.concatenate([work.min_scores for work in batch])
        min_scores = rows.repeat([len(work.items) for work in batch], axis=0)
    found = backend.run([item for work in batch for item in work.items], min_scores, alone)

    answers: list[Any] = []
    start = 0
    for work in batch:
        if work.single:
            result = _result(found, start, work.items[0])
            answers.append(result.exception() if isinstance(result, Failure) else result)
        else:
            # Only what labels each result is kept, so that pixels are freed before the caller gets to them.
            labels = [_label(item) for item in work.items]
            answers.append(map(partial(_result, found), range(start, start + len(labels)), labels))
        start += len(work.items)
    return answers


def _label(item: Any) -> Any:
    if isinstance(item, str | Failure):
        return item
    if isinstance(item, Frame):
        return item._replace(pixels=None)  # type: ignore[arg-type]
    return None


def _result(found: BatchResult, index: int, item: Any) -> Result:
    """One image's result, with what its item says about where it came from."""
    if isinstance(item, str):
        return found.image(index, item)
    if isinstance(item, Failure):
        return item
    if not isinstance(item, Frame):
        return found.image(index)
    result = found.image(index, item.source)
    if isinstance(result, Detections):
        result.frame = item.number
        result.time = item.time
        result.image = item.image
        result.pixel_aspect = item.pixel_aspect
    return result


def _is_one_input(inputs: Any) -> bool:
    """Whether this is itself an image or a path. An image's rows or planes would each pass for a grey image."""
    shape: Sequence[int] = getattr(inputs, "shape", ())
    if len(shape) == 2 or (len(shape) == 3 and (shape[2] <= 4 or shape[0] in (1, 3, 4))):
        return True
    return isinstance(inputs, str | bytes | bytearray | memoryview | os.PathLike) or not isinstance(inputs, Iterable)
