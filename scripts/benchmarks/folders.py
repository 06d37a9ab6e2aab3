"""Folders to time on: a set of photos, in several forms, repeated through hard links."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from pipeline.images import decode


class _Encoding(NamedTuple):
    suffix: str
    size: tuple[int, int] | None = None  # width and height; None keeps the photo's
    flags: tuple[int, ...] = ()


class _File(NamedTuple):
    suffix: str
    data: bytes


_ENCODINGS = {
    "1080p": _Encoding(".jpg", (1920, 1080)),
    "12mp": _Encoding(".jpg", (4000, 3000)),
    "thumbnail": _Encoding(".jpg", (160, 120)),
    "png": _Encoding(".png"),
    "progressive": _Encoding(".jpg", flags=(cv2.IMWRITE_JPEG_PROGRESSIVE, 1)),
}
_MIXED = ["coco"] * 10 + ["1080p", "1080p", "thumbnail", "png", "progressive", "12mp"]
_CONVERTED_PHOTOS = 64
_FAULTY_ONE_IN = 100


@dataclass(frozen=True)
class Folders:
    """Makes each folder once, in `work`."""

    photos: Path
    work: Path

    def get(self, form: str, count: int) -> Path:
        """A folder of `count` files.

        The form is "coco" (the photos as they are), "faulty" (one in a hundred is cut short), one of `_ENCODINGS`, or
        "mixed".
        """
        folder = self.work / f"{form}-{count}"
        if folder.exists():
            return folder
        originals = self._originals(form)
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)  # left by a run that was interrupted
        draft.mkdir(parents=True)
        for number in range(count):
            first = number % len(originals)
            original = originals[first]
            path = f"{draft}/{number:06}{original.suffix}"
            if number == first:
                Path(path).write_bytes(original.data)
            else:
                os.link(f"{draft}/{first:06}{original.suffix}", path)
        return draft.rename(folder)

    def _originals(self, form: str) -> list[_File]:
        photos = sorted(self.photos.iterdir())
        if form == "faulty":
            photos = photos[:_FAULTY_ONE_IN]
        elif form != "coco":
            photos = photos[:_CONVERTED_PHOTOS]
        with ThreadPoolExecutor() as threads:
            return list(threads.map(partial(_convert, form), range(len(photos)), photos))


def _convert(form: str, number: int, photo: Path) -> _File:
    data = photo.read_bytes()
    if form == "mixed":
        form = _MIXED[number % len(_MIXED)]
    if form == "faulty" and number == _FAULTY_ONE_IN // 2:
        return _File(photo.suffix, data[: len(data) // 2])
    if form in ("coco", "faulty"):
        return _File(photo.suffix, data)
    encoding = _ENCODINGS[form]
    image = decode.decode(data)
    if encoding.size:
        image = cv2.resize(image, encoding.size)
    _, encoded = cv2.imencode(encoding.suffix, image, encoding.flags)
    return _File(encoding.suffix, encoded.tobytes())


def files(folder: Path) -> list[str]:
    """The paths in a folder, by name."""
    return sorted(map(str, folder.iterdir()))


def first_arrays(folder: Path, count: int = 64) -> list[np.ndarray]:
    """The first images of a folder, as HWC BGR arrays."""
    return [decode.decode(decode.read(path)) for path in files(folder)[:count]]
