"""Make weights/demo.pt and samples/: generate scenes of shapes, train a tiny YOLOv5 on some, and keep others.

Run it as `python scripts/make_demo.py`; it takes about six minutes on one core. Everything is seeded, so the same
library versions on the same kind of processor give the same files.
"""

import argparse
import io
import re
import sys
import types
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from pipeline.export.checkpoints import classic
from pipeline.export.checkpoints.classic.layers import C3, SPPF, Concat, Conv, Detect, Model
from pipeline.files import sha256, write_atomic
from pipeline.geometry import letterbox
from pipeline.spec import Canvas

ROOT = Path(__file__).resolve().parents[1]
NAMES = ("circle", "square", "triangle", "star")
RADII = ([1.0] * 48, [1.0] * 4, [1.0] * 3, [1.0, 0.45] * 5)  # of each shape's corners, at even angles
SIZE = 256
CROP = 128
STRIDES = (8, 16)
ANCHORS = (28.0, 60.0)  # the side of one square anchor on each level
SAMPLE_SIZES = ((640, 480), (480, 640), (512, 512), (800, 450), (320, 240), (601, 401))
SAMPLES = 24
SCENES = 1500  # to train on
STEPS = 4000

Scene = tuple[np.ndarray, np.ndarray]  # pixels, and rows of class, centre x, centre y, width and height in pixels


def background(rng: np.random.Generator, size: np.ndarray) -> Image.Image:
    """Clouds of colour with a few lines across them. `size` is width and height."""
    cells = rng.integers(2, 12)
    tones = rng.uniform(30, 225, 3) + rng.normal(0, rng.uniform(4, 35), (cells, cells, 3))
    clouds = cv2.resize(tones.clip(0, 255).astype(np.uint8), size.tolist(), interpolation=cv2.INTER_CUBIC)
    picture = Image.fromarray(clouds)
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.integers(0, 7)):
        ends = (rng.random((2, 2)) * size).ravel().tolist()
        colour = tuple(rng.integers(0, 256, 3).tolist())
        thickness = int(rng.uniform(0.003, 0.012) * size.max())
        pen.line(ends, colour, thickness)
    return picture


def scene(rng: np.random.Generator, width: int, height: int) -> Scene:
    """Up to seven shapes on a background, as RGB."""
    size = np.array([width, height]) * 2  # drawn at twice the size, for smooth edges
    picture = background(rng, size)
    pen = ImageDraw.Draw(picture)
    rows: list[np.ndarray] = []
    for _ in range(rng.integers(3, 8)):
        kind = rng.integers(len(NAMES))
        angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, len(RADII[kind]), endpoint=False)
        points = (np.stack([np.cos(angles), np.sin(angles)]) * RADII[kind]).T * rng.uniform(0.05, 0.16) * size.max()
        sides = np.ptp(points, axis=0)
        centre = rng.uniform(sides / 2, size - sides / 2)
        if any((abs(centre - row[1:3]) < 0.42 * (sides + row[3:])).all() for row in rows):
            continue  # shapes may touch, but not hide each other
        behind = np.array(picture.getpixel((int(centre[0]), int(centre[1]))))
        colours = rng.integers(0, 256, (64, 3))
        stands_out = abs(colours - behind).sum(1) > 170
        outline = points - points.min(0) + centre - sides / 2
        pen.polygon(outline.ravel().tolist(), tuple(colours[stands_out.argmax()].tolist()))
        rows.append(np.array([kind, *centre, *sides]))
    grain = rng.normal(0, rng.uniform(0, 4), (height, width, 1))
    pixels = (np.asarray(picture.reduce(2)) + grain).clip(0, 255).astype(np.uint8)
    return pixels, np.array(rows) / [1, 2, 2, 2, 2]


def jpeg(pixels: np.ndarray, quality: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def write_samples(folder: Path) -> None:
    rng = np.random.default_rng(1)
    for index in range(SAMPLES):
        width, height = SAMPLE_SIZES[index % len(SAMPLE_SIZES)]
        pixels, rows = scene(rng, width, height)
        shares = rows / [1, width, height, width, height]
        lines = "".join("{:.0f} {:.5f} {:.5f} {:.5f} {:.5f}\n".format(*row) for row in shares)
        write_atomic(folder / "images" / f"scene{index:02}.jpg", jpeg(pixels, 80))
        write_atomic(folder / "labels" / f"scene{index:02}.txt", lines.encode())
    note = "# Generated scenes and generated labels, from scripts/make_demo.py. The demo model was trained on others."
    write_atomic(folder / "data.yaml", f"{note}\nval: images\nnames: [{', '.join(NAMES)}]\n".encode())


def training_scene(rng: np.random.Generator) -> Scene:
    """A scene as the network will meet it: compressed, and letterboxed to [3,SIZE,SIZE]."""
    longer = int(rng.integers(SIZE, 2 * SIZE))
    pixels, rows = scene(rng, *rng.permutation([longer, int(longer * rng.uniform(0.55, 1))]).tolist())
    compressed = np.asarray(Image.open(io.BytesIO(jpeg(pixels, int(rng.integers(60, 95))))))
    planes, at = letterbox(compressed, Canvas(SIZE, SIZE))
    gain = [at.width / at.source_width, at.height / at.source_height]
    return (planes * 255).round().astype(np.uint8), rows * [1, *gain, *gain] + [0, at.left, at.top, 0, 0]


def batch(rng: np.random.Generator, scenes: list[Scene], count: int, side: int) -> tuple[Tensor, Tensor]:
    """Random crops, mirrored and recoloured, and their objects as rows of image, class, centre and size."""
    crops = []
    objects = []
    for index in range(count):
        planes, rows = scenes[rng.integers(len(scenes))]
        left, top = rng.integers(0, SIZE - side + 1, 2)
        planes = planes[rng.permutation(3), top : top + side, left : left + side]
        rows = rows - [0, left, top, 0, 0]
        for column, axis in ((1, 2), (2, 1)):
            if rng.random() < 0.5:
                planes = np.flip(planes, axis)
                rows[:, column] = side - rows[:, column]
        crops.append(planes)
        objects += [[index, *row] for row in rows if (row[1:3] > 0).all() and (row[1:3] < side).all()]
    images = torch.from_numpy(np.stack(crops)).contiguous(memory_format=torch.channels_last) / 255
    return images, torch.tensor(objects, dtype=torch.float32).reshape(-1, 6)


def network() -> Model:
    head = Detect(len(NAMES), torch.tensor(ANCHORS).view(-1, 1, 1).repeat(1, 1, 2), (32, 64), STRIDES)
    for conv in head.m:
        nn.init.constant_(conv.get_parameter("bias")[4], -4.0)  # most cells hold nothing
    # Each layer, after the layers that feed it; -1 is the one before.
    layers: list[tuple[int | list[int], nn.Module]] = [
        (-1, Conv(3, 16, 3, 2)),
        (-1, Conv(16, 32, 3, 2)),
        (-1, Conv(32, 32, 3, 2)),
        (-1, C3(32, 32)),  # 3
        (-1, Conv(32, 64, 3, 2)),
        (-1, C3(64, 64, 2)),
        (-1, SPPF(64, 64)),
        (-1, Conv(64, 32)),  # 7
        (-1, nn.Upsample(scale_factor=2.0)),
        ([-1, 3], Concat()),
        (-1, C3(64, 32, shortcut=False)),  # 10
        (-1, Conv(32, 32, 3, 2)),
        ([-1, 7], Concat()),
        (-1, C3(64, 64, shortcut=False)),  # 13
        ([10, 13], head),
    ]
    return Model(layers, NAMES)


def loss(maps: list[Tensor], objects: Tensor) -> Tensor:
    """The four cells around an object's centre learn it, on each level whose anchor is about its size."""
    total = torch.zeros(())
    for raw, stride, anchor in zip(maps, STRIDES, ANCHORS, strict=True):
        own = objects[(objects[:, 4:].mean(1) / anchor).log().abs() < 0.6]
        around = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).repeat(len(own), 1)
        own = own.repeat_interleave(4, 0)
        cells = ((own[:, 2:4] / stride - 0.5).floor().long() + around).clamp(0, raw.shape[-1] - 1)
        image = own[:, 0].long()
        column, row = cells.T
        picked = raw[image, :, row, column]

        centre = (2 * picked[:, :2].sigmoid() - 0.5 + cells) * stride
        sides = (2 * picked[:, 2:4].sigmoid()) ** 2 * anchor
        low = torch.maximum(centre - sides / 2, own[:, 2:4] - own[:, 4:] / 2)
        high = torch.minimum(centre + sides / 2, own[:, 2:4] + own[:, 4:] / 2)
        shared = (high - low).clamp(min=0).prod(1)
        overlap = shared / (sides.prod(1) + own[:, 4:].prod(1) - shared)

        present = torch.zeros_like(raw[:, 4])
        present[image, row, column] = overlap.detach()
        total = total + 3 * (1 - overlap).sum() + cross_entropy(raw[:, 4], present, reduction="sum")
        total = total + cross_entropy(picked[:, 5:], torch.eye(len(NAMES))[own[:, 1].long()], reduction="sum")
    return total / (4 * max(len(objects), 1))


def train(steps: int) -> Model:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # sums in one order
    rng = np.random.default_rng(0)
    scenes = [training_scene(rng) for _ in range(min(SCENES, 4 * steps))]
    model = network().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.03)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.008, steps, pct_start=0.1)
    for step in range(steps):
        # Crops are cheap and varied; whole canvases at the end teach it what it will really see.
        if step < 0.8 * steps:
            images, objects = batch(rng, scenes, count=16, side=CROP)
        else:
            images, objects = batch(rng, scenes, count=5, side=SIZE)
        error = loss(model(images), objects)
        optimiser.zero_grad()
        error.backward()
        optimiser.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step} of {steps}: loss {error.item():.3f}", flush=True)
    optimiser.zero_grad()
    return model.to(memory_format=torch.contiguous_format).eval()


def checkpoint(model: Model) -> bytes:
    """The model as YOLOv5's trainer saves one: in FP16, with its layers pickled under that project's names."""
    modules = {name: types.ModuleType(name) for name in ("models", "models.common", "models.yolo")}
    with mock.patch.dict(sys.modules, modules), ExitStack() as renamed:
        for kind in {type(layer) for layer in model.modules()}:
            for home, module in modules.items():
                if classic.LAYERS.get(f"{home}.{kind.__name__}") is kind:
                    setattr(module, kind.__name__, kind)
                    renamed.callback(setattr, kind, "__module__", kind.__module__)
                    kind.__module__ = home
        vars(model).update(stride=torch.tensor(STRIDES, dtype=torch.float32), nc=len(NAMES))
        buffer = io.BytesIO()
        torch.save({"model": model.half(), "opt": {"imgsz": SIZE}}, buffer)
    return buffer.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT, help="where weights/ and samples/ go (default: the project)")
    parser.add_argument("--steps", type=int, default=STEPS, help="training steps")
    args = parser.parse_args()
    write_samples(args.out / "samples")
    weights = args.out / "weights" / "demo.pt"
    write_atomic(weights, checkpoint(train(args.steps)))
    if args.out.resolve() == ROOT:
        module = ROOT / "pipeline" / "demo.py"
        write_atomic(module, re.sub(r"[0-9a-f]{64}", sha256(weights), module.read_text()).encode())
    print(f"wrote {weights} and {args.out / 'samples'}")


if __name__ == "__main__":
    main()
