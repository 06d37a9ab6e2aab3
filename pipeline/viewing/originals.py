"""What a result remembers of its input, so that it can be drawn later.

A program may collect results by the million, so they keep only so many bytes of images alive between them.
"""

import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from pipeline.errors import ImageError

MAX_KEPT_BYTES = 256 << 20
_LEAST_BYTES = 64 << 10  # what the smallest image counts as, which bounds their number
_SAMPLES = 24  # rows and columns of an array that are compared, to tell whether it has been reused


class Original:
    """A path, bytes, an array on the host or a PIL image, as a detector was given it. Nothing is copied."""

    __slots__ = ("__weakref__", "_image", "_sample", "_weak_image", "bit_depth")

    def __init__(self, image: Any, bit_depth: int | None) -> None:
        self.bit_depth = bit_depth
        self._image = image
        self._sample = _sample(image)
        self._weak_image: weakref.ref | None = None

    @classmethod
    def while_there_is_room(cls, image: Any, bit_depth: int | None) -> "Original":
        """An original that lets go of its image once newer ones add up to `MAX_KEPT_BYTES`."""
        original = cls(image, bit_depth)
        _keeper.add(original, _size(image))
        return original

    def image(self) -> Any:
        """The input. Raises `ImageError` if it is gone, or is no longer what was detected in."""
        image = self._image
        if image is None and self._weak_image:
            image = self._weak_image()
        if image is None:
            raise ImageError(f"results keep only the latest {MAX_KEPT_BYTES >> 20} MiB of images, and this one is gone")
        if _sample(image) != self._sample:
            raise ImageError("its array has been changed since")
        return image

    def let_go(self) -> None:
        """From now on, the image lasts only as long as the program itself holds it."""
        if hasattr(self._image, "__weakref__") or isinstance(self._image, np.ndarray):  # bytes allow none
            self._weak_image = weakref.ref(self._image)
        self._image = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A result that is pickled leaves its pixels behind, and takes None in their place."""
        if isinstance(self._image, str):
            return Original, (self._image, self.bit_depth)
        return type(None), ()

    def __deepcopy__(self, _: object) -> "Original":
        return self


class _Keeper:
    """Makes the oldest originals let go when those that are alive hold too much."""

    def __init__(self) -> None:
        self._kept: deque[tuple[weakref.ref[Original], int]] = deque()  # oldest first, each with its size
        self._bytes = 0  # also of originals that have died since the last clearing
        self._lock = threading.Lock()

    def add(self, original: Original, size: int) -> None:
        size = max(size, _LEAST_BYTES)
        with self._lock:
            if self._bytes + size > MAX_KEPT_BYTES:
                self._clear(down_to=MAX_KEPT_BYTES * 3 // 4 - size)  # so that this is seldom needed
            self._kept.append((weakref.ref(original), size))
            self._bytes += size

    def _clear(self, down_to: int) -> None:
        self._kept = deque((reference, size) for reference, size in self._kept if reference())
        self._bytes = sum(size for _, size in self._kept)
        while self._kept and self._bytes > down_to:
            reference, size = self._kept.popleft()
            self._bytes -= size
            original = reference()
            if original:
                original.let_go()


_keeper = _Keeper()


def _sample(image: Any) -> bytes | None:
    if not isinstance(image, np.ndarray) or image.ndim < 2:
        return None
    height, width = image.shape[:2]
    return image[:: height // _SAMPLES + 1, :: width // _SAMPLES + 1].tobytes()


def _size(image: Any) -> int:
    if isinstance(image, bytes):
        return len(image)
    if hasattr(image, "getexif"):
        return 4 * image.width * image.height
    return getattr(image, "nbytes", 0)
