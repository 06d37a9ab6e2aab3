"""The frames of an animated image, or the pages of a TIFF. They need no FFmpeg."""

from collections.abc import Generator
from threading import Event

from pipeline.images.pages import read_pages
from pipeline.images.pictures import Frame


class PageReader:
    """Reads files with Pillow, each in the thread that asks for it."""

    def __init__(self, stride: int, keep_frames: bool, bit_depth: int | None) -> None:
        self._stride = stride
        self._keep_frames = keep_frames
        self._bit_depth = bit_depth

    def read(self, path: str, stop: Event) -> Generator[list[Frame], None, None]:
        """The wanted frames in order, one at a time. Raises ImageError at one that cannot be used."""
        for number, (time, image) in enumerate(read_pages(path, self._bit_depth)):
            if stop.is_set():
                return
            if number % self._stride == 0:
                yield [Frame(path, number, round(time, 6), image, image if self._keep_frames else None)]
