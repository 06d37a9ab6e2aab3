"""Drawing boxes and labels on JPEG files without their pixels leaving the GPU: decode, paint, encode."""

import logging
from collections.abc import Sequence
from functools import partial

from pipeline.backends.tensorrt.staging import Stager, groups
from pipeline.concurrency import ResourcePool
from pipeline.errors import PipelineError
from pipeline.gpu import nvjpeg
from pipeline.gpu.kernels.paint import Painting, PaintKernel
from pipeline.gpu.nvjpeg_encoder import Encoder
from pipeline.images.pictures import DeviceImage
from pipeline.outputs.drawing.annotate import box_colours, is_boxes_only, object_labels, pen_width, whole_boxes
from pipeline.outputs.drawing.labels import ink_of
from pipeline.outputs.pictures import JPEG_QUALITY
from pipeline.results import Detections

log = logging.getLogger("pipeline")

_LEAST_FREE_BYTES = 4 << 30  # so that drawing never takes memory that detection needs
_MOST_PIXELS = 26_000_000


def add_drawing(painting: Painting, image: DeviceImage, found: Detections) -> None:
    """Add what `annotate` would draw. Its lines have round corners, and these square ones."""
    reach = (pen_width(found.width, found.height) + 1) // 2  # to each side of an edge, as OpenCV draws
    for (left, top, right, bottom), colour in zip(whole_boxes(found)[::-1], box_colours(found)[::-1], strict=True):
        painting.add_outline((left - reach, top - reach, right + reach + 1, bottom + reach + 1), colour, 2 * reach + 1)
    for label in object_labels(found, found.width, found.height):
        painting.add_label(label.box, label.colour, ink_of(label.colour), label.text, label.text_rows)
    painting.add_image(image)


class _Drawer:
    """For one thread at a time, with the GPU's CUDA context current."""

    def __init__(self, decoder: nvjpeg.Codec, encoder: nvjpeg.Codec) -> None:
        stream = decoder.gpu.stream(urgent=True)
        self._stager = Stager(decoder.gpu, decoder)
        self._kernel = PaintKernel(decoder.gpu, stream)
        self._encoder = Encoder(encoder, stream, JPEG_QUALITY)

    def draw(self, results: dict[int, Detections]) -> dict[int, bytes]:
        """The drawings of those files that nvJPEG takes, that need no turning, and that have kept their size."""
        drawings: dict[int, bytes] = {}
        files: list[tuple[int, str | bytes]] = [(index, str(found.source)) for index, found in results.items()]
        while files:
            jpegs, others = self._stager.load(files)
            del files[: len(jpegs) + len(others)]
            usable = (jpeg for jpeg in jpegs if jpeg.header == (results[jpeg.item].width, results[jpeg.item].height, 1))
            for group in groups(usable):
                decoded = zip(group, self._stager.decode(group, spin=False), strict=True)
                images = {jpeg.item: image for jpeg, image in decoded if image is not None}
                if not images:
                    continue
                painting = Painting()
                for index, image in images.items():
                    add_drawing(painting, image, results[index])
                self._kernel.start(painting)
                drawings.update(zip(images, self._encoder.encode(list(images.values())), strict=True))
        return drawings


class JpegDrawers:
    """Draws on up to `threads` threads at once. After a failure, it leaves everything to the CPU."""

    def __init__(self, decoder: nvjpeg.Codec, threads: int) -> None:
        self._gpu = decoder.gpu
        new_drawer = partial(_Drawer, decoder, nvjpeg.Codec(decoder.gpu, nvjpeg.CUDA))
        with self._gpu.current():
            self._drawers = ResourcePool(new_drawer, threads)
        self._has_failed = False

    def __call__(self, results: Sequence[Detections]) -> dict[int, bytes]:
        """JPEG files, by index, for those results of files that the GPU can draw."""
        if self._has_failed:
            return {}
        plain = {
            index: found
            for index, found in enumerate(results)
            if is_boxes_only(found) and found.width * found.height <= _MOST_PIXELS
        }
        try:
            with self._gpu.current(), self._drawers.lend() as drawer:
                return drawer.draw(plain)
        except PipelineError as error:
            self._has_failed = True
            log.warning("warning: drawing on the CPU from here on: %s", error)
            return {}


def open_drawers(decoder: nvjpeg.Codec, threads: int) -> JpegDrawers | None:
    """None if the GPU has too little free memory, or nvJPEG cannot encode on it."""
    free_bytes, _ = decoder.gpu.memory()
    if free_bytes < _LEAST_FREE_BYTES:
        return None
    try:
        return JpegDrawers(decoder, threads)
    except PipelineError as error:
        log.warning("warning: drawing on the CPU: %s", error)
        return None
