"""Labelled mosaics: photos side by side in large pictures, where the seams of tiles cut their objects."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from pipeline.backends.inputs import load_pixels

_GREY = 114
_GAPS = (16, 64)  # the least and the most pixels between photos


class Photo(NamedTuple):
    entry: dict[str, Any]  # in the COCO file's `images`
    width: int  # in the mosaic
    height: int
    left: int = 0
    top: int = 0


def read_half(data: Path, half: int) -> dict[str, Any]:
    """The COCO labels of every second photo of a folder with instances.json and images/. `half` is 0 or 1."""
    labels = json.loads((data / "instances.json").read_text())
    images = sorted(labels["images"], key=lambda image: image["id"])[half::2]
    ids = {image["id"] for image in images}
    annotations = [annotation for annotation in labels["annotations"] if annotation["image_id"] in ids]
    return {"images": images, "annotations": annotations, "categories": labels["categories"]}


def make_mosaics(labels: dict[str, Any], photos: Path, folder: Path, size: tuple[int, int], side: int) -> Path:
    """Write mosaics of `size` (width, height) to `folder`/images, and return the file with their COCO labels.

    Each photo has `side` pixels on its longer side, as it has on the canvas of a model that sees it alone.
    """
    annotations_of = defaultdict(list)
    for annotation in labels["annotations"]:
        annotations_of[annotation["image_id"]].append(annotation)
    (folder / "images").mkdir(parents=True)
    images = []
    annotations = []
    for number, placed in enumerate(arrange(labels["images"], size, side), 1):
        name = f"mosaic{number:03}.png"
        cv2.imwrite(str(folder / "images" / name), paint(placed, photos, size))
        images.append({"id": number, "file_name": name, "width": size[0], "height": size[1]})
        for photo in placed:
            annotations += [_moved(annotation, photo, number) for annotation in annotations_of[photo.entry["id"]]]
    path = folder / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": labels["categories"]}))
    return path


def arrange(entries: list[dict[str, Any]], size: tuple[int, int], side: int) -> Iterator[list[Photo]]:
    """The photos of each mosaic, in rows. Seeded gaps keep them out of step with any grid of tiles."""
    width, height = size
    chance = random.Random(0)
    photos = []
    for entry in entries:
        scale = side / max(entry["width"], entry["height"])
        photos.append(Photo(entry, round(entry["width"] * scale), round(entry["height"] * scale)))

    placed: list[Photo] = []
    left = chance.randrange(side // 2)
    top = bottom = 0
    for photo in sorted(photos, key=lambda photo: photo.height):
        if left + photo.width > width:
            left = chance.randrange(side // 2)
            top = bottom + chance.randint(*_GAPS)
        if top + photo.height > height:
            yield placed
            placed = []
            top = bottom = 0
        placed.append(photo._replace(left=left, top=top))
        left += photo.width + chance.randint(*_GAPS)
        bottom = max(bottom, top + photo.height)
    yield placed


def paint(placed: list[Photo], photos: Path, size: tuple[int, int]) -> np.ndarray:
    """One mosaic's BGR pixels."""
    mosaic = np.full((size[1], size[0], 3), _GREY, np.uint8)
    for photo in placed:
        pixels = load_pixels(str(photos / photo.entry["file_name"]), None)
        rows = slice(photo.top, photo.top + photo.height)
        columns = slice(photo.left, photo.left + photo.width)
        mosaic[rows, columns] = cv2.resize(pixels, (photo.width, photo.height))
    return mosaic


def _moved(annotation: dict[str, Any], photo: Photo, mosaic: int) -> dict[str, Any]:
    across = photo.width / photo.entry["width"]
    down = photo.height / photo.entry["height"]
    x, y, width, height = annotation["bbox"]
    return {
        "id": annotation["id"],
        "image_id": mosaic,
        "category_id": annotation["category_id"],
        "bbox": [photo.left + x * across, photo.top + y * down, width * across, height * down],
        "area": annotation.get("area", width * height) * across * down,
        "iscrowd": annotation.get("iscrowd", 0),
    }
