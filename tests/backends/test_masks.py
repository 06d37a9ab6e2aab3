import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from pycocotools import mask as coco

from pipeline import rle
from pipeline.backends.masks import encode_masks, trace_on_cpu
from pipeline.geometry import place
from pipeline.spec import Canvas


def on_cpu(protos, *job):
    return encode_masks(partial(trace_on_cpu, protos), *job)


def on_gpu(protos, *job):
    from pipeline.gpu.cuda import Gpu
    from pipeline.gpu.kernels.masks import MaskKernel
    from pipeline.gpu.memory import Buffer

    gpu = Gpu()
    with gpu.current():
        stream = gpu.stream()
        buffer = Buffer(gpu, protos.nbytes)
        buffer.fill(stream, protos)
        stream.synchronize()
        return encode_masks(partial(MaskKernel(gpu).trace, buffer.pointer, protos.shape), *job)


@pytest.mark.parametrize("encode", [on_cpu, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("width", "height"), [(64, 48), (300, 300), (200, 400), (9, 9), (1500, 1100)])
def test_masks_are_the_logits_upsampled_by_torch_and_encoded_by_pycocotools(encode, width, height):
    random, at = np.random.default_rng(width), place(Canvas(64, 64), width, height)
    protos, weights = random.normal(size=(2, 8, 16, 16)).astype("f4"), random.normal(size=(12, 8)).astype("f4")
    boxes = np.sort(random.uniform(0, [width, height], (12, 2, 2)), axis=1).reshape(12, 4).astype("f4")
    boxes[:3] = [0, 0, width, height], [0, 0, width, height], [5, 5, 5, 5]
    protos[:, 0], weights[0] = 1, np.eye(8)[0]  # so the first mask covers the whole image
    images = random.integers(0, 2, 12)
    texts = encode(protos, images, boxes, weights, np.array([at] * 12))

    y, x = np.mgrid[:height, :width] + 0.5
    grid = np.stack([at.left + x * at.width / width, at.top + y * at.height / height], axis=-1) / 32 - 1
    for text, image, box, weight in zip(texts, images, boxes, weights, strict=True):
        logits = torch.tensor(np.tensordot(weight, protos[image], 1))[None, None].double()
        sampled = torch.nn.functional.grid_sample(logits, torch.tensor(grid)[None], "bilinear", "border", False)[
            0, 0
        ].numpy()
        expected = (sampled > 0) & (x - 0.5 >= box[0]) & (x - 0.5 < box[2]) & (y - 0.5 >= box[1]) & (y - 0.5 < box[3])
        found = rle.decode(text, height, width)
        assert (abs(sampled[found != expected]) < 1e-3).all()
        assert text == coco.encode(np.asfortranarray(found, np.uint8))["counts"].decode()


def test_the_mask_of_a_huge_photo_takes_little_memory():
    placement = place(Canvas(64, 64), 12_000, 10_000)
    box = np.float32([[0, 0, 12_000, 10_000]])
    tracemalloc.start()
    texts = on_cpu(np.ones((1, 1, 16, 16), "f4"), np.array([0]), box, np.ones((1, 1), "f4"), np.array([placement]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50 << 20
    assert coco.area({"size": [10_000, 12_000], "counts": texts[0]}) == 120_000_000


def test_long_runs_survive():
    mask = np.zeros((3000, 4000), np.uint8, order="F")
    mask[5:9, 3000], mask[:, 3500:] = 1, 1
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    (text,) = rle.encode(edges, np.array([len(edges)]), np.array([mask.size]))
    assert text == coco.encode(mask)["counts"].decode()
    assert (rle.decode(text, 3000, 4000) == mask).all()
