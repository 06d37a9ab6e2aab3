"""Small datasets made from the sample scenes."""

import json
import shutil

import numpy as np
from PIL import Image, ImageDraw

from tests.support import ROOT, SCENES

NAMES = ["circle", "square", "triangle", "star"]


def save(path, content):
    path.write_text(json.dumps(content))
    return path


def label_rows(scene):
    return (ROOT / "samples" / "labels" / f"{scene.stem}.txt").read_text().splitlines()


def yolo_dataset(folder, count=4, **settings):
    """The first sample scenes, as a dataset of their own."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for scene in SCENES[:count]:
        shutil.copy(scene, folder / "images")
        (folder / "labels" / f"{scene.stem}.txt").write_text("\n".join(label_rows(scene)))
    return save(folder / "data.yaml", {"val": "images", **(settings or {"names": NAMES})})


def coco_dataset(folder, count=4):
    """The same in COCO's format, with sparse category ids in another order and falling image ids."""
    yolo_dataset(folder, count)
    images, labels = [], []
    for number, scene in enumerate(SCENES[:count]):
        width, height = Image.open(scene).size
        images.append({"id": 100 - number, "file_name": scene.name, "width": width, "height": height})
        for row in label_rows(scene):
            index, *box = map(float, row.split())
            centre, size = np.reshape(box, (2, 2)) * (width, height)
            ids = {"id": len(labels) + 1, "image_id": 100 - number, "category_id": 90 - 10 * int(index)}
            labels.append({**ids, "bbox": [*(centre - size / 2), *size], "area": size.prod(), "iscrowd": 0})
    categories = [{"id": 90 - 10 * index, "name": name} for index, name in enumerate(NAMES)]
    return save(folder / "instances.json", {"images": images, "annotations": labels, "categories": categories})


def crowd_dataset(folder, columns):
    """One image with a grid of circles, 64 pixels apart."""
    side = 64 * columns
    image = Image.new("RGB", (side, side), (40, 60, 90))
    rows = []
    for y in range(32, side, 64):
        for x in range(32, side, 64):
            ImageDraw.Draw(image).ellipse((x - 22, y - 22, x + 21, y + 21), (240, 200, 60))
            rows.append(f"0 {x / side} {y / side} {44 / side} {44 / side}")
    image.save(folder / "crowd.png")
    (folder / "crowd.txt").write_text("\n".join(rows))
    return save(folder / "data.yaml", {"val": ".", "names": NAMES})
