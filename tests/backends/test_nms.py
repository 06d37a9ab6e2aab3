"""The CPU's NMS and the kernel's, each against torchvision's (upright) and Ultralytics' (rotated)."""

import numpy as np
import pytest
import torch
import torchvision

from pipeline.backends.nms import Kept, select_batch
from pipeline.backends.request import Request
from pipeline.spec import Canvas, Origin, Spec, Thresholds

CLASSES = 5


def on_cpu(spec, request, candidates):
    return select_batch(spec, request, candidates)


def on_gpu(spec, request, candidates):
    from pipeline.backends.tensorrt.launch import Nms, carve
    from pipeline.gpu.cuda import Gpu

    gpu, batch = Gpu(), len(candidates[0])
    with gpu.current():
        stream = gpu.stream()
        nms = Nms(gpu, stream, spec, request)
        layouts = [(array.shape, array.dtype) for array in candidates]
        block, arrays, addresses, size = carve(gpu, None, layouts + nms.layouts(batch))
        for target, source in zip(arrays, candidates, strict=False):
            target[...] = source
        block.upload(stream, size)
        nms.enqueue(stream, batch, addresses[:4], addresses[4:])
        block.download(stream, size)
        stream.synchronize()
        *kept, indices = (array.copy() for array in arrays[4:])
    assert (np.take_along_axis(candidates[0], indices[..., None], axis=1) == kept[1]).all()
    return Kept(*kept)


@pytest.fixture(params=[on_cpu, pytest.param(on_gpu, marks=pytest.mark.gpu)])
def run(request):
    def run(candidates, limits, wanted=None, **fields):
        count = candidates[1].shape[1]
        fields = {"anchors": count, "extras": 1, **fields}
        spec = Spec("test", ("x",) * CLASSES, Canvas(640, 640), count, origin=Origin("", ""), **fields)
        return request.param(spec, Request(limits, np.ones(CLASSES, bool) if wanted is None else wanted), candidates)

    return run


def scene(random, count, tied=False):
    """Three images of boxes in clusters, best first, with each row's index as its extra."""
    centres = random.uniform(0, 640, (3, 60, 2))[:, random.integers(0, random.integers(1, 60), count)]
    centres = centres + random.normal(0, random.choice([3, 30, 200]), (3, count, 2))
    half, scores = random.uniform(4, 40, (3, count, 2)), random.uniform(0, 1, (3, count))
    if tied:  # equal scores, equal boxes, empty boxes, and overlaps of exactly a half
        centres, half, scores = centres // 16 * 16, half // 16 * 16, scores.round(1)
    boxes = np.concatenate([centres - half, centres + half], axis=2).astype(np.float32)
    extras = np.tile(np.arange(count, dtype=np.float32)[:, None], (3, 1, 1))
    return [boxes, -np.sort(-scores).astype(np.float32), random.integers(0, CLASSES, (3, count), np.int32), extras]


def survivors(kept, image):
    return kept.extras[image, : kept.counts[image, 0], 0].astype(int).tolist()


@pytest.mark.parametrize("seed", range(40))
def test_greedy_nms_keeps_what_torchvision_keeps(run, seed):
    random = np.random.default_rng(seed)
    candidates = scene(random, [1, 31, 33, 400, 1025, 3840][seed % 6], tied=seed % 4 == 1)
    limits = Thresholds(
        random.choice([0, 0.25, 0.5]), random.choice([0.25, 0.5, 0.65]), random.choice([1, 100, 3840]), seed % 5 == 0
    )
    wanted = random.random(CLASSES) < 0.8
    kept = run(candidates, limits, wanted)
    for image, (boxes, scores, classes, _) in enumerate(zip(*candidates, strict=True)):
        offered, expected = np.flatnonzero((scores > np.float32(limits.conf)) & wanted[classes]), []
        for group in [offered] if limits.agnostic else [offered[classes[offered] == c] for c in range(CLASSES)]:
            ranks = torch.from_numpy(-group.astype(np.float32))  # of equal scores, the earlier wins
            expected += group[torchvision.ops.nms(torch.from_numpy(boxes[group]), ranks, limits.iou).numpy()].tolist()
        expected = sorted(expected)[: limits.max_det]
        assert survivors(kept, image) == expected
        assert (kept.scores[image, : len(expected)] == scores[expected]).all()
        assert (kept.classes[image, : len(expected)] == classes[expected]).all()


@pytest.mark.parametrize("seed", range(4))
def test_rotated_nms_keeps_what_ultralytics_keeps(run, seed):
    from ultralytics.utils.metrics import batch_probiou
    from ultralytics.utils.nms import TorchNMS

    random = np.random.default_rng(seed)
    boxes, scores, classes, _ = scene(random, 200)
    angles = random.uniform(-1, 2, (3, 200, 1)).astype(np.float32)
    kept = run([boxes, scores, classes, angles], Thresholds(0, 0.5, 200, True), task="obb")
    for image in range(3):
        low, high = boxes[image, :, :2], boxes[image, :, 2:]
        rotated = torch.from_numpy(np.hstack([(low + high) / 2, high - low, angles[image]]))
        expected = TorchNMS.fast_nms(rotated, torch.from_numpy(scores[image]), 0.5, iou_func=batch_probiou).numpy()
        assert kept.scores[image, : kept.counts[image, 0]].tolist() == scores[image, expected].tolist()


def test_an_end_to_end_head_loses_nothing_to_overlap(run):
    candidates = scene(np.random.default_rng(0), 300)
    kept = run(candidates, Thresholds(0.9, 0.01, 100), end_to_end=True)
    assert survivors(kept, 1) == np.flatnonzero(candidates[1][1] > 0.9).tolist()


@pytest.mark.parametrize(
    ("conf", "max_det", "anchors", "flagged"),
    [(0, 100, 99, True), (0.9, 100, 99, False), (0, 1, 99, False), (0, 100, 50, False)],
)
def test_a_full_list_is_flagged_only_if_it_may_have_cost_a_detection(run, conf, max_det, anchors, flagged):
    kept = run(scene(np.random.default_rng(0), 50), Thresholds(conf, 0.5, max_det), anchors=anchors)
    assert (kept.scores[:, -1] < 0).tolist() == [flagged] * 3
