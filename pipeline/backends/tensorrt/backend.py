"""The TensorRT back end.

A call to `run` takes one batch through every stage in turn: read, decode, infer. The stages overlap because several
calls run side by side, each with a stager of its own, and take turns on a few runners.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.backends.base import BackendOptions, Launch, StageEnded, launches
from pipeline.backends.inputs import HostImage, copy_image, load_image, shrunk
from pipeline.backends.request import apply_options, users_max_det
from pipeline.backends.tensorrt.engine import Engine
from pipeline.backends.tensorrt.foreign import describe_engine
from pipeline.backends.tensorrt.jpeg_codec import open_codec
from pipeline.backends.tensorrt.runner import Runner, padded_batch
from pipeline.backends.tensorrt.staging import Stager, groups
from pipeline.backends.tiled import GROUP_BYTES, Picture, TiledRun, Tiler
from pipeline.concurrency import LastingPool, ResourcePool, cores
from pipeline.errors import ImageError, PipelineError, command
from pipeline.geometry import Placement, place
from pipeline.gpu import trt
from pipeline.gpu.arrays import GpuArrays
from pipeline.gpu.cuda import Gpu, LaunchQueue
from pipeline.images.pictures import DeviceImage, Frame
from pipeline.models.files import EngineFile
from pipeline.results import BatchResult
from pipeline.spec import INPUT
from pipeline.tiling.grid import Tiling

if TYPE_CHECKING:
    from pipeline.outputs.drawing.files import GpuDrawer

Staged = tuple[int, DeviceImage, Placement]  # an image on the GPU, after its index in the batch
_NOT_JPEG = (".png", ".webp", ".tif", ".tiff", ".bmp", ".avif", ".heic")
_RUNNERS = 3  # one on the GPU, one next in the queue, and one whose results are unpacked
_FILLS_THE_GPU = 16  # images; smaller launches gain from running side by side
# Pictures in a run with tiles: enough to fill launches with those of 2 megapixels, and few enough to spread a short
# list of large ones over the workers. A stager holds three of 24 megapixels at a time.
_TILED_PICTURES = 6


class TensorRTBackend:
    """A `Backend`."""

    workers = 6

    def __init__(self, file: EngineFile, gpu: Gpu, options: BackendOptions) -> None:
        self.gpu = gpu
        with LastingPool(1, "pipeline-nvjpeg") as aside:  # nvJPEG takes longer to start than an engine to load
            starting_codec = aside.submit(open_codec, gpu, options.decoder, file.sidecar)
            engine = Engine(file, gpu)
            self.spec = describe_engine(engine)
            self.thresholds = apply_options(self.spec, file.path, options)
            self._launch_size = _batch_size(engine, options.batch)
            limit = users_max_det(self.spec, options)
            new_runner = partial(Runner, engine, self.spec, self.thresholds, limit, self._launch_size)
            with gpu.current():
                self._runners = ResourcePool(new_runner, _RUNNERS)
            self._codec = starting_codec.result()
        self._stagers = ResourcePool(partial(Stager, gpu, self._codec), self.workers)
        self._least_batch = engine.inputs[INPUT].least[0]
        self._bit_depth = options.bit_depth
        self._load_image = partial(load_image, canvas=self.spec.canvas, bit_depth=options.bit_depth)
        self._cpu_decoders = LastingPool(cores(), "pipeline-decode")
        self._gpu_arrays = GpuArrays(gpu)
        self._launch_queue = LaunchQueue(gpu)
        self.batch = self._launch_size
        self.group = self._group_size()
        self._tiler = None
        tiling = Tiling.from_options(self.spec.canvas, options.tile, options.tile_overlap)
        if tiling:
            agnostic = self.thresholds.agnostic
            has_limit = limit is not None
            self._tiler = Tiler(tiling, self._launch_size, agnostic, options.bit_depth, self._cpu_decoders, has_limit)
            self.batch = self.group = _TILED_PICTURES
        decoder = "the CPU"
        if self._codec:
            decoder = "hardware" if self._codec.hardware else "the GPU"
        self.name = f"TensorRT {trt.api().__version__} on {gpu.name}, JPEG decoding on {decoder}"

    def _group_size(self) -> int:
        canvas = self.spec.canvas
        files = 128 if self._codec and not self._codec.hardware else 32  # what nvJPEG decodes fastest
        enlargement = max(1, canvas.height * canvas.width / 640**2)  # a larger canvas must take no more memory
        # With several canvases, a larger group lets each of them fill a batch.
        step = 8 * self.batch if canvas.smaller and self.batch > 1 else self.batch
        return step * math.ceil(files / enlargement / step)

    def run(
        self, items: list[Any], min_scores: np.ndarray, alone: bool, stage_ended: StageEnded | None = None
    ) -> BatchResult:
        if self._tiler:
            return self._run_tiles(self._tiler, TiledRun(items, min_scores, [], {}), alone, stage_ended)
        parts = []
        errors: dict[int, str] = {}
        with self.gpu.current(), self._stagers.lend() as stager:
            for staged in self._stage(stager, items, alone, errors):
                if stage_ended:
                    stage_ended("decode")
                for launch in launches(staged, self._launch_size):
                    result = self._launch(stager, launch, launch.own_rows(min_scores), alone, stage_ended)
                    parts.append((launch.indices, result))
        return BatchResult.merge(parts, errors)

    def _launch(
        self, stager: Stager, launch: Launch, min_scores: np.ndarray, alone: bool, stage_ended: StageEnded | None
    ) -> BatchResult:
        launch_queue = self._launch_queue if len(launch.indices) >= _FILLS_THE_GPU else None
        with self._runners.lend() as runner:
            stager.hand_over(runner.stream)
            result = runner.run(launch, min_scores, alone, launch_queue, stage_ended)
        if stage_ended:
            stage_ended("inference")
        return result

    def _run_tiles(self, tiler: Tiler, run: TiledRun, alone: bool, stage_ended: StageEnded | None) -> BatchResult:
        """A picture is cut on the GPU. Only one that is too large for a stager stays on the host, and is cut there."""

        def infer(launch: Launch, min_scores: np.ndarray, _: bool) -> BatchResult:
            if isinstance(launch.pixels[0], np.ndarray):
                arrays = list(map(shrunk, launch.pixels, launch.placements))  # must last until the launch has ended
                launch = Launch(launch.indices, stager.upload(arrays), launch.placements)
            return self._launch(stager, launch, min_scores, alone, stage_ended)

        def detect(pictures: Sequence[Picture]) -> None:
            if stage_ended:
                stage_ended("decode")
            tiler.detect(run, pictures, infer)

        left_to_cpu: list[int] = []
        with self.gpu.current(), self._stagers.lend() as stager:
            for staged in self._stage(stager, run.items, alone, run.errors, left_to_cpu):
                detect([(index, image) for index, image, _ in staged])
            with closing(tiler.load(run, left_to_cpu)) as host_groups:
                for pictures in host_groups:
                    detect(_upload_if_room(stager, pictures))
        return BatchResult.merge(run.parts, run.errors)

    def decode_only(self, items: list[Any]) -> int:
        """Do the first stage of `run` and drop the pixels, to time it. Returns how many items were decoded."""
        with self.gpu.current(), self._stagers.lend() as stager:
            return sum(map(len, self._stage(stager, items, False, {})))

    def _stage(
        self,
        stager: Stager,
        items: list[Any],
        alone: bool,
        errors: dict[int, str],
        left_to_cpu: list[int] | None = None,
    ) -> Iterator[list[Staged]]:
        """The items on the GPU, in as few groups as memory allows. Each group lasts until the next is asked for.

        With `left_to_cpu`, the indices of the items that need the CPU go there, and those items are left out.
        """
        canvas = self.spec.canvas
        staged: list[Staged] = []
        files: list[tuple[int, str | bytes]] = []
        on_cpu: dict[int, Callable[[], HostImage]] = {}

        def decode_on_cpu(index: int) -> None:
            """That also finds out why a file cannot be used."""
            item = items[index]
            if left_to_cpu is not None:
                left_to_cpu.append(index)
            elif len(items) == 1 or isinstance(item, HostImage | np.ndarray):
                on_cpu[index] = partial(self._load_image, item)  # not worth another thread
            else:
                on_cpu[index] = self._cpu_decoders.submit(self._load_image, item).result

        for index, item in enumerate(items):
            if self._codec and _may_be_jpeg(item):
                files.append((index, item))
            elif isinstance(item, DeviceImage):
                staged.append((index, item, place(canvas, *item.upright_size)))
            elif isinstance(item, Frame) and isinstance(item.pixels, DeviceImage):
                staged.append((index, item.pixels, place(canvas, *item.pixels.upright_size, item.pixel_aspect)))
            else:
                decode_on_cpu(index)

        holds_jpegs = False  # whether `staged` lies in the memory that the stager's next `decode` would overwrite
        while files:
            jpegs, others = stager.load(files)
            del files[: len(jpegs) + len(others)]
            for index in others:
                decode_on_cpu(index)
            for group in groups(jpegs):
                if holds_jpegs:
                    yield staged
                    staged = []
                holds_jpegs = True
                for jpeg, image in zip(group, stager.decode(group, alone), strict=True):
                    if image is None:
                        decode_on_cpu(jpeg.item)
                    else:
                        staged.append((jpeg.item, image, place(canvas, *image.upright_size)))

        decoded = {}
        for index, wait_for_image in on_cpu.items():
            try:
                decoded[index] = wait_for_image()
            except ImageError as error:
                errors[index] = str(error)
        if decoded:
            uploaded = stager.upload([host_image.pixels for host_image in decoded.values()])
            placements = [host_image.placement for host_image in decoded.values()]
            staged += zip(decoded, uploaded, placements, strict=True)
        yield staged

    def take_gpu_array(self, array: Any, copy: bool) -> DeviceImage:
        return self._gpu_arrays.as_image(array, copy)

    def copy_image(self, image: Any) -> Any:
        return copy_image(image, self.spec.canvas, self._bit_depth, shrink=self._tiler is None)

    def gpu_drawer(self, threads: int) -> "GpuDrawer | None":
        from pipeline.backends.tensorrt.drawing import open_drawers  # loads OpenCV and Pillow

        return open_drawers(self._codec, threads) if self._codec else None

    def warm_up(self, all_sizes: bool = False) -> None:
        most = max(self._launch_size, self._least_batch)
        counts = range(1, self._launch_size + 1) if all_sizes else [self._launch_size]
        sizes = {padded_batch(count, self._least_batch, most) for count in counts}
        with self.gpu.current():
            for runner in self._runners.fill():
                for size in sorted(sizes, reverse=True):
                    runner.warm_up(size)
            for stager in self._stagers.fill():
                stager.warm_up(min(self.group, 128), self.spec.canvas)

    def interrupt(self) -> None:
        pass  # no call takes long

    def close(self) -> None:
        self._cpu_decoders.shutdown()


def _upload_if_room(stager: Stager, pictures: list[tuple[int, np.ndarray]]) -> Sequence[Picture]:
    arrays = [pixels for _, pixels in pictures]
    if sum(array.size for array in arrays) > GROUP_BYTES:
        return pictures
    return list(zip((index for index, _ in pictures), stager.upload(arrays), strict=True))


def _batch_size(engine: Engine, asked: int | None) -> int:
    most = engine.inputs[INPUT].most[0]
    if asked and asked > most:
        raise PipelineError(
            f"this engine takes at most {most} images at once. For more: {command('build', '--batch', asked)}"
        )
    return asked or most


def _may_be_jpeg(item: Any) -> bool:
    """Files that are named as other formats are read on the threads that decode them."""
    if isinstance(item, str):
        return not item[-5:].lower().endswith(_NOT_JPEG)
    return isinstance(item, bytes)
