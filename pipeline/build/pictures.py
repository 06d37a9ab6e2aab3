"""The user's pictures for a build: those of a folder, of a dataset's training split, or of videos."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline import sources
from pipeline.errors import ImageError, PipelineError, require
from pipeline.evaluation.yolo import training_images
from pipeline.evaluation.yolo_settings import is_settings_file
from pipeline.geometry import place, resize
from pipeline.images import decode
from pipeline.results import Failure
from pipeline.spec import Canvas
from pipeline.video import is_video

log = logging.getLogger("pipeline")

_GLIMPSE_STRIDE = 10  # frames


class Media(NamedTuple):
    """The files that a source holds."""

    images: list[str]
    videos: list[str]


def list_media(source: Path) -> Media:
    """List a folder, a data.yaml or a video. Raises a `PipelineError` for any other file."""
    if source.is_dir():
        return _list_folder(source)
    if is_settings_file(source):
        return Media([str(file) for file in training_images(source)], [])
    path = str(source.absolute())  # a bare number would be a webcam
    if is_video(path):
        return Media([], [path])
    raise PipelineError(f"{source} is no folder, data.yaml or video. Name one of those.")


def some_pictures(source: Path, canvas: Canvas) -> Iterator[np.ndarray]:
    """BGR pictures from a source, read one by one, in a fixed order. What cannot be read is passed over."""
    try:
        media = list_media(source)
    except PipelineError as error:
        log.debug("Taking no pictures from %s: %s", source, error)
        return
    random.Random(0).shuffle(media.images)  # neighbours by name are often frames of one scene
    for path in media.images:
        with suppress(ImageError):
            yield decode.decode(decode.read(path))
    for path in media.videos:
        with suppress(ImageError):
            for picture in islice(_frames(path, canvas), 0, None, _GLIMPSE_STRIDE):
                yield picture()


def spread_frames(videos: Sequence[str], count: int, canvas: Canvas, folder: Path) -> list[str]:
    """Save up to `count` frames, evenly spread over the videos, in `folder`. Returns their paths.

    A video's length is known only at its end. So every frame is taken at first, and whenever twice the count is
    reached, every other one is dropped and the stride doubles.
    """
    import cv2

    kept: list[Path] = []
    stride = 1
    for number, picture in enumerate(_readable_frames(videos, canvas)):
        if number % stride:
            continue
        kept.append(folder / f"{number}.png")
        kept[-1].write_bytes(cv2.imencode(".png", picture())[1].tobytes())
        if len(kept) == 2 * count:
            for dropped in kept[1::2]:
                dropped.unlink()
            kept = kept[::2]
            stride *= 2
    places = np.linspace(0, len(kept) - 1, min(count, len(kept))).round().astype(int)
    return [str(kept[index]) for index in places]


def _list_folder(folder: Path) -> Media:
    """Animations count as images."""
    media = Media([], [])
    for entry in sources.find([folder]).inputs:
        if isinstance(entry, Failure):
            raise PipelineError(f"{entry.source}: {entry.error}")
        if entry.lower().endswith(sources.IMAGE_SUFFIXES) or not is_video(entry):
            media.images.append(entry)
        else:
            media.videos.append(entry)
    return media


def _readable_frames(videos: Sequence[str], canvas: Canvas) -> Iterator[Callable[[], np.ndarray]]:
    for path in videos:
        try:
            yield from _frames(path, canvas)
        except ImageError as error:
            log.warning("warning: %s: %s", path, error)


def _frames(path: str, canvas: Canvas) -> Iterator[Callable[[], np.ndarray]]:
    """For each frame, a function that gives it in BGR, at its size on the canvas. Most frames are never converted."""
    require("av", "video")
    from pipeline.video.colour import BgrConverter
    from pipeline.video.container import DecodedFrame, Video
    from pipeline.video.reader import to_frame

    def picture(decoded: DecodedFrame, converter: BgrConverter) -> np.ndarray:
        frame = to_frame(path, decoded, converter, keep_image=True)
        assert frame.image is not None
        height, width = frame.image.shape[:2]
        return resize(frame.image, place(canvas, width, height, frame.pixel_aspect))

    with Video(path) as video:
        converter = None
        for decoded in video.frames():
            converter = converter or BgrConverter(decoded.frame)
            yield partial(picture, decoded, converter)
        video.raise_fault()
