"""The proof that an exported graph computes what its source does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from pipeline.errors import PipelineError
from pipeline.graph.inference import open_session
from pipeline.graph.onnxfile import detach_tail
from pipeline.spec import INPUT, Spec

# From FP32 [B,3,H,W] RGB 0-1 to the source model's own xyxy canvas boxes [B,A,4] and class scores [B,A,classes].
# For other tasks, extras [B,A,E] and prototypes [B,E,h,w] follow, as `pipeline.spec` describes them.
Reference = Callable[[np.ndarray], Sequence[np.ndarray]]

TRACED_BATCH = 1
CHECKED_BATCH = 2

# Scores are compared by ratio: on a test picture they may all be tiny, and any two would pass for equal.
_SCORE_RATIO, _SCORE_FLOOR = 5e-3, 1e-6
_PIXELS, _BOX_RATIO = 0.1, 1e-3
_EXTRAS = 1e-2
_ROWS = 128  # this many of the best candidates, and as many spread over the rest, are looked up one by one


def check(model: onnx.ModelProto, spec: Spec, reference: Reference) -> None:
    """Raise unless the candidates of `model` are the best predictions of `reference`."""
    runner = open_session(detach_tail(model, spec))
    for size in [(spec.canvas.height, spec.canvas.width), *spec.canvas.smaller[-1:]]:
        fault = _trial(runner, spec, reference, size, seed=0)
        # RT-DETR picks its queries by rank, so rounding can swap two that tie. That does not happen twice in a row.
        if fault and (not spec.end_to_end or _trial(runner, spec, reference, size, seed=1)):
            raise PipelineError(
                f"the exported graph disagrees with {spec.origin.name} ({fault}), so nothing was written. "
                "It may hold a changed layer or head: export it to ONNX, with decoded boxes and scores, by the code "
                "that trained it, and give that file to this command."
            )


def _trial(runner: Any, spec: Spec, reference: Reference, size: tuple[int, int], seed: int) -> str | None:
    """What is wrong on one batch of pictures."""
    images = probe_pictures(spec.fixed_batch or CHECKED_BATCH, *size, seed)
    wanted = reference(images)
    if not all(np.isfinite(array).all() for array in wanted):
        raise PipelineError(
            f"{spec.origin.name} itself yields NaN or infinity: its training diverged. Use an earlier checkpoint."
        )
    try:
        found = runner.run(None, {INPUT: images})
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return f"the graph fails on {len(images)} images of {size[0]}x{size[1]}: {error}"
    faults = (_difference([array[i] for array in found], [array[i] for array in wanted]) for i in range(len(images)))
    return next(filter(None, faults), None)


def probe_pictures(count: int, height: int, width: int, seed: int = 0) -> np.ndarray:
    """Seeded coloured blocks of many sizes, which stir every level of a network, and noise, which breaks ties."""
    random = np.random.default_rng(seed)
    images = np.full((count, 3, height, width), 0.45, np.float32)
    for image in images:
        for share in np.geomspace(0.8, 0.03, 60):
            rows, columns = (random.uniform(0.4, 1, 2) * share * (height, width)).astype(int)
            top, left = random.integers(height - rows), random.integers(width - columns)
            image[:, top : top + rows, left : left + columns] = random.uniform(0, 0.9, (3, 1, 1))
    return images + random.random(images.shape, np.float32) * np.float32(0.1)


def _same_score(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.isclose(a, b, rtol=_SCORE_RATIO, atol=_SCORE_FLOOR)


def _difference(found: list[np.ndarray], wanted: list[np.ndarray]) -> str | None:
    """What is wrong with one image's candidates. Near ties may come in any order, so rows are matched by value."""
    boxes, scores, classes = found[:3]
    all_boxes, table = wanted[:2]
    best = table.max(axis=1)
    top = np.sort(best)[::-1][: len(scores)]
    if len(top) < len(scores):
        return f"{len(scores)} candidates from {len(top)} predictions"
    if (wrong := np.flatnonzero(~_same_score(scores, top))).size:
        return f"score number {wrong[0] + 1} is {scores[wrong[0]]:.4g}, not {top[wrong[0]]:.4g}"
    if classes.min() < 0 or classes.max() >= table.shape[1]:
        return f"class ids run from {classes.min()} to {classes.max()}"

    rivals = np.flatnonzero(best >= top[-1] - 3 * (abs(top[-1]) * _SCORE_RATIO + _SCORE_FLOOR))
    rival_boxes = all_boxes[rivals]
    slack = _PIXELS + _BOX_RATIO * abs(rival_boxes[:, 2:] - rival_boxes[:, :2]).max(axis=1)
    for row in np.union1d(np.arange(len(scores))[:_ROWS], np.linspace(0, len(scores) - 1, _ROWS).astype(int)):
        twins = rivals[abs(rival_boxes - boxes[row]).max(axis=1) <= slack]
        twins = twins[_same_score(scores[row], best[twins]) & _same_score(scores[row], table[twins, classes[row]])]
        if not twins.size:
            box = [round(side, 1) for side in boxes[row].tolist()]
            return f"the source has no box {box} of class {classes[row]} with score {scores[row]:.4g}"
        if len(wanted) > 2 and not np.isclose(found[3][row], wanted[2][twins], 1e-3, _EXTRAS).all(axis=1).any():
            return f"the mask, keypoints or angle of candidate {row + 1} differ"
    if len(wanted) > 3 and not np.allclose(found[4], wanted[3], 0, _EXTRAS * abs(wanted[3]).max()):
        return "the mask prototypes differ"
    return None
