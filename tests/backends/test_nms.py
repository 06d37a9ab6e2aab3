"""The CPU's NMS and the kernel's, each against torchvision's (upright) and Ultralytics' (rotated)."""

import numpy as np
import pytest
import torch
import torchvision

from pipeline.backends.nms import Candidates, Survivors, cut_short, select_batch
from pipeline.spec import Canvas, Origin, Spec, Thresholds

CLASSES = 5


def on_cpu(candidates, spec, thresholds, min_scores):
    return select_batch(Candidates(*candidates), spec, thresholds, min_scores, spec.candidates == spec.anchors)


def on_gpu(candidates, spec, thresholds, min_scores):
    from pipeline.gpu.cuda import Gpu
    from pipeline.gpu.kernels.nms import NmsKernel
    from pipeline.gpu.memory import ArrayLayout, PackedArrays

    gpu = Gpu()
    batch = len(candidates[0])
    with gpu.current():
        stream = gpu.stream()
        kernel = NmsKernel(gpu, spec, thresholds, batch)
        inputs = PackedArrays(gpu, [ArrayLayout(array.shape, array.dtype) for array in candidates])
        outputs = PackedArrays(gpu, kernel.output_layouts(batch))
        for target, source in zip(inputs.host, candidates, strict=True):
            target[...] = source
        inputs.upload(stream)
        kernel.load(min_scores, batch)
        kernel.enqueue(stream, batch, inputs.pointers, outputs.pointers)
        outputs.download(stream)
        stream.synchronize()
        *kept, last_scores = (array.copy() for array in outputs.host)
    exhaustive = spec.candidates == spec.anchors
    return Survivors(*kept, cut_short(kept[0], thresholds.max_det, None if exhaustive else last_scores, min_scores))


@pytest.fixture(params=[on_cpu, pytest.param(on_gpu, marks=pytest.mark.gpu)])
def run(request):
    def run(candidates, limits, min_scores=None, **fields):
        count = candidates[1].shape[1]
        fields = {"anchors": count, "extras": 1, **fields}
        spec = Spec("test", ("x",) * CLASSES, Canvas(640, 640), count, origin=Origin("", ""), **fields)
        if min_scores is None:
            min_scores = np.full((1, CLASSES), limits.conf, np.float32)
        return request.param(candidates, spec, limits, min_scores)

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
    return kept.extras[image, : kept.counts[image], 0].astype(int).tolist()


@pytest.mark.parametrize("seed", range(40))
def test_greedy_nms_keeps_what_torchvision_keeps(run, seed):
    random = np.random.default_rng(seed)
    candidates = scene(random, [1, 31, 33, 400, 1025, 3840][seed % 6], tied=seed % 4 == 1)
    limits = Thresholds(
        random.choice([0, 0.25, 0.5]), random.choice([0.25, 0.5, 0.65]), random.choice([1, 100, 3840]), seed % 5 == 0
    )
    min_scores = np.float32(random.choice([limits.conf, limits.conf, 0.7, np.inf], (3, CLASSES)))  # each image's own
    kept = run(candidates, limits, min_scores)
    for image, (boxes, scores, classes, _) in enumerate(zip(*candidates, strict=True)):
        offered, expected = np.flatnonzero(scores > min_scores[image, classes]), []
        for group in [offered] if limits.agnostic else [offered[classes[offered] == c] for c in range(CLASSES)]:
            ranks = torch.from_numpy(-group.astype(np.float32))  # of equal scores, the earlier wins
            expected += group[torchvision.ops.nms(torch.from_numpy(boxes[group]), ranks, limits.iou).numpy()].tolist()
        expected = sorted(expected)[: limits.max_det]
        assert survivors(kept, image) == expected
        assert (kept.boxes[image, : len(expected)] == boxes[expected]).all()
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
        assert kept.scores[image, : kept.counts[image]].tolist() == scores[image, expected].tolist()


def test_an_end_to_end_head_loses_nothing_to_overlap(run):
    candidates = scene(np.random.default_rng(0), 300)
    kept = run(candidates, Thresholds(0.9, 0.01, 100), end_to_end=True)
    assert survivors(kept, 1) == np.flatnonzero(candidates[1][1] > 0.9).tolist()


@pytest.mark.parametrize(
    ("conf", "max_det", "anchors", "flagged"),
    [(0, 100, 99, True), (0.9, 100, 99, False), (0, 1, 50, True), (0, 100, 50, False)],
)
def test_a_list_is_cut_short_if_it_is_full_or_its_candidates_ran_out(run, conf, max_det, anchors, flagged):
    kept = run(scene(np.random.default_rng(0), 50), Thresholds(conf, 0.5, max_det), anchors=anchors)
    assert kept.cut_short.tolist() == [flagged] * 3
