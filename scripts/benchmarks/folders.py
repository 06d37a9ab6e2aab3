"""Folders to time on: a set of photos, in several forms, repeated through hard links."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np


def _encoded(suffix: str, size: tuple[int, int] | None = None, *flags: int) -> Callable[[Path], tuple[str, bytes]]:
    def convert(photo: Path) -> tuple[str, bytes]:
        image = cv2.imdecode(np.fromfile(photo, np.uint8), cv2.IMREAD_COLOR)
        assert image is not None
        return suffix, cv2.imencode(suffix, cv2.resize(image, size) if size else image, flags)[1].tobytes()

    return convert


FORMS: dict[str, Callable[[Path], tuple[str, bytes]]] = {
    "coco": lambda photo: (photo.suffix, photo.read_bytes()),
    "1080p": _encoded(".jpg", (1920, 1080)),
    "12mp": _encoded(".jpg", (4000, 3000)),
    "thumbnail": _encoded(".jpg", (160, 120)),
    "png": _encoded(".png"),
    "progressive": _encoded(".jpg", None, cv2.IMWRITE_JPEG_PROGRESSIVE, 1),
}
MIXED = ["coco"] * 10 + ["1080p", "1080p", "thumbnail", "png", "progressive", "12mp"]


@dataclass(frozen=True)
class Folders:
    photos: Path
    work: Path

    def get(self, form: str, count: int) -> Path:
        """`count` files of a form in `FORMS`, "mixed", or "faulty": photos of which one in a hundred is cut short."""
        folder = self.work / f"{form}-{count}"
        if folder.exists():
            return folder
        photos = sorted(self.photos.iterdir())[: 100 if form == "faulty" else None if form == "coco" else 64]

        def convert(number: int) -> tuple[str, bytes]:
            kind = MIXED[number % len(MIXED)] if form == "mixed" else "coco" if form == "faulty" else form
            suffix, data = FORMS[kind](photos[number])
            return suffix, data[: len(data) // 2] if form == "faulty" and number == 50 else data

        with ThreadPoolExecutor() as threads:
            files = list(threads.map(convert, range(len(photos))))
        (draft := folder.with_suffix(".draft")).mkdir(parents=True)
        for number in range(count):
            suffix, data = files[first := number % len(files)]
            if number == first:
                (draft / f"{number:06}{suffix}").write_bytes(data)
            else:
                os.link(f"{draft}/{first:06}{suffix}", f"{draft}/{number:06}{suffix}")
        return draft.rename(folder)
