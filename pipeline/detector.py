"""The public `Detector`: it takes inputs in, and hands them to a back end through the batching queue."""

import io
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from pipeline import sources
from pipeline.backends import open_backend
from pipeline.backends.base import Backend, BackendOptions
from pipeline.backends.inputs import load_pixels, on_gpu
from pipeline.backends.request import Classes, conf_by_class, min_scores_for, thresholds_for, wanted_classes
from pipeline.batching import BatchQueue, QueueStats
from pipeline.classes import ClassConf, Conf, parse_conf
from pipeline.errors import ImageError, PipelineError, option
from pipeline.images.pages import has_pages
from pipeline.images.pictures import DeviceImage
from pipeline.models.cache import runnable_model
from pipeline.results import Detections, Failure, Result
from pipeline.streaming import Streamer, VideoSource, copied_bytes
from pipeline.video import holds_url, is_live, is_video, public_name
from pipeline.viewing.provenance import Keep, Provenance, provenance_of, result_of

if TYPE_CHECKING:
    from pipeline.outputs.drawing.files import GpuDrawer
    from pipeline.video.feed import Feed
    from pipeline.video.rounds import RoundTracker

_NO_SUCH_URL = (
    "it is neither a file nor a stream. Fetch it and give its bytes, or give a stream's URL by itself, as a string"
)


class _VideoOptions(NamedTuple):
    """The arguments of `open_feeds` that each stream chooses."""

    stride: int = 1
    keep_frames: bool = False
    tracker: "RoundTracker | None" = None


class Detector:
    """Finds objects in images and video, with TensorRT on a GPU or ONNX Runtime on the CPU.

    It can be used from many threads at once, whose images then share batches. Close it, or use it in a `with` block.

    Args:
        model: a checkpoint, an ONNX file or an engine. A checkpoint, or another tool's ONNX file, is exported and on
            a GPU built, once, into the user's cache.
        device: "auto", "cpu", or a GPU as 0, "cuda" or "cuda:0". With "auto", an ONNX file that `export` wrote runs
            on the CPU, and any other model on the first GPU if there is one.
        conf: keep scores above this. A number, or one for each class: "0.3,person=0.5" or {None: 0.3, "person": 0.5}.
        iou, max_det, agnostic: override the model's. An engine that has fixed thresholds accepts only what it
            can meet exactly: a higher `conf` and a lower `max_det`.
        classes: names or numbers to keep.
        batch: images per batch; by default as many as the engine takes.
        bit_depth: how many bits of 16-bit images are in use, where the file does not say.
        decoder: where JPEGs and video are decoded: "auto", "gpu" or "cpu".
        tile: also detect in tiles of this many pixels a side, or with True in tiles of the model's size.
        tile_overlap: the share of a tile that its neighbour covers too (0.2).

    Attributes:
        model: the engine or ONNX file that runs.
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
        tile: bool | int | None = None,
        tile_overlap: float | None = None,
    ) -> None:
        self._conf = parse_conf(conf)
        self._options = BackendOptions(
            device, self._conf.lowest, iou, max_det, agnostic, batch, bit_depth, decoder, tile, tile_overlap
        )
        self.model = runnable_model(model, device, batch=batch)
        backend = open_backend(self.model, self._options)
        self.spec = backend.spec
        self.names = backend.spec.names
        self.class_conf = self._conf_by_class(self._conf, otherwise=backend.thresholds.conf)
        self.thresholds = replace(backend.thresholds, conf=float(self.class_conf.min()))
        self.batch = backend.batch
        self.backend = backend.name
        self._wanted = wanted_classes(self.names, classes)
        self._default_min_scores = min_scores_for(self.class_conf, self._wanted)
        self._backend: Backend | None = backend
        self._queue = BatchQueue(_run_batch, full=backend.batch, most=backend.group, workers=backend.workers)
        weakref.finalize(self, self._queue.close)  # ends the queue's threads, also at exit

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, image: list[Any] | tuple[Any, ...], *, conf: Conf = None, classes: Classes = None
    ) -> list[Detections]: ...

    @overload
    def __call__(self, image: object, *, conf: Conf = None, classes: Classes = None) -> Detections: ...

    def __call__(self, image: Any, *, conf: Conf = None, classes: Classes = None) -> Detections | list[Detections]:
        """Detect in one image, or in each of a list, and wait for the result.

        Args:
            image: a path, encoded bytes, an HWC BGR array (on the host or the GPU) or a PIL image, or a list of those.
            conf, classes: replace the detector's own for this call. A class that `conf` leaves out keeps its threshold.

        Raises:
            ImageError: an image cannot be used.
        """
        min_scores = self._min_scores(conf, classes)
        if isinstance(image, list) or type(image) is tuple:  # a named tuple is one image, such as a frame
            return self._detect_all(image, min_scores)
        item = self._take_still(image, copy=False)
        provenance = provenance_of(item, self._options.bit_depth, "latest")
        return self._queue.call(_Work(self, [item], [provenance], min_scores, single=True), 1)

    def submit(
        self, image: Any, *, conf: Conf = None, classes: Classes = None, block: bool = True
    ) -> Future[Detections]:
        """Queue one image, as for a call, and return a future of its result.

        An array may be changed as soon as this returns. The future raises `ImageError` if the image cannot be used.

        Args:
            block: while the queue is full, wait for room. Otherwise raise `QueueFullError`.
        """
        min_scores = self._min_scores(conf, classes)
        item = self._take_still(image, copy=True)
        is_copy = not isinstance(item, str | bytes | Failure | DeviceImage)
        provenance = provenance_of(image if is_copy else item, self._options.bit_depth, "latest")
        work = _Work(self, [item], [provenance], min_scores, single=True)
        return self._queue.submit(work, 1, block, copied_bytes(item))

    def stream(
        self,
        inputs: Iterable[Any] | os.PathLike[str],
        *,
        stride: int = 1,
        keep_frames: bool = False,
        conf: Conf = None,
        classes: Classes = None,
        track: bool = False,
        lines: Sequence[Any] = (),
        zones: Sequence[Any] = (),
        fps: float | None = None,
    ) -> Iterator[Result]:
        """Detect in many images and videos: lazily, in batches and in order.

        Args:
            inputs: one or many of: what a call takes, folders, globs, video files, and the URLs of streams. Anything
                but a list, a tuple or an array is read on another thread, so that results come out while it waits.
            stride: use every Nth frame of a video.
            keep_frames: hand each frame back as `Detections.image`, and let results draw an iterator's images.
            conf, classes: replace the detector's own for these inputs.
            track: give each object a `track_id` that it keeps from frame to frame.
            lines, zones: track, and report as `events` the objects that cross a line (x1, y1, x2, y2) or that enter
                or leave a zone (three or more points).
            fps: when tracking still images, the rate at which they were taken (30).

        Yields:
            `Detections` for each image or frame, and a `Failure` in place of an input that cannot be used. If `inputs`
            raises, so does this, after the results of all that came before.
        """
        if stride < 1:
            raise PipelineError(f"the stride must be at least 1, not {stride}")
        min_scores = self._min_scores(conf, classes)
        video = _VideoOptions(stride, keep_frames)
        if not (track or len(lines) or len(zones)):
            if fps is not None:
                raise PipelineError(f"{option('fps')} is for tracking. Add {option('track', True)}, or leave it out.")
            yield from self._stream(inputs, min_scores, video)
            return

        from pipeline.tracking import Tracking, weak_scores  # slow to import

        has_own_conf = conf is not None or self._conf != ClassConf()
        tracking = Tracking(min_scores, lines=lines, zones=zones, fps=fps, report_weak=not has_own_conf)
        baked_conf = None if self.spec.tail == "runtime" else self.spec.thresholds.conf
        min_scores = weak_scores(min_scores, baked_conf, self.model)
        yield from tracking.follow(self._stream(inputs, min_scores, video._replace(tracker=tracking)))

    def warm_up(self, all_sizes: bool = False) -> None:
        """Make now the buffers and CUDA graphs that would otherwise slow the first full batches.

        Args:
            all_sizes: also those for batches that are not full, which is what a server gets.
        """
        self._open().warm_up(all_sizes)

    def gpu_drawer(self, threads: int) -> "GpuDrawer | None":
        """For a job's drawings: what draws this detector's results on their JPEG files, if its GPU can."""
        return self._open().gpu_drawer(threads)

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

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt and self._backend is not None:
            self._backend.interrupt()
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

    def _detect_all(self, images: Sequence[Any], min_scores: np.ndarray) -> list[Detections]:
        items = (self._take_still(image, copy=False) for image in images)
        found = []
        for index, result in enumerate(self._streamer(min_scores, "latest", _VideoOptions()).from_list(items)):
            if isinstance(result, Failure):
                raise Failure(result.source or f"image {index} of the list", result.error).exception()
            found.append(result)
        return found

    def _stream(self, inputs: Any, min_scores: np.ndarray, video: _VideoOptions) -> Iterator[Result]:
        keep_frames = video.keep_frames
        if _is_one_input(inputs):
            inputs = [inputs]
        if isinstance(inputs, list | tuple) or hasattr(inputs, "shape"):
            streamer = self._streamer(min_scores, "all" if keep_frames else "latest", video)
            return streamer.from_list(self._take(item, copy=False) for item in _expanded(inputs))
        streamer = self._streamer(min_scores, "all" if keep_frames else "none", video)
        # A generator may refill one buffer for each image, long before the earlier ones have been used.
        return streamer.from_iterator(self._take(item, copy=True, whole=keep_frames) for item in _expanded(inputs))

    def _streamer(self, min_scores: np.ndarray, keep: Keep, video: _VideoOptions) -> Streamer:
        bit_depth = self._options.bit_depth

        def submit(items: list[Any]) -> Future[Iterable[Result]]:
            provenances = [provenance_of(item, bit_depth, keep) for item in items]
            return self._queue.submit(_Work(self, items, provenances, min_scores, single=False), len(items))

        return Streamer(
            queue=self._queue,
            submit=submit,
            open_feeds=partial(self._open_feeds, video=video),
            batch=self.batch,
            group=self._open().group,
            depth=self._open().workers + 1,
        )

    def _take(self, item: Any, copy: bool, whole: bool = False) -> Any:
        """An input as an item for the back end, or as a `VideoSource`. This part runs on the input's own thread.

        A `copy` holds only the pixels that the model needs, unless it is to be `whole`.
        """
        if isinstance(item, str):
            if ":" in item and not is_live(item) and holds_url(item):
                return Failure(public_name(item), _NO_SUCH_URL)
            if is_video(item):
                return VideoSource(item)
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
            if copy and whole:
                return load_pixels(item, self._options.bit_depth).copy()
            if copy:
                return self._open().copy_image(item)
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

    def _open_feeds(self, names: Iterable[str], video: _VideoOptions) -> Iterator["Feed"]:
        from pipeline.video.feed import open_feeds

        gpu = None if self._options.decoder == "cpu" else self._open().gpu
        bit_depth = self._options.bit_depth
        return open_feeds(names, gpu=gpu, bit_depth=bit_depth, check_open=self._queue.check_open, **video._asdict())


class _Work(NamedTuple):
    """One caller's images in the queue. They keep their detector alive."""

    detector: Detector
    items: list[Any]
    provenances: list[Provenance]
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
            result = result_of(found, start, work.provenances[0])
            answers.append(result.exception() if isinstance(result, Failure) else result)
        else:
            answers.append(map(partial(result_of, found), range(start, start + len(work.items)), work.provenances))
        start += len(work.items)
    return answers


def _expanded(inputs: Iterable[Any]) -> Iterator[Any]:
    """The inputs, with files in place of each folder and glob. An image's plain name costs no system call."""
    for item in inputs:
        if not isinstance(item, str):
            if not isinstance(item, os.PathLike):
                yield item
                continue
            item = os.fsdecode(item)
        if sources.is_plain_image_name(item):
            yield item
        else:
            yield from sources.find([item]).inputs or [Failure(item, "it holds no image or video. Name another folder")]


def _is_one_input(inputs: Any) -> bool:
    """Whether this is itself an image or a path. An image's rows or planes would each pass for a grey image."""
    shape: Sequence[int] = getattr(inputs, "shape", ())
    if len(shape) == 2 or (len(shape) == 3 and (shape[2] <= 4 or shape[0] in (1, 3, 4))):
        return True
    if isinstance(inputs, str | bytes | bytearray | memoryview | os.PathLike | io.BufferedIOBase):
        return True
    return not isinstance(inputs, Iterable)
