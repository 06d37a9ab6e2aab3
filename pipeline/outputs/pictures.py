"""Saving pictures that are made from a job's inputs as results pass through: crops, and the images of a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from pipeline.concurrency import Budget, LastingPool, cores, finished, look_ahead
from pipeline.errors import ImageError
from pipeline.images.jpeg import MAX_PIXELS
from pipeline.outputs.owned import FileSets, Link
from pipeline.results import Detections, Failure, Result

Files = Mapping[str, bytes | Link]  # by name within a folder

_MAX_THREADS = 16
JPEG_QUALITY = 95
MAX_JPEG_SIDE = 65_500


class PictureFolder(ABC):
    """A folder with some pictures for each image or frame."""

    folder: FileSets

    @abstractmethod
    def check(self, sources: Sequence[str]) -> None:
        """Refuse the job if the pictures of these inputs would replace a file that has to stay."""

    @abstractmethod
    def needs_pixels(self, found: Detections) -> bool:
        """Whether `files` has to be given the image."""

    @abstractmethod
    def files(self, found: Detections, image: np.ndarray | None) -> Files:
        """The files for one result. Called on any thread, it may raise `ImageError`."""


class _Made(NamedTuple):
    result: Result
    files: list[Files]  # for each folder


def save_pictures(
    results: Iterable[Result], folders: Sequence[PictureFolder], bit_depth: int | None, live: bool
) -> Generator[Result, None, None]:
    """Yield the results in order, each once its pictures are saved, or a `Failure` if they cannot be made.

    The results of a video must come with their frames. Those of a `live` job never wait for later ones.
    """
    threads = min(cores(), _MAX_THREADS)
    pool = LastingPool(threads, "pipeline-pictures")
    budget = Budget(MAX_PIXELS)

    def make(found: Detections) -> _Made:
        try:
            with budget.hold(found.width * found.height):
                image = image_of(found, bit_depth)
                return _Made(found, [folder.files(found, image) for folder in folders])
        except ImageError as error:
            return _Made(Failure(found.source, f"cannot save its pictures: {error}"), [])

    def start() -> Iterator[Future[_Made]]:
        for result in results:
            if isinstance(result, Failure):
                yield finished(_Made(result, []))
            elif any(folder.needs_pixels(result) for folder in folders):
                yield pool.submit(make, result)
            else:
                yield finished(_Made(result, [folder.files(result, None) for folder in folders]))

    try:
        for made in look_ahead(start(), depth=0 if live else 2 * threads):
            for folder, files in zip(folders, made.files, strict=False):
                folder.folder.add(str(made.result.source), files)
            yield made.result
    finally:
        pool.shutdown(cancel_futures=True)


def as_jpeg(image: np.ndarray | None) -> bytes:
    """Encode BGR pixels."""
    import cv2

    assert image is not None
    if max(image.shape) > MAX_JPEG_SIDE:
        raise ImageError(f"JPEG holds at most {MAX_JPEG_SIDE} pixels a side. Cut it up")
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def image_of(found: Detections, bit_depth: int | None) -> np.ndarray:
    """The pixels of a job's result: its frame, or its file decoded once more."""
    from pipeline.images import decode

    if found.image is not None:
        return found.image
    image = decode.decode(decode.read(str(found.source)), bit_depth)
    if image.shape[:2] != (found.height, found.width):
        raise ImageError("it changed during the job. Run it again")
    return image
